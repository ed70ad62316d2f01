"""An option's value, from a flag, a config file or a keyword argument. Each raises InputError."""

import codecs
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from headrace import _engine
from headrace.errors import InputError

Parser = Callable[[Any], Any]
Value = TypeVar("Value")


def as_number(kind: type, low: float, high: float = 2**40) -> Parser:
    def parse(value: Any) -> Any:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not low <= number <= high or (kind is int and not number.is_integer()):
            noun = "a whole number" if kind is int else "a number"
            raise InputError(f"expected {noun} from {low} to {high}, got {value!r}")
        return kind(number)

    return parse


def as_choice(choices: list[str]) -> Parser:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, got {value!r}")
        return value

    return parse


def as_word(value: Any) -> str:
    if isinstance(value, list | tuple | set | Mapping):
        raise InputError("expected a single value")
    return str(value).encode(errors="backslashreplace").decode()


def as_texts(value: Any) -> list[str]:
    """Each is taken whole, commas and all."""
    return [as_word(item) for item in (value if isinstance(value, list | tuple) else [value])]


def as_key(value: Any) -> str:
    """An unset variable in a script must not leave the server open."""
    if not as_word(value).strip():
        raise InputError("it is empty")
    return as_word(value)


def as_encoding(value: Any) -> str:
    name = as_word(value)
    try:
        "a".encode(name)  # Codecs that are not of text, such as base64, fail here too.
    except (LookupError, ValueError):
        examples = "cp1252, mac-roman, cp1251, gb18030, cp932 or utf-16-le"
        raise InputError(f"expected an encoding such as {examples}, got {value!r}") from None
    return codecs.lookup(name).name


def as_size(value: Any) -> int:
    return _engine.parse_size(as_word(value))


def as_size_or_zero(value: Any) -> int:
    return 0 if as_word(value) == "0" else as_size(value)


def as_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise InputError(f"expected a path, got {value!r}")
    return Path(os.path.expanduser(value))  # noqa: PTH111  (Path.expanduser raises on "~nobody")


def parse_named(name: str, parser: Callable[[Any], Value], value: Any) -> Value:
    """A refusal begins with the name."""
    try:
        return parser(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def as_model(value: Any) -> str:
    as_path(value)
    return str(os.fspath(value))


def as_paths(value: Any) -> list[Path]:
    return [as_path(item) for item in (value if isinstance(value, list | tuple) else [value])]


def as_words(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else as_word(value).split(",")
    if not (words := [word for item in items if (word := as_word(item).strip())]):
        raise InputError("it is empty")
    return words


def as_urls(value: Any) -> list[str]:
    """Of servers, with or without their /v1."""
    urls = []
    for word in as_words(
        ",".join(map(as_word, value)) if isinstance(value, list | tuple) else value
    ):
        try:
            parts = urlsplit(word if "://" in word else f"http://{word}")
            is_valid = parts.hostname and parts.port != 0 and parts.scheme in ("http", "https")
        except ValueError:
            is_valid = False
        if "@" in word:
            raise InputError("a URL takes no password\n  Give --worker-key.")
        if not is_valid or parts.query or parts.fragment:
            raise InputError(f"expected http://HOST:PORT, got {word!r}")
        urls.append(parts.geturl().rstrip("/").removesuffix("/v1"))
    if len(urls) > 1024:
        raise InputError(f"{len(urls)} are over the limit of 1024")
    return list(dict.fromkeys(urls))


def as_counts(value: Any, most: int = 2**24) -> list[int]:
    """In rising order, each once."""
    counts = sorted(set(map(as_number(int, 1, most), as_words(value))))
    if len(counts) > 16:
        raise InputError(f"{len(counts)} values are over the limit of 16")
    return counts


def as_fanouts(value: Any) -> list[int]:
    most = 2**30
    return [most if word == "all" else as_number(int, 1, most)(word) for word in as_words(value)]


def as_adapters(value: Any) -> dict[str, str]:
    """By name. One that has none is named as it was given."""
    if isinstance(value, Mapping):
        return {as_key(name): as_model(place) for name, place in value.items()}
    named: dict[str, str] = {}
    for item in map(as_model, value if isinstance(value, list | tuple) else [value]):
        name, mark, place = item.partition("=")
        if not mark or as_path(item).exists():
            name = place = item
        if name in named:
            raise InputError(f"two are named {name}")
        named[as_key(name)] = as_model(place)
    return named


def as_columns(value: Any) -> dict[str, str]:
    """From our name to the file's."""
    from headrace.data.forms import KNOWN_COLUMNS

    if isinstance(value, str) and all("=" in item for item in value.split(",")):
        value = dict(item.split("=", 1) for item in value.split(","))
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str | int | None) for name in value.values()
    ):
        raise InputError("expected pairs, as in prompt=NAME,completion=NAME")
    columns = {
        as_word(k).strip().lower(): as_word(v or "").strip().lower() for k, v in value.items()
    }
    for ours, theirs in columns.items():
        if ours not in KNOWN_COLUMNS and theirs in ("prompt", "completion", "messages"):
            raise InputError(f"the file's name comes second: {theirs}={ours}")
    return columns


def as_switch(value: Any) -> bool:
    """The words are YAML's."""
    word = str(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise InputError(f"expected true or false, got {value!r}")
    return word in ("true", "yes", "on")
