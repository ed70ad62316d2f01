"""Which of a file's columns are read, and what `--columns` makes of them."""

from collections.abc import Collection, Mapping
from string import ascii_lowercase
from typing import Any, NoReturn

from headrace.data.data_file import DataFile
from headrace.data.forms import KNOWN_COLUMNS, MARKING_COLUMNS, MEDIA_COLUMNS
from headrace.errors import InputError, closest
from headrace.text.messages import show

# Every name that a command gives a meaning: also `batch`'s ids, and `eval`'s multiple choice.
USED_COLUMNS = KNOWN_COLUMNS.union(
    MARKING_COLUMNS,
    ("id", "custom_id", "choices", "endings", "options", "answerkey", "gold", "subject"),
    ("language",),
    ("ctx", "ctx_a", "ctx_b", "activity_label", *ascii_lowercase),
)
_MOST_SHOWN = 30


def is_named(file: DataFile, name: str) -> bool:
    """Whether --columns or a prompt template takes values from this column."""
    name, sources = name.strip().lower(), filter(None, file.columns.values())
    is_source = any(name in (theirs, theirs.partition(".")[0]) for theirs in sources)
    return is_source or name in file.template_columns


def is_used(file: DataFile, name: str) -> bool:
    name = name.strip().lower()
    return is_named(file, name) or (name in USED_COLUMNS and file.columns.get(name) != "")


def is_medium(file: DataFile, name: str) -> bool:
    name = name.strip().lower()
    return any(file.columns.get(ours, ours).partition(".")[0] == name for ours in MEDIA_COLUMNS)


def paths_in(fields: Mapping[str, Any], depth: int = 8) -> dict[str, Any]:
    """The values by each name that --columns may give. One with dots reaches into an object."""
    own = {key.strip().lower(): value for key, value in fields.items()}
    inner = {
        f"{key}.{path}": item
        for key, value in own.items()
        if depth and isinstance(value, dict)
        for path, item in paths_in(value, depth - 1).items()
    }
    return own | inner | own


def mapped(fields: dict[str, Any], columns: Mapping[str, str], seen: set[str]) -> dict[str, Any]:
    paths = paths_in(fields) if any("." in name for name in columns.values()) else fields
    taken = {ours: paths[theirs] for ours, theirs in columns.items() if theirs in paths}
    seen.update(map(columns.__getitem__, taken))
    dropped = {theirs or ours for ours, theirs in columns.items()}
    return {key: value for key, value in fields.items() if key not in dropped} | taken


def _refuse(cause: str, close: str | None, *more: str) -> NoReturn:
    hints = [f"Did you mean {show(close)}?"] if close else []
    raise InputError("\n  ".join([f"--columns: {cause}", *hints, *more]))


def check_names(file: DataFile, present: Collection[str]) -> None:
    """Refuses a slip on either side of --columns, given the names that the data has."""
    is_free = getattr(file.options, "prompt_template", None)  # It takes any name.
    shown = ", ".join(map(show, list(present)[:_MOST_SHOWN]))
    listing = f"It has: {shown}{', ...' if len(present) > _MOST_SHOWN else '.'}"
    for ours, theirs in file.columns.items():
        if theirs and theirs not in present:
            close = closest(theirs, present)
            _refuse(f"{file.name} has no column {show(theirs)}", close, listing)
        if not (is_free or ours in USED_COLUMNS or ours in present):
            among = USED_COLUMNS if theirs else USED_COLUMNS.intersection(present)
            if close := closest(ours, among, 0.8):
                _refuse(f"{show(ours)} is an unknown name", close)
