"""JSON Lines, read one line at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from headrace.errors import InputError
from headrace.files import MAX_TEXT_CHARACTERS, is_unicode, open_text


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line that should hold a row, with its number. Blank lines are passed over."""
    with open_text(path) as file:
        for number in itertools.count(1):
            try:
                line = file.readline(MAX_TEXT_CHARACTERS + 1)
            except (UnicodeError, OSError) as error:
                raise InputError(f"{path}:{number}: {error}") from None
            if not line:
                return
            if len(line) > MAX_TEXT_CHARACTERS:
                raise InputError(
                    f"{path}:{number}: over the limit of {MAX_TEXT_CHARACTERS:,} characters a line"
                )
            if "\0" in line or not is_unicode(line):
                raise InputError(
                    f"{path}:{number}: not UTF-8 text\n  Save it as uncompressed JSONL in UTF-8."
                )
            # Joining files leaves their byte-order marks inside, and DOS ends one with Ctrl-Z.
            line = line.lstrip("\ufeff").rstrip().removesuffix("\x1a")
            if line.lstrip().startswith("[") or line.strip() == "{":
                raise InputError(
                    f"{path}:{number}: expected JSONL, with one whole object on each line\n"
                    "  For a JSON list: jq -c '.[]' FILE > data.jsonl"
                )
            if line:
                yield number, line
