"""`--prompt-template`: a row's prompt from its columns."""

import json
import os
import re
from collections.abc import Collection
from typing import Any

from headrace.data.forms import files_of
from headrace.data.rows import Row
from headrace.errors import InputError
from headrace.files import read_text
from headrace.options.values import as_path, parse_named
from headrace.text.messages import show

_FIELD = re.compile(r"""\{\{ *([^\s{}"'][^{}\n]*)\}\}|\{([^\s{}"'][^{}\n]*)\}""")
# Such a field must be a column. Other braces may be text, as in an example of code.
_PLAIN = re.compile(r"\w[\w .-]*")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _name_of(field: re.Match[str]) -> str:
    return (field[1] or field[2]).strip().lower()


class Template:
    def __init__(self, given: str, media_columns: Collection[str] = ()) -> None:
        """`given` is the text, or names a file that holds it.

        A field of the `media_columns` says where its files go. Beside those, it needs no field.
        """
        if not _FIELD.search(given):
            path = parse_named("--prompt-template", as_path, given)
            if os.path.isfile(path):  # noqa: PTH113  (Path's own raises for a long sentence)
                given = read_text(path).removesuffix("\n")
            elif " " not in given:  # It was meant for a file's name.
                given = ""
        self.text, self.columns = given, list(map(_name_of, _FIELD.finditer(given)))
        self.media_columns = media_columns
        if not (self.columns or (media_columns and given)):
            raise InputError(
                "--prompt-template: it names no column, as in {text}, nor a file that does"
            )

    def fill(self, row: Row) -> str:
        cells = row.cells
        places = {
            key: "".join(f"<{file.modality}>" for file in files_of({key: cells[key]}))
            for key in cells.keys() & self.media_columns
        }
        if not self.columns:
            if not any(places.values()):
                raise InputError("--prompt-template: it names no column, and this row has no media")
            return self.text
        cells |= places
        absent = [name for name in self.columns if name not in cells]
        lacking = absent if absent == self.columns else list(filter(_PLAIN.fullmatch, absent))
        if lacking:
            cause = f"the column {show(lacking[0])} is not among {show(list(cells))}"
            raise InputError(f"--prompt-template: {cause}")
        if all(cells.get(name, "") == "" for name in self.columns):
            raise InputError("--prompt-template: each column that it names is empty")
        return _FIELD.sub(lambda field: as_text(cells.get(_name_of(field), field[0])), self.text)
