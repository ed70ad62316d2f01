"""JSON objects, one at a time: a line each, spread over lines, or in a list of any length."""

import json
import re

from headrace.data.data_file import BLOCK_CHARACTERS, DataFile, Records
from headrace.files import MAX_TEXT_CHARACTERS

# Joining files leaves their byte-order marks inside, and DOS ends one with Ctrl-Z.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
# A value that is cut short fails this near to the cut, unless it is a string.
_LONGEST_LITERAL = 16


def read_json(file: DataFile) -> Records:
    decode = json.JSONDecoder().raw_decode
    buffer, at, line, in_list, starved = "", 0, 1, False, True
    with file.open_text() as text:
        while True:
            if starved:
                # A list may be all on one line. Doubling keeps a long row's cost linear.
                wanted = max(BLOCK_CHARACTERS, len(buffer) - at)
                more = file.take(text, wanted, 0 if in_list or not buffer else MAX_TEXT_CHARACTERS)
                buffer, at = buffer[at:] + more, 0
                file.weigh(line, max(len(buffer) - 2 * BLOCK_CHARACTERS, 0))
            start = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
            line += buffer.count("\n", at, start)
            at, first = start, buffer[start : start + 1]
            if starved := not first:
                if not more:
                    break
            elif first == ("]" if in_list else "["):
                at, in_list = at + 1, not in_list
            elif first != "{":
                raise file.error(line, "expected a JSON object, as in {...}")
            else:
                try:
                    row, at = decode(buffer, start)
                except json.JSONDecodeError as error:
                    near_end = error.pos > len(buffer) - _LONGEST_LITERAL
                    if starved := bool(more) and (near_end or "Unterminated" in error.msg):
                        continue
                    within = json.JSONDecodeError(error.msg, buffer[start:], error.pos - start)
                    where = f"line {line + within.lineno - 1}, column {within.colno}"
                    cause = f"invalid JSON: {error.msg.removesuffix(' at')} at {where}"
                    raise file.error(line, cause) from None
                except RecursionError:
                    raise file.error(line, "the JSON is nested too deeply") from None
                except ValueError as error:
                    raise file.error(line, f"invalid JSON: {error}") from None
                yield line, row
                line += buffer.count("\n", start, at)
    if in_list:
        raise file.error(line, "the JSON list does not end, so the file is cut short")
