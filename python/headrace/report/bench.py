"""The result of `bench` as tables and as charts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace._engine import format_size
from headrace.bench.load import Load
from headrace.report.console import format_duration
from headrace.report.history import Point
from headrace.report.page import format_number

Json = dict[str, Any]
COLOURS = ["blue", "orange", "green", "purple", "teal", "red", "amber", "grey", "ink"]
_TIMES = {"TTFT": "ttft_seconds", "TPOT": "tpot_seconds", "latency": "latency_seconds"}
_COSTS = {
    "tokens/s": "output_tokens_per_second",
    "with prompts": "total_tokens_per_second",
    "RAM": "peak_ram_bytes",
    "GPU": "peak_vram_bytes",
    "J/token": "joules_per_token",
    "tokens/J": "tokens_per_joule",
}


def _cell(key: str, value: float) -> str:
    if key.endswith("_bytes"):
        return format_size(int(value))
    return format_duration(value) if key.endswith("_seconds") else format_number(value)


def tables(points: list[Json]) -> dict[str, list[list[str]]]:
    """By title, the heads and then a row for each point. An empty column is left out."""

    def table(columns: list[tuple[str, str, list[Any]]]) -> list[list[str]]:
        rows = [["in", "out", "at once"], *([f"{p[k]:,}" for k in Load._fields] for p in points)]
        for label, key, values in filter(lambda column: any(column[2]), columns):
            cells = [label, *(_cell(key, value) if value else "n/a" for value in values)]
            rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
        return rows

    def plain(figures: list[Json], keys: dict[str, str]) -> list[list[str]]:
        return table([(name, key, [each[key] for each in figures]) for name, key in keys.items()])

    ranked = [
        (name if rank == "p50" else rank, key, [p[key] and p[key][rank] for p in points])
        for name, key in _TIMES.items()
        for rank in ("p50", "p99")
    ]
    scaled = [point["per_billion"] for point in points]
    counts = {"guesses": "draft_tokens", "accepted": "accepted_tokens", "tokens": "output_tokens"}
    return {
        "Times: the median and the 99th percentile": table(ranked),
        "Throughput, peak memory and energy": plain(points, _COSTS),
        "Median times per billion active parameters": plain(
            scaled, _TIMES | {"1/TTFT": "inverse_ttft"}
        ),
        "The rest per billion active parameters": plain(scaled, _COSTS),
        "Speculation": plain(points, counts | {"passes": "steps"}),
    }


class Line(NamedTuple):
    """As the chart's macros take it."""

    points: list[Point | None]
    label: str
    colour: str
    kind: str = "scores"


class Layout:
    """What has the most values runs along the axis, and the rest of the grid makes the lines."""

    def __init__(self, grid: Sequence[Load]) -> None:
        axis = max((2, 0, 1), key=lambda i: len({load[i] for load in grid}))
        values = sorted({load[axis] for load in grid})
        self.title = ("prompt tokens", "output tokens", "requests at once")[axis]
        self.names = [f"{value:,}" for value in values]
        self.rows: dict[str, list[int]] = {}  # By a line's label, its points in the grid.
        for at, load in enumerate(grid):
            words = [
                f"{n:,} {word}" for n, word in zip(load, ("in", "out", "at once"), strict=True)
            ]
            self.rows.setdefault(", ".join(words[:axis] + words[axis + 1 :]), []).append(at)

    def lines(self, figures: list[Any], factor: float) -> list[Line]:
        """They stand a little apart, so that no whisker hides another."""
        lines = []
        for number, (label, rows) in enumerate(self.rows.items()):
            first, series = 0.5 + 0.025 * (number - (len(self.rows) - 1) / 2), list[Point | None]()
            for step, own in enumerate(figures[at] for at in rows):
                span = [own["p50"], own["min"], own["p99"]] if isinstance(own, dict) else [own] * 3
                series.append(own and Point(first + step, *(factor * value for value in span)))
            lines.append(Line(series, label, COLOURS[number]))
        return lines
