"""Printing text that may come from users' files."""

import io
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any, cast

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from headrace.data.counts import Counts

# Control characters could drive the terminal, and the others cannot be encoded, or not in XML.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Log:
    """Standard error. A closed pipe or a full disk there loses text, and never a run."""

    def __init__(self) -> None:
        self._stream = sys.stderr or io.StringIO()

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def make_console(stderr: bool) -> Console:
    file = cast(IO[str], Log()) if stderr else None
    return Console(
        file=file, stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def print_line(console: Console, label: str, text: str) -> None:
    indented = printable(text).replace("\n  ", "\n" + " " * 12)
    console.print(Text.assemble((f"{label:<11} ", "bold"), indented))


def log_line(label: str, text: str) -> None:
    print_line(make_console(stderr=True), label, text)


def make_table(first: str, others: Iterable[str], min_width: int | None = None) -> Table:
    """With these titles. The other columns are for figures."""
    columns = (Column(title, justify="right", min_width=min_width) for title in others)
    return Table(first, *columns, box=None, pad_edge=False)


def format_duration(seconds: float) -> str:
    if seconds == 0:
        return "0 s"
    for unit, size, below in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 4e5)):
        if seconds < below:
            return f"{_rounded(seconds / size)} {unit}"
    return f"{_rounded(seconds / 86400)} days"


def format_rate(bytes_per_second: float) -> str:
    unit, size = ("GB/s", 1e9) if bytes_per_second >= 1e9 else ("MB/s", 1e6)
    return f"{_rounded(bytes_per_second / size)} {unit}"


def _rounded(value: float) -> str:
    return f"{value:,.{(value < 100) + (value < 10)}f}"


def describe_counts(counts: Counts) -> str:
    return (
        f"{counts.examples:,} examples, {counts.tokens:,} tokens, {counts.labels:,} with a label, "
        f"longest {counts.longest:,}"
        + "".join(f", {count:,} {kind} files" for kind, count in sorted(counts.media.items()))
        + (f", from {len(counts.files):,} files" if len(counts.files) > 1 else "")
    )
