"""Ctrl-C, SIGTERM, and the loss of the terminal."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Some tools send one Ctrl-C twice: to the process, and to its group.
_ECHO_SECONDS = 0.5


class StopRequests:
    """These signals raise KeyboardInterrupt, or within `deferred` only set `requested`.

    A second Ctrl-C always raises. The caller's own handlers, and ignored signals, are left alone.
    """

    def __init__(self) -> None:
        self.requested = False
        self._requested_at = 0.0
        self._deferring = False
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """If the block raises, they stay deferred, so that none takes the place of its error."""
        self._deferring = True
        yield
        self._deferring = False

    def _handle(self, number: int, _: object) -> None:
        if not self._deferring:
            raise KeyboardInterrupt
        if not self.requested:
            self.requested, self._requested_at = True, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._requested_at + _ECHO_SECONDS:
            raise KeyboardInterrupt
