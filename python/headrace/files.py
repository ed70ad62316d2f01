"""Reading users' text files, however their editor saved them."""

import io
import json
from pathlib import Path
from typing import Any, TextIO

from headrace._engine import replace_file
from headrace.errors import InputError

MAX_TEXT_CHARACTERS = 16 * 2**20


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def as_text(raw: Any, encoding: str = "utf-8") -> TextIO:
    """A byte-order mark wins over `encoding`, and nothing else is guessed.

    Bytes that do not decode become lone surrogates, so that their line can be named when
    `is_unicode` refuses it.
    """
    marked = json.detect_encoding(raw.peek(4))
    encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def read_text(path: Path) -> str:
    return _read_all(as_text(open_bytes(path)), path)


def read_standard_input() -> str:
    return _read_all(as_text(io.BufferedReader(io.FileIO(0, closefd=False))), "standard input")


def _read_all(file: TextIO, path: Path | str) -> str:
    with file:
        try:
            text = file.read(MAX_TEXT_CHARACTERS + 1)
        except UnicodeError as error:
            raise InputError(f"{path}: {error}") from None
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{path}: longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")
    if not is_unicode(text):
        raise InputError(
            f"{path}: not UTF-8 text\n  Save it in UTF-8: --encoding is only for DATA."
        )
    return text


def parse_object(text: str, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = error.lineno
        cause = error.msg.removesuffix(" at")
        raise InputError(f"{path}:{line}: invalid JSON: {cause} at column {error.colno}") from None
    except RecursionError:
        raise InputError(f"{path}:1: the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}:1: invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}:1: expected a JSON object, as in {{...}}")
    return value


def read_object(path: Path) -> dict[str, Any]:
    """An empty object if there is no such file."""
    return parse_object(read_text(path), path) if path.exists() else {}


def read_model_config(path: Path) -> dict[str, Any]:
    """What a multimodal model's config.json does not say at the top, its `text_config` may."""
    config = read_object(path)
    inner = config.get("text_config")
    stated = {key: value for key, value in config.items() if value is not None}
    return inner | stated if isinstance(inner, dict) else config


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    replace_file(path, text.encode())


def write_object(path: Path, value: dict[str, Any]) -> None:
    write_whole(path, json.dumps(value) + "\n")
