"""Files with a row on each line, where a bad line need not spoil the others."""

import itertools
import math
import re
from collections.abc import Iterator

from pydantic_core import from_json

from headrace.data.data_file import BLOCK_CHARACTERS, DataFile, Records
from headrace.errors import InputError

_DOCUMENT = re.compile(r"\s*(\[\s*\{|\{\s*\n\s*\")")


def spans_lines(file: DataFile) -> bool:
    """Whether it starts as a JSON list of objects, or as an object that is laid out for reading."""
    if not file.path.is_file():
        return False
    with file.open_text() as text:
        return bool(_DOCUMENT.match(text.read(BLOCK_CHARACTERS)))


def read_lines(file: DataFile) -> Iterator[tuple[int, str]]:
    """Those that are not blank, without their ends."""
    with file.open_text() as text:
        for number in itertools.count(1):
            try:
                if not (line := file.read_line(text, number, math.inf)):
                    return
            except InputError as error:
                file.reject(error)
                continue
            line = line.strip("\n\ufeff\x1a")
            if fault := file.text_fault(number, line):
                file.reject(fault)
            elif line.strip():
                yield number, line


def read_json_lines(file: DataFile) -> Records:
    for number, line in read_lines(file):
        try:
            row = from_json(line.rstrip(", \t"), allow_inf_nan=False)
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column")
            file.reject(file.error(number, f"invalid JSON: {cause}"))
            continue
        if isinstance(row, dict):
            yield number, row
        else:
            file.reject(file.error(number, "expected a JSON object, as in {...}"))
