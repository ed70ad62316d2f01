"""One data file, as the readers of every container see it."""

import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from headrace._engine import check_ram, resident_bytes
from headrace.errors import InputError
from headrace.files import MAX_TEXT_CHARACTERS, as_text, is_unicode, open_bytes
from headrace.options.common import Files, Rows
from headrace.text.codec import CHARACTERS_PER_TOKEN

Records = Iterator[tuple[int, dict[str, Any]]]  # Each row with the number of its first line.

BLOCK_CHARACTERS = 2**14
# The tokenizer may not be loaded yet when a row is weighed.
_TOKENIZER_BYTES = 64 * 2**20
_TO_UNPACK = "Unpack it, or pack it with gzip."
# How files start that are not text, with what each is and the remedy.
_BINARY = {
    b"PK\x03\x04": ("a zip archive, as .ods and .xlsb are", "Unpack it, or save it as .xlsx."),
    b"\xd0\xcf\x11\xe0": ("an .xls workbook, or one with a password", "Save it as plain .xlsx."),
    b"PAR1\x15": ("Parquet", "Name it .parquet."),
    b"ARROW1\0": ("Arrow", "Save it as Parquet."),
    b"\xff\xff\xff\xff": ("Arrow", "Save it as Parquet."),
    b"SQLite format 3\0": ("a database", "Export its table as CSV."),
    b"%PDF-1": ("a PDF", "Save its text as .txt."),
    b"\x28\xb5\x2f\xfd": ("packed with Zstandard", _TO_UNPACK),
    b"\xfd7zXZ": ("packed with xz", _TO_UNPACK),
    b"BZh91AY": ("packed with bzip2", _TO_UNPACK),
}


@dataclass
class DataFile:
    path: Path
    name: str
    options: Files
    notes: list[str] = field(default_factory=list)  # What was assumed or passed over.
    line: int = 1  # Where the next text comes from.
    on_bad_row: Callable[[InputError], None] | None = None
    template_columns: frozenset[str] = frozenset()  # They stand in for the usual ones, as text.
    sheet: str | None = None  # Of a workbook, if DATA names one.

    @property
    def columns(self) -> dict[str, str]:
        """From our name to the file's."""
        return (self.options.columns if isinstance(self.options, Rows) else None) or {}

    @cached_property
    def folder(self) -> Path:
        """Where the paths of its media start. For a pipe, that is the working folder."""
        is_piped = self.path.absolute().is_relative_to("/dev/fd") or self.path.match("/dev/*")
        return Path() if is_piped else self.path.parent

    @cached_property
    def ram_bytes(self) -> int:
        """--ram, or its default."""
        return self.options.ram or resident_bytes() + check_ram(0, None)

    def is_same(self, other: "DataFile") -> bool:
        """By identity, so also under another name or through a link."""
        sheets = {file.sheet.lower() for file in (self, other) if file.sheet}
        return len(sheets) < 2 and self.path.samefile(other.path)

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
            except UnicodeError:
                raise self._encoding_error(self.line) from None
            except (OSError, EOFError, zlib.error) as error:
                raise self.error(self.line, f"cannot be read: {error}") from None

    @contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """For a container that has its index at the end."""
        with self.open() as raw:
            if isinstance(raw, io.BufferedReader) and raw.seekable():
                yield raw
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(raw, copy)
                yield copy

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        with self.open() as raw, as_text(raw, self.options.encoding) as text:
            for start, (kind, remedy) in _BINARY.items():
                if raw.peek(len(start)).startswith(start):
                    raise InputError(f"{self.name}: this is not text, but {kind}\n  {remedy}")
            yield text

    def _encoding_error(self, line: int) -> InputError:
        return self.error(
            line,
            f"not {self.options.encoding.upper()} text, or it holds a NUL\n"
            "  Name its encoding, as in --encoding cp1252 for Excel's CSV in Western countries.",
        )

    def text_fault(self, first_line: int, part: str) -> InputError | None:
        if "\0" not in part and is_unicode(part):
            return None
        good = [is_unicode(line) and "\0" not in line for line in part.split("\n")]
        return self._encoding_error(first_line + good.index(False))

    def read_line(self, text: TextIO, line: int, most: float = MAX_TEXT_CHARACTERS) -> str:
        """It is cut short soon after `most` characters. One that is refused is read past."""
        parts, size, fault = [], 0, None
        while size <= most and (part := text.readline(BLOCK_CHARACTERS)):
            size += len(part)
            try:
                self.weigh(line, size)
                parts.append(part)
            except InputError as error:
                fault = error  # The last one names a budget for the whole line.
            if part.endswith("\n"):
                break
        if fault:
            raise fault
        return "".join(parts)

    def take(self, text: TextIO, characters: int, rest_of_line: int = MAX_TEXT_CHARACTERS) -> str:
        """So many characters, and then about so many more at most, to end their line."""
        part = text.read(characters)
        if rest_of_line:
            part += self.read_line(text, self.line + part.count("\n"), rest_of_line)
        if fault := self.text_fault(self.line, part):
            raise fault
        self.line += part.count("\n")
        return part

    def check_room(self, line: int, needed_bytes: int, what: str, remedy: str) -> None:
        """Refuses `what` before it is read, unless --ram leaves room for it."""
        if (needed := resident_bytes() + needed_bytes) > self.ram_bytes:
            raise self.error(
                line,
                f"{what} cannot be read within --ram\n"
                f"  {remedy}, or use --ram {needed // 2**20 + 32}MiB.",
            )

    def weigh(self, line: int, characters: int) -> None:
        """A row passes through several copies, and tokenising its start takes more still."""
        if characters > MAX_TEXT_CHARACTERS:
            raise self.error(line, f"over the limit of {MAX_TEXT_CHARACTERS:,} characters a row")
        if characters >= 2**16:
            tokens = self.options.max_length if isinstance(self.options, Rows) else 0
            tokenised = min(characters, CHARACTERS_PER_TOKEN * (tokens or 0))
            needed = 40 * characters + 200 * tokenised + _TOKENIZER_BYTES
            self.check_room(line, needed, f"a row of {characters:,} characters", "Shorten it")
