"""The rows of DATA, whatever holds them."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headrace.data.columns import check_names, mapped, paths_in
from headrace.data.data_file import BLOCK_CHARACTERS, DataFile, Records
from headrace.data.forms import KNOWN_COLUMNS
from headrace.data.json_rows import read_json
from headrace.data.sources import TABLES, container_of, find_files
from headrace.data.tables import read_table
from headrace.errors import InputError
from headrace.options.common import Rows
from headrace.text.messages import show

_COLUMN = f'"?(?:{"|".join(KNOWN_COLUMNS)})"?'
_NOT_PROSE = re.compile(rf"[\s\[]*\{{\s*{_COLUMN}\s*:|{_COLUMN}([\t,;]{_COLUMN})+\n", re.IGNORECASE)


@dataclass
class Row:
    line: int  # In Parquet or a sheet it is the row's number.
    fields: dict[str, Any]  # In lower case and mapped by --columns, without nulls.
    nulls: list[str]
    file: DataFile
    continues: bool = False  # A .txt file comes in parts, and this is not its last.

    @property
    def place(self) -> str:
        return f"{self.file.name}:{self.line}"

    @property
    def cells(self) -> dict[str, Any]:
        """The fields, with empty text for each null."""
        return dict.fromkeys(self.nulls, "") | self.fields


def _read_prose(file: DataFile) -> Iterator[Row]:
    """The file is one text. Blank lines before it and white space after it do not count."""
    with file.open_text() as text:
        line, held = 1, ""
        while True:
            next_line, part = file.line, file.take(text, BLOCK_CHARACTERS, BLOCK_CHARACTERS)
            if not part:
                break
            part = part.replace("\ufeff", "").replace("\x1a", "")
            if not held:
                line, held = next_line, re.sub(r"\A\s*\n", "", part)
                if _NOT_PROSE.match(held):
                    raise file.error(
                        line, "this looks like rows, not plain text\n  Name it .jsonl or .csv."
                    )
            elif part.strip():
                yield Row(line, {"text": held}, [], file, continues=True)
                line, held = next_line, part
            else:
                held += part
                file.weigh(line, len(held))
        if held.strip():
            yield Row(line, {"text": held.rstrip()}, [], file)


def read_records(file: DataFile) -> Records:
    container = container_of(file.name)
    if container == "parquet":
        # Arrow's own allocator keeps 30 MiB more, which the run would then lack.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        from headrace.data.parquet import read_parquet

        return read_parquet(file)
    return read_table(file) if container in TABLES else read_json(file)


def _names_in(files: Sequence[DataFile], wanted: set[str]) -> dict[str, None]:
    """Their columns, read until all the wanted ones are found. In JSON each row has its own."""
    names: dict[str, None] = {}
    for file in files:
        container, own = container_of(file.name), replace(file, notes=[], on_bad_row=None)
        records = iter([(1, {"text": ""})]) if container == "txt" else read_records(own)
        for _, record in itertools.islice(records, None if "json" in container else 1):
            paths = paths_in(record)
            names |= dict.fromkeys(paths if len(names) < 100 else wanted & paths.keys())
            if wanted <= names.keys():
                return names
    return names


def check_columns(files: Sequence[DataFile]) -> None:
    """Looks ahead, as a slip in --columns would else show as a fault of the first row."""
    names: dict[str, None] = {}
    # A pipe can be read only once.
    if files and files[0].columns and all(file.path.is_file() for file in files):
        with suppress(InputError):  # The reading itself reports it.
            names = _names_in(files, set(files[0].columns.values()) - {""})
    if names:
        check_names(files[0], names)


def rows_of(file: DataFile, records: Records, seen: set[str]) -> Iterator[Row]:
    """`seen` gains the names of --columns that are found."""
    columns = file.columns
    for line, record in records:
        fields = {key.strip().lower(): value for key, value in record.items()}
        if len(fields) < len(record):
            file.reject(file.error(line, f"some keys differ only in case: {show(list(record))}"))
            continue
        fields = mapped(fields, columns, seen) if columns else fields
        nulls = [key for key, value in fields.items() if value is None]
        yield Row(
            line, {key: value for key, value in fields.items() if value is not None}, nulls, file
        )


def read_rows(data: Sequence[Path], options: Rows, usual_split: str = "train") -> Iterator[Row]:
    """Streams them in order. Memory does not grow with the size of a file."""
    columns, seen = options.columns or {}, {""}
    files = find_files(data, options, usual_split)
    check_columns(files)
    for file in files:
        row = None
        is_prose = container_of(file.name) == "txt"
        for row in _read_prose(file) if is_prose else rows_of(file, read_records(file), seen):
            yield row
        if row is None:
            raise InputError(f"{file.name}: the file is empty, or has only a header")
    if missing := [name for name in columns.values() if name not in seen]:
        raise InputError(f"--columns: {file.name} has no column {show(missing[0])}")
