"""Work in progress on standard error: a live bar on a terminal, and plain lines in a log."""

import time

from rich.progress import BarColumn, Progress, TextColumn
from typing_extensions import Self

from headrace.report.console import make_console, print_line

_LOG_SECONDS = 30


class ProgressReport:
    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self.is_live = self._console.is_interactive
        self.figures = ""  # Shown beside the bar.
        # Drawn from the engine's events, since a thread of its own would compete with the kernels.
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self.is_live,
        )
        self._task = self._bar.add_task("starting", total=1, figures="")
        self._shown, self._logged = ("", 0.0), time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self.is_live:
            self._bar.stop()

    def silence(self) -> None:
        self.stop()
        self.is_live, self._console.quiet = False, True

    def line(self, label: str, text: str) -> None:
        print_line(self._console, label, text)

    def show(self, description: str, completed: float) -> None:
        """Redraws for a new phase, and otherwise ten times a second."""
        phase, now = description.split()[0], time.monotonic()
        if self.is_live and (phase != self._shown[0] or now > self._shown[1] + 0.1):
            self._shown = (phase, now)
            self._bar.update(
                self._task,
                description=description,
                completed=completed,
                figures=self.figures,
                refresh=True,
            )

    def show_or_log(self, description: str, completed: float) -> None:
        """A log gets the figures now and then."""
        self.show(description, completed)
        if not self.is_live and time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            self.line(description, self.figures)
