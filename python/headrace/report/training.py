"""Shows a training run on standard error."""

import math
from typing import Any

from headrace._engine import format_size
from headrace.report.console import format_duration, format_rate
from headrace.report.history import unit_in
from headrace.report.plan import describe_model, placement_lines, prediction_lines
from headrace.report.progress import ProgressReport

_PHASES = {
    "probe": "probing this machine",
    "check": "checking the weights",
    "load": "loading",
    "reference": "scoring the examples as they start",
    "tune": "trying settings on the valid split",
    "eval": "scoring",
    "sample": "answering the sample prompts",
    "save": "saving",
    "export": "exporting",
    "sort": "sorting the edges",
    "features": "checking the features",
    "predict": "predicting",
}
_LOG_SECONDS = 1.0


def _number(value: float | None, form: str = ".4f") -> str:
    """JSON has null for what is not finite."""
    return format(math.nan if value is None else value, form)


def _scores(event: dict[str, Any], prefix: str) -> str:
    text = f"loss {_number(event[f'{prefix}loss'])}"
    if f"{prefix}reward_margin" in event:
        text += f"  margin {_number(event[f'{prefix}reward_margin'], '.3f')}"
    if f"{prefix}reward_accuracy" in event:
        text += f"  accuracy {event[f'{prefix}reward_accuracy']:.0%}"
    if f"{prefix}accuracy" in event:
        text += f"  accuracy {event[f'{prefix}accuracy']:.1%}"
    return text


class TrainingReport(ProgressReport):
    unit = unit_key = "tokens"

    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._model_name = model_name
        self._steps = 0
        self._step = 0
        self._first_step = 1
        self._step_seconds = 0.0
        self._is_stopping = False
        self._is_exporting = False

    def event(self, event: dict[str, Any]) -> None:
        getattr(self, f"_on_{event['event']}")(event)

    def stopping(self, saves: bool) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            plan = "saving the last finished step" if saves else "--save-every 0 saves nothing"
            plan = plan if self._step else "there is no finished step to save"
            plan = "finishing the model" if self._is_exporting else plan
            self.line("stopping", f"{plan}. Ctrl-C again stops at once")

    def _on_plan(self, event: dict[str, Any]) -> None:
        plan = event["plan"]
        self._steps = plan["updates"]
        self.line("model", describe_model(self._model_name, plan))
        host = f"{event['threads']} threads, {event['kernels']} kernels"
        if event["device"] != "cpu":
            host = f"{event['device_model']}; on the host {host}"
        self.line("device", f"{event['device']}, {host}")
        for label, text in self._plan_lines(event):
            self.line(label, text)

    def _plan_lines(self, event: dict[str, Any]) -> list[tuple[str, str]]:
        return placement_lines(event["plan"], event["scratch"]) + prediction_lines(event["plan"])

    def _on_note(self, event: dict[str, Any]) -> None:
        self.line("note", event["text"])

    def _on_warning(self, event: dict[str, Any]) -> None:
        self.line("warning", event["text"])

    def _on_resume(self, event: dict[str, Any]) -> None:
        self._step = event["step"]
        self._first_step = self._step + 1
        self.line("resumed", f"after step {self._step:,}, from {event['path']}")

    def _on_save(self, event: dict[str, Any]) -> None:
        text = (
            f"step {event['step']:,}: {format_size(event['bytes'])} at "
            f"{format_rate(event['bytes_per_second'])}, of the disk's "
            f"{format_rate(event['disk_bytes_per_second'])} ({event['queue_seconds']:.2f} s "
            f"queueing, {event['service_seconds']:.2f} s service, {event['flush_seconds']:.2f} s "
            "flushing)"
        )
        if "interval_seconds" in event and not self._is_stopping:
            text += f", next in {format_duration(event['interval_seconds'])}"
        self.line("checkpoint", text)

    def _on_progress(self, event: dict[str, Any]) -> None:
        if event["phase"] == "train":
            description = f"step {self._step + 1}/{self._steps}"
            completed = (self._step + event["fraction"]) / self._steps
        else:
            description, completed = _PHASES[event["phase"]], event["fraction"]
        self._is_exporting = event["phase"] == "export"
        self.show(description, completed)

    def _on_eval(self, event: dict[str, Any]) -> None:
        when = f"after step {event['step']}" if event["step"] else "before training"
        verdict = {True: ", so the round is kept", False: ", so the round is undone", None: ""}
        self.line("held out", f"{_scores(event, 'eval_')} {when}{verdict[event.get('kept')]}")

    def _on_step(self, event: dict[str, Any]) -> None:
        self._step = event["step"]
        self._step_seconds += event["seconds"]
        left = (
            self._step_seconds
            / max(self._step - self._first_step + 1, 1)
            * (self._steps - self._step)
        )
        figures = (
            f"{_scores(event, '')}  {event[f'{self.unit_key}_per_second']:,.0f} {self.unit}/s  "
            f"{format_duration(left)} left  {format_size(event['peak_ram_bytes'])}"
        )
        self.figures = figures
        rare = (
            self._step in (self._first_step, self._steps)
            or event["seconds"] > _LOG_SECONDS / 2
            or self._step % 100 == 0
        )
        if not self.is_live and rare:
            self.line(f"step {self._step}/{self._steps}", figures)
        if event.get("skipped"):
            self.line(
                "warning", f"step {self._step} was skipped: its loss or gradient is not finite"
            )
        for warning in event.get("warnings", []):
            self.line("warning", f"step {self._step}: {warning['text']}")
        if "kept" in event or ("eval_loss" in event and self._step < self._steps):
            self._on_eval(event)

    def finish(self, summary: dict[str, Any]) -> None:
        self.stop()
        peak, unit = format_size(summary["peak_ram_bytes"]), unit_in(summary)
        if "peak_vram_bytes" in summary:
            peak += f", and {format_size(summary['peak_vram_bytes'])} on the GPU"
        self.line(
            "trained",
            f"{summary[unit]:,} {self.unit} in {format_duration(summary['seconds'])}, "
            f"{summary[f'{unit}_per_second']:,.0f} {self.unit}/s, "
            f"last loss {_number(summary['loss'])}, peak memory {peak}",
        )
        for label, text in [*self._results(summary), ("saved", summary["model"])]:
            self.line(label, text)

    def _results(self, summary: dict[str, Any]) -> list[tuple[str, str]]:
        lines = []
        if "eval_loss" in summary:
            before = summary.get("eval_loss_before")
            start = "" if before is None else f"{_number(before)} before, "
            lines.append(("held out", f"loss {start}{_number(summary['eval_loss'])} after"))
        if "rounds" in summary:
            kept = f"{summary['kept_rounds']:,} of {summary['rounds']:,} were kept"
            lines.append(("rounds", kept))
        return lines
