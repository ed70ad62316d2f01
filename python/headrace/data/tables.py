"""CSV, TSV and sheets, as programs and spreadsheets write them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TextIO

from headrace.data.data_file import DataFile, Records
from headrace.data.forms import KNOWN_COLUMNS
from headrace.data.sources import container_of
from headrace.errors import InputError
from headrace.files import MAX_TEXT_CHARACTERS
from headrace.text.messages import parse_cell, show

_HEAD_LINES = 50
_QUOTING = '\n  Put a cell that holds a quotation mark in quotes, and write that mark as "".'
# In a single column, spreadsheets of many countries leave a comma unquoted.
_NO_DELIMITER = "\x1f"
_NAME = re.compile(r"[^\W\d][\w.:()/-]{0,29}(?: [\w.:()/-]{1,20}){0,2}(?<!\.)|#|")
_MESSAGES = re.compile(r"""\[?\s*\{\s*["'](?:role|content|from|value|messages)["']\s*:""")

# Of a graph's predictions.csv, where an apostrophe keeps a name from being taken for a formula.
_PREDICTIONS = ["node", "prediction", "confidence", "label", "split"]
_GUARD = re.compile(r"\A'(?='*[-+=@\uff1d\uff0b\uff0d\uff20].)", re.DOTALL)

Cells = tuple[int, list[str]]


class Start(NamedTuple):
    """The row that starts a table."""

    delimiter: str  # A sheet has none.
    line: int
    cells: list[str]


def _lines(file: DataFile, text: TextIO) -> Iterator[str]:
    while line := file.read_line(text, file.line):
        file.line += 1
        yield line.strip("\ufeff\x1a")


def _records(
    file: DataFile,
    lines: Iterable[str],
    delimiter: str,
    spaced: bool,
    reject: Callable[[InputError], None] | None = None,
) -> Iterator[Cells]:
    """Without `reject`, a row's text is not checked."""
    taken: list[str] = []

    def watched() -> Iterator[str]:
        characters = 0
        for line in lines:
            characters = len(line) + (characters if taken else 0)
            file.weigh(number, characters)
            taken.append(line)
            yield line

    reader = csv.reader(watched(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        number = reader.line_num + 1
        taken.clear()
        fault = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            fault = file.error(number, f"a quoted cell does not end where it should{_QUOTING}")
            if len(taken) > 1:  # Where the next row starts is then anyone's guess.
                raise file.text_fault(number, "".join(taken)) or fault from None
            cells = taken[0].rstrip("\n").split(delimiter)
            # Most TSV files know no quoting, so there a quotation mark may simply open a sentence.
            fault = None if delimiter in ("\t", _NO_DELIMITER) else fault
        if reject and (fault := file.text_fault(number, "".join(taken)) or fault):
            reject(fault)
        if fault:
            continue
        whole = (line.strip().count("\t") == len(cells) - 1 > 0 for line in taken)
        if delimiter == "\t" and len(taken) > 1 and all(whole):
            raise file.error(number, f"this may be one quoted row, or {len(taken)} rows{_QUOTING}")
        if "".join(cells).strip():
            yield number, cells


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _wanted(file: DataFile) -> set[str]:
    columns = file.columns
    return (set(columns.values()) - {""}) | file.template_columns.difference(columns)


def _find_start(file: DataFile, heads: dict[str, list[Cells]]) -> Start:
    """A header that we know or else the widest row, among the first rows under each delimiter."""
    wanted = _wanted(file)
    known = wanted if file.template_columns else KNOWN_COLUMNS | wanted
    found = []
    for delimiter, rows in heads.items():
        widths = [_width(cells) for _, cells in rows]
        usual_width = max(widths, key=lambda width: (widths.count(width), width), default=0)
        for number, cells in rows:
            names = _names(cells)
            score = len(known.intersection(names))
            is_named = file.template_columns or all(map(_NAME.fullmatch, names))
            if score == 1 and (_width(cells) < usual_width or not is_named):
                score = 0
            fits = widths.count(usual_width) if _width(cells) >= usual_width > 1 else 0
            found.append(((score, 0 if score else fits), Start(delimiter, number, cells)))
    return max(found, key=lambda item: item[0])[1] if found else Start(",", 0, [])


def _header(file: DataFile, number: int, cells: list[str]) -> list[str] | None:
    """None if this row is data."""
    names, wanted = _names(cells), _wanted(file)
    if wanted and all(name.isdigit() and name not in names for name in wanted):
        return None
    is_named = any(name and not name.isdigit() for name in file.columns.values())
    if (
        is_named
        or all(map(_NAME.fullmatch, names))
        or KNOWN_COLUMNS.union(wanted).intersection(names)
    ):
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise file.error(number, f"two columns are named {show(twice[0])}")
        return names
    if wanted or _width(cells) != 2:
        raise file.error(
            number,
            "no header names the columns\n"
            "  Add one, or number them, as in --columns prompt=2,completion=3.",
        )
    file.notes.append("there is no header, so the columns are taken as prompt and completion")
    return None


def _value(file: DataFile, name: str, cell: str) -> Any:
    """Elsewhere a list is text, as an answer may well be JSON."""
    is_list = name in ("source", "target") and cell.startswith(("['", '["'))
    is_nested = not file.template_columns and (is_list or _MESSAGES.match(cell))
    return parse_cell(cell) if is_nested else cell or None


def read_head(file: DataFile, text: TextIO) -> tuple[list[str], Start]:
    """The first lines, and the table's start among them."""
    csv.field_size_limit(MAX_TEXT_CHARACTERS)
    head: list[str] = []
    for line in itertools.islice(_lines(file, text), _HEAD_LINES):
        head.append(line)
        if sum(map(len, head)) > 2**20:
            break
    usual = "\t" if container_of(file.name) == "tsv" else ","
    heads: dict[str, list[Cells]] = {delimiter: [] for delimiter in usual + ",\t;|"}
    for delimiter, rows in heads.items():
        with suppress(InputError):  # The head may end within a cell.
            rows.extend(_records(file, head, delimiter, True))
    start = _find_start(file, heads)
    if fault := file.text_fault(1, "".join(head[: start.line or None])):
        raise fault
    return head, start._replace(delimiter=_NO_DELIMITER) if len(start.cells) == 1 else start


@contextmanager
def sheet_table(file: DataFile) -> Iterator[tuple[Start, Iterator[Cells]]]:
    """The table's start, and all rows that are not blank."""
    from headrace.data.workbooks import open_sheet

    with open_sheet(file) as rows:
        head = list(itertools.islice(rows, _HEAD_LINES))
        width = max((len(cells) for _, cells in head), default=0)
        head = [(number, cells + [""] * (width - len(cells))) for number, cells in head]
        yield _find_start(file, {"": head}), itertools.chain(head, rows)


def read_table(file: DataFile) -> Records:
    if container_of(file.name) == "xlsx":
        with sheet_table(file) as (start, rows):
            yield from _named(file, start, _header(file, start.line, start.cells), rows)
        return
    with file.open_text() as text:
        head, start = read_head(file, text)
        header = _header(file, start.line, start.cells)
        # Spaces belong to the text, unless the header shows that one follows every delimiter.
        spaced = not header or f"{start.delimiter} " in "".join(head[start.line - 1 : start.line])
        lines = itertools.chain(head, _lines(file, text))
        rows = _records(file, lines, start.delimiter, spaced, file.reject)
        yield from _named(file, start, header, rows)


def _named(
    file: DataFile, start: Start, header: list[str] | None, rows: Iterable[Cells]
) -> Records:
    numbers = [str(i + 1) for i in range(len(start.cells))]
    names = header or (numbers if _wanted(file) else ["prompt", "completion"])
    is_fenced = False  # As when it was copied out of Markdown.
    for number, cells in rows:
        if is_fenced and cells == ["```"]:
            continue
        if header and not start.delimiter:  # In a sheet, a column may have no name.
            cells = (cells + [""] * len(header))[: len(header)]
        if header == _PREDICTIONS:
            cells = [_GUARD.sub("", cell) for cell in cells]
        if number < start.line:
            is_fenced |= cells[0].startswith("```")
            file.notes.append(f"line {number} is above the table, and is passed over")
        elif _width(cells[len(names) :]):
            cause = f"{len(cells)} cells, but the table has {len(names)} columns\n"
            cause += f"  Put double quotes around a cell that holds {show(start.delimiter)}."
            file.reject(file.error(number, cause if start.delimiter else cause.split("\n")[0]))
        elif not header or _names(cells) != header:  # Joined files repeat it.
            pairs = itertools.zip_longest(names, cells, fillvalue="")
            yield number, {name: _value(file, name, cell) for name, cell in pairs if name}
