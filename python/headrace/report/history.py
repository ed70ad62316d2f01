"""A run's metrics.jsonl, reduced to a size that does not depend on the number of steps."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

Row = dict[str, Any]

PHASES = ("forward", "loss", "backward", "update", "eval", "sample", "wait")
_BUCKETS = 320
_LISTED = 40


class Point(NamedTuple):
    """A bucket of neighbouring steps. Its extremes are kept, so that a spike still shows."""

    step: float
    mean: float
    low: float
    high: float


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def unit_in(row: Row) -> str:
    """The key of what a task's steps count."""
    return "labelled_nodes" if "labelled_nodes" in row else "tokens"


def speed_of(row: Row) -> float | None:
    """Scoring held-out data is no part of the step that the plan predicts."""
    seconds = (row.get("seconds") or 0) - sum(
        row.get(f"{p}_seconds") or 0 for p in ("eval", "sample")
    )
    return (row.get("items", row.get(unit_in(row))) or 0) / seconds if seconds > 0 else None


class History:
    """In `series`, None stands for a bucket with no finite value, and so for a gap in the line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.series: dict[str, list[Point | None]] = defaultdict(list)
        self.totals: dict[str, float] = defaultdict(int)
        self.last: Row = {}
        self.counts: Counter[str] = Counter()
        self.listed: dict[str, list[Any]] = defaultdict(list)  # The first few of what is counted.
        self.width = math.ceil(sum(1 for _ in self._lines()) / _BUCKETS) or 1
        rows = self.rows()
        while bucket := list(islice(rows, self.width)):
            self._add(bucket)

    def _lines(self) -> Iterator[bytes]:
        if self.path.is_file():
            with self.path.open("rb") as file:
                yield from file

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict) and is_finite(row.get("step")) and "loss" in row:
                yield row
            elif line.endswith(b"\n") and line.strip():  # A kill may tear the last line.
                self._count("damaged", number)

    def _count(self, kind: str, entry: Any) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= _LISTED:
            self.listed[kind].append(entry)

    def _add(self, bucket: list[Row]) -> None:
        for row in bucket:
            row["speed"], row["items"] = speed_of(row), row.get(unit_in(row))
            if row.get("skipped"):
                self._count("skipped_steps", row["step"])
                row["skip_mark"] = 1
            for warning in row.get("warnings", []):
                self._count("warnings", (row["step"], warning))
                row["warning_mark"] = 1
            if "kept" in row:
                self.counts.update(rounds=1, kept_rounds=int(row["kept"]))
                # The scores of a round that was undone are not those of the model.
                for key in [
                    k for k in row if k.startswith(("eval_loss", "eval_reward", "eval_kl", "gain"))
                ]:
                    row[key if row["kept"] else f"undone_{key}"] = row.pop(key)
            self.last.update(row)
        sums: dict[str, float] = {}
        for key in set().union(*bucket):
            rows = [row for row in bucket if is_finite(row.get(key))]
            values = [row[key] for row in rows]
            sums[key] = sum(values)
            self.totals[key] += sums[key]
            step = fmean([row["step"] for row in rows or bucket])
            point = Point(step, fmean(values), min(values), max(values)) if rows else None
            self.series[key].append(point)
        below, step = 0.0, (bucket[0]["step"] + bucket[-1]["step"]) / 2
        for phase, (_, share) in split_time(sums).items():
            self.series[f"{phase}_share"].append(Point(step, share, below, below + share))
            below += share

    def peak(self, key: str) -> float | None:
        """Not the last value, since a resumed process counts its peaks afresh."""
        return max((point.high for point in self.series.get(key, []) if point), default=None)


def split_time(sums: dict[str, float]) -> dict[str, tuple[float, float]]:
    """The seconds of each phase, and their share of the whole."""
    parts = {phase: sums.get(f"{phase}_seconds", 0) for phase in PHASES}
    parts["other"] = max(sums.get("seconds", 0) - sum(parts.values()), 0)
    whole = sum(parts.values()) or 1
    return {phase: (seconds, seconds / whole) for phase, seconds in parts.items()}
