"""One data file, as the readers of every container see it."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from headrace._engine import resident_bytes
from headrace.errors import InputError
from headrace.files import MAX_TEXT_CHARACTERS, as_text, is_unicode, open_bytes
from headrace.options.common import Files, Rows
from headrace.text.codec import CHARACTERS_PER_TOKEN

Records = Iterator[tuple[int, dict[str, Any]]]  # Each row with the number of its first line.

BLOCK_CHARACTERS = 2**14
# The tokenizer may not be loaded yet when a row is weighed.
_TOKENIZER_BYTES = 64 * 2**20


@dataclass
class DataFile:
    path: Path
    name: str
    options: Files
    notes: list[str] = field(default_factory=list)  # What was assumed or passed over.
    line: int = 1  # Where the next text comes from.
    on_bad_row: Callable[[InputError], None] | None = None
    template_columns: frozenset[str] = frozenset()  # They stand in for the usual ones, as text.

    @property
    def columns(self) -> dict[str, str]:
        """From our name to the file's."""
        return (self.options.columns if isinstance(self.options, Rows) else None) or {}

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.name}:{line}: {cause}")

    def reject(self, error: InputError) -> None:
        """For a row that cannot be read, where the next one still can."""
        if self.on_bad_row is None:
            raise error
        self.on_bad_row(error)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Unpacks gzip. Failures to read, also those within the block, name the file."""
        with ExitStack() as stack:
            raw = stack.enter_context(open_bytes(self.path))
            try:
                packed = raw.peek(2).startswith(b"\x1f\x8b")
                yield stack.enter_context(gzip.open(raw)) if packed else raw
            except (OSError, EOFError, UnicodeError, zlib.error) as error:
                raise self.error(self.line, f"cannot be read: {error}") from None

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        with self.open() as raw, as_text(raw) as text:
            yield text

    def text_fault(self, first_line: int, part: str) -> InputError | None:
        if "\0" not in part and is_unicode(part):
            return None
        good = [is_unicode(line) and "\0" not in line for line in part.split("\n")]
        return self.error(
            first_line + good.index(False),
            "not UTF-8 text, or it holds a NUL\n  Save it in UTF-8, as JSONL, CSV or .txt.",
        )

    def take(self, text: TextIO, characters: int, rest_of_line: int = MAX_TEXT_CHARACTERS) -> str:
        """So many characters, and then at most so many more to end their line."""
        part = text.read(characters) + text.readline(rest_of_line + 1)
        if fault := self.text_fault(self.line, part):
            raise fault
        self.line += part.count("\n")
        return part

    def weigh(self, line: int, characters: int) -> None:
        """A row passes through several copies, and tokenising its start takes more still."""
        if characters > MAX_TEXT_CHARACTERS:
            raise self.error(line, f"over the limit of {MAX_TEXT_CHARACTERS:,} characters a row")
        if self.options.ram is None or characters < 2**16:
            return
        tokens = self.options.max_length if isinstance(self.options, Rows) else 0
        tokenised = min(characters, CHARACTERS_PER_TOKEN * (tokens or 0))
        needed = resident_bytes() + 40 * characters + 200 * tokenised + _TOKENIZER_BYTES
        if needed > self.options.ram:
            raise self.error(
                line,
                f"a row of {characters:,} characters cannot be read within --ram\n"
                f"  Shorten it, or use --ram {needed // 2**20 + 32}MiB.",
            )
