"""A training run's events as TensorBoard scalars."""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.report.history import History, Row, speed_of, unit_in


def _tag(key: str) -> str:
    """TensorBoard groups its charts by what comes before the slash."""
    if key.endswith(("seconds", "_bytes")):
        return f"{'memory' if key.endswith('_bytes') else 'time'}/{key}"
    if key.startswith("eval_") or key in ("gain", "kept"):
        return f"eval/{key.removeprefix('eval_')}"
    return f"train/{key}"


class TensorBoardLog:
    """Adds one file to `folder`, which is made with the first event that has a value."""

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
            from tensorboard.summary.writer import record_writer  # type: ignore[import-untyped]
        except ImportError:
            raise InputError(
                "--tensorboard needs TensorBoard\n  Run: pip install 'headrace[tensorboard]'"
            ) from None
        self._folder, self._proto, self._records = folder, event_pb2, record_writer
        self._writer: Any = None

    def event(self, event: dict[str, Any]) -> None:
        if event["event"] in ("step", "eval"):
            self._add(event, time.time())

    def replay(self, history: History, first_score: float | None) -> None:
        """The metrics have no clock, so their steps are laid end to end before the last write."""
        clock = history.path.stat().st_mtime - history.totals["seconds"]
        if first_score is not None:
            self._add({"step": 0, "eval_loss": first_score}, clock)
        for row in history.rows():
            clock += row.get("seconds") or 0
            self._add(row, clock)

    def _add(self, row: Row, clock: float) -> None:
        when = {"step": int(row["step"]), "wall_time": clock}
        if self._writer is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"events.out.tfevents.{time.time_ns()}.headrace"
            self._writer = self._records.RecordWriter(path.open("xb"))
            self._write(file_version="brain.Event:2", **when)
            # Readers drop what earlier files hold from this step on, as a resume repeats it.
            self._write(session_log={"status": self._proto.SessionLog.START}, **when)
        row = row | {f"{unit_in(row)}_per_second": speed_of(row)} if "seconds" in row else row
        values = [
            {"tag": _tag(key), "simple_value": math.nan if value is None else float(value)}
            for key, value in row.items()
            if key != "step" and isinstance(value, int | float | None)
        ]
        self._write(summary={"value": values}, **when)
        self._writer.flush()

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._proto.Event(**fields).SerializeToString())

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # Each event is flushed, so the failure has been raised.
                self._writer.close()
