"""Excel's .xlsx, a row at a time. Only such a file pays for importing openpyxl."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS

from headrace.data.data_file import DataFile
from headrace.data.number_formats import show_date, show_number
from headrace.errors import InputError
from headrace.text.messages import show

# Real sheets unpack to some 5 to 50 times their size. Small parts may do as they like.
_MOST_RATIO = 200
_SMALL_BYTES = 2**24
_TREE_BYTES = 60  # What a byte of XML may take once it is parsed.
# Formats that each language defines its own way, and that the library takes for numbers.
_ASIAN_DATES = (*range(27, 37), *range(50, 59))
_REMEDY = "Save it as CSV"

Cells = tuple[int, list[str]]


class _Archive(ZipFile):
    """Weighs whatever the library is about to unpack."""

    def __init__(self, raw: Any, file: DataFile) -> None:
        super().__init__(raw)
        self._file = file

    def open(self, name: Any, *arguments: Any, **options: Any) -> Any:
        info, file = self.getinfo(name), self._file
        if info.file_size > max(_SMALL_BYTES, _MOST_RATIO * info.compress_size):
            cause = f"its {name} unpacks to over the limit of {_MOST_RATIO} times its size"
            raise InputError(f"{file.name}: {cause}\n  {_REMEDY}.")
        part: Any = super().open(name, *arguments, **options)
        read = part.read

        def weighed(size: int = info.file_size) -> Any:
            file.check_room(file.line, _TREE_BYTES * size, f"its {name}", _REMEDY)
            return read(size)

        part.read = weighed
        return part


class _Reader(ExcelReader):
    def __init__(self, raw: Any, file: DataFile) -> None:
        super().__init__(raw, read_only=True, data_only=True, keep_links=False)
        self.archive, self._file = _Archive(raw, file), file

    def read_strings(self) -> None:
        """They stay in RAM. The library's own reading spoils text that looks like an escape."""
        package: Any = self.package
        if listed := package.find(SHARED_STRINGS):
            name, strings = listed.PartName[1:], self.shared_strings
            size = self.archive.getinfo(name).file_size
            self._file.check_room(1, 2 * size, f"its text of {size:,} bytes", _REMEDY)
            with self.archive.open(name) as part:
                for _, node in iterparse(part):
                    if node.tag.endswith("}si"):
                        strings.append(Text.from_tree(node).content)  # type: ignore[arg-type, union-attr]
                        node.clear()


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> Any:
        cell = super().parse_cell(element)
        # A program that writes a formula seldom computes it. Only a text result can be empty.
        if cell["value"] is None and element.get("t") != "str" and element.find("{*}f") is not None:
            cell["data_type"] = "f"
        return cell


def _text(cell: ReadOnlyCell) -> str:
    """As in the CSV that Excel would save."""
    value: Any = cell.value
    if isinstance(value, str | None):
        return unescape(value or "").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    return (show_number if isinstance(value, int | float) else show_date)(value, cell.number_format)


@contextmanager
def _explaining(file: DataFile) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The library's failures share no narrower base.
        cause = error.__cause__ or error
        if isinstance(cause, InputError):
            raise cause from None
        remedy = "If it is an .xls file or has a password, save it as plain .xlsx."
        raise file.error(file.line, f"cannot be read as .xlsx: {cause}\n  {remedy}") from None


def _rows(file: DataFile, sheet: Any) -> Generator[Cells, None, None]:
    """Those that are not blank, whatever size the sheet claims to have."""
    book = sheet.parent
    with _explaining(file), sheet._get_source() as part:
        dates = {at for at, style in enumerate(book._cell_styles) if style.numFmtId in _ASIAN_DATES}
        formats = book.epoch, dates.union(book._date_formats), book._timedelta_formats
        parser = _Parser(part, sheet._shared_strings, True, *formats)
        for file.line, row in parser.parse():
            parser.row_dimensions.clear()
            if unknown := [ReadOnlyCell(sheet, **cell) for cell in row if cell["data_type"] == "f"]:
                cause = f"the formula in {unknown[0].coordinate} has never been computed"
                file.reject(
                    file.error(file.line, f"{cause}\n  Open it in a spreadsheet, and save.")
                )
                continue
            cells = {cell["column"]: _text(ReadOnlyCell(sheet, **cell)) for cell in row}
            file.weigh(file.line, sum(map(len, cells.values())))
            if any(map(str.strip, cells.values())):
                width = max(column for column, text in cells.items() if text)
                yield file.line, [cells.get(column + 1, "") for column in range(width)]


def _choose(file: DataFile, sheets: list[Any]) -> Any:
    """The one that is named, or the only one that is visible and has data."""
    if file.sheet:
        found = [sheet for sheet in sheets if sheet.title.lower() == file.sheet.lower()]
    else:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        found = sheets = [sheet for sheet in visible if next(_rows(file, sheet), None)]
    if len(found) == 1:
        return found[0]
    if not sheets:
        raise InputError(f"{file.name}: no visible sheet has data")
    cause = f"there is no sheet {show(file.sheet)}" if file.sheet else "several sheets have data"
    titles = ", ".join(show(sheet.title) for sheet in sheets)
    raise InputError(
        f"{file.name}: {cause}\n  Keep one, or write {file.path}:SHEET with: {titles}."
    )


@contextmanager
def open_sheet(file: DataFile) -> Iterator[Iterator[Cells]]:
    # It warns of what it could not write back, such as a cell's list of choices.
    warnings.filterwarnings("ignore", module="openpyxl")
    with file.open_seekable() as raw:
        with _explaining(file):
            reader = _Reader(raw, file)
            reader.read()
        with closing(_rows(file, _choose(file, reader.wb.worksheets))) as rows:
            yield rows
