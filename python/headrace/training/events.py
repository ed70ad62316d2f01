"""Passes a training run's events to all who listen, and its user's stop back."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from headrace.options.training import Run
from headrace.report.training import TrainingReport
from headrace.signals import StopRequests


class RunEvents:
    def __init__(self, options: Run, out: Path, report: TrainingReport, stop: StopRequests) -> None:
        self._saves, self._report, self._stop = options.save_every != 0, report, stop
        self._listeners: dict[str, Callable[[dict[str, Any]], None]] = {}
        with ExitStack() as stack:
            if options.metrics_port is not None:
                from headrace.report.prometheus import MetricsServer

                server = MetricsServer(options.metrics_host, options.metrics_port, report.unit_key)
                self._listeners["--metrics-port"] = stack.enter_context(closing(server)).event
                report.line("metrics", server.url)
            if options.tensorboard:
                from headrace.report.tensorboard import TensorBoardLog

                log = TensorBoardLog(out / "tensorboard")
                self._listeners["--tensorboard"] = stack.enter_context(closing(log)).event
            self._opened = stack.pop_all()

    def __enter__(self) -> "RunEvents":
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def hear(self, event: dict[str, Any]) -> bool:
        """Returns whether the run is to stop."""
        self._report.event(event)
        for flag, listener in list(self._listeners.items()):
            try:
                listener(event)
            except OSError as error:  # As on a full disk, where the run has yet to save its work.
                del self._listeners[flag]
                self._report.line("warning", f"{flag} has stopped: {error.strerror or error}")
        if self._stop.requested:
            self._report.stopping(self._saves)
        return self._stop.requested

    def finish(self, summary: dict[str, Any]) -> None:
        """Raises KeyboardInterrupt for a run that was stopped."""
        if summary.get("stopped"):
            saved = summary.get("saved_step")
            hint = f": step {saved:,} is saved, and the same command goes on" if saved else ""
            raise KeyboardInterrupt(f"interrupted{hint}")
        self._report.finish(summary)
