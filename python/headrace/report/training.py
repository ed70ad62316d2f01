"""Shows a training run on standard error: a live bar on a terminal, and plain lines in a log."""

import math
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from headrace._engine import format_size
from headrace.data.examples import Counts
from headrace.report.console import describe_counts, make_console, printable

_PHASES = {"load": "loading", "eval": "scoring", "export": "exporting"}
_HOMES = {"vram_bytes": "on the device", "ram_bytes": "in RAM", "disk_bytes": "on disk"}
_LOG_SECONDS = 1.0


def _number(value: float | None, form: str = ".4f") -> str:
    """JSON has null for what is not finite."""
    return format(math.nan if value is None else value, form)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


class TrainingReport:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._console = make_console(stderr=True)
        # Drawn from the engine's events, since a thread of its own would compete with the kernels.
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("starting", total=1, figures="")
        self._steps = 0
        self._step = 0
        self._step_seconds = 0.0
        self._shown_at = 0.0

    def __enter__(self) -> "TrainingReport":
        self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop()
        if kind is KeyboardInterrupt:
            self._line("stopping", "freeing memory and scratch files")

    def _stop(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _line(self, label: str, text: str) -> None:
        self._console.print(Text.assemble((f"{label:<12}", "bold"), printable(text)))

    def _due(self, seconds: float) -> bool:
        if time.monotonic() - self._shown_at < seconds:
            return False
        self._shown_at = time.monotonic()
        return True

    def reading(self, path: Path, counts: Counts) -> None:
        if self._due(0.1):
            figures = f"{printable(path.name)}: {counts.examples:,} examples"
            self._bar.update(self._task, description="reading", figures=figures, refresh=True)

    def data(self, counts: Counts, held_out: bool) -> None:
        self._line("held out" if held_out else "data", describe_counts(counts))
        for warning in counts.warnings():
            self._line("warning", warning)

    def event(self, event: dict[str, Any]) -> None:
        getattr(self, f"_on_{event['event']}")(event)

    def _on_plan(self, event: dict[str, Any]) -> None:
        plan = event["plan"]
        self._steps = event["steps"]
        self._bar.update(self._task, figures="")
        size = f"{plan['parameters'] / 1e6:,.1f}M parameters"
        self._line("model", f"{self._model_name} ({plan['family']}, {size}, {plan['precision']})")
        self._line(
            "device", f"{event['device']}, {event['threads']} threads, {event['kernels']} kernels"
        )
        self._line("steps", f"{self._steps:,} of up to {plan['step_tokens']:,} tokens")
        for purpose in ("weights", "gradients", "optimizer", "activations"):
            sizes = plan["placement"][purpose]
            parts = [
                f"{format_size(sizes[key])} {home}" for key, home in _HOMES.items() if sizes[key]
            ]
            if purpose == "activations" and plan["recomputed_blocks"]:
                parts.append(f"{plan['recomputed_blocks']} of {plan['blocks']} blocks recomputed")
            self._line(purpose, ", ".join(parts))
        planned, limit = format_size(plan["ram_bytes"]), format_size(event["ram_limit_bytes"])
        self._line("memory", f"up to {planned} of {limit} allowed")
        if plan["disk_bytes"]:
            self._line(
                "scratch",
                f"{format_size(plan['disk_bytes'])} in {event['scratch']}, rewritten each step",
            )
        for note in event["notes"]:
            self._line("note", note)

    def _on_progress(self, event: dict[str, Any]) -> None:
        if event["phase"] == "train":
            description = f"step {self._step + 1}/{self._steps}"
            completed = (self._step + event["fraction"]) / self._steps
        else:
            description, completed = _PHASES[event["phase"]], event["fraction"]
        self._bar.update(
            self._task, description=description, completed=completed, refresh=self._due(0.1)
        )

    def _on_eval(self, event: dict[str, Any]) -> None:
        when = f"after step {event['step']}" if event["step"] else "before training"
        self._line("held out", f"loss {_number(event['eval_loss'])} {when}")

    def _on_step(self, event: dict[str, Any]) -> None:
        self._step = event["step"]
        self._step_seconds += event["seconds"]
        left = self._step_seconds / self._step * (self._steps - self._step)
        figures = (
            f"loss {_number(event['loss'])}  {event['tokens_per_second']:,.0f} tokens/s  "
            f"{_duration(left)} left  {format_size(event['peak_ram_bytes'])}"
        )
        self._bar.update(self._task, figures=figures)
        rare = (
            self._step in (1, self._steps)
            or event["seconds"] > _LOG_SECONDS / 2
            or self._step % 100 == 0
        )
        if self._bar.disable and rare:
            self._line(f"step {self._step}/{self._steps} ", figures)
        if event.get("skipped"):
            self._line(
                "warning", f"step {self._step} was skipped: its loss or gradient is not finite"
            )
        if "eval_loss" in event and self._step < self._steps:
            self._on_eval(event)

    def finish(self, summary: dict[str, Any]) -> None:
        self._stop()
        self._line(
            "trained",
            f"{summary['tokens']:,} tokens in {_duration(summary['seconds'])}, "
            f"{summary['tokens_per_second']:,.0f} tokens/s, last loss {_number(summary['loss'])}, "
            f"peak memory {format_size(summary['peak_ram_bytes'])}",
        )
        if "eval_loss" in summary:
            before, after = _number(summary["eval_loss_before"]), _number(summary["eval_loss"])
            self._line("held out", f"loss {before} before, {after} after")
        self._line("saved", summary["model"])
