"""Finds a rank that has gone, and has one process on each host say why the run ends."""

import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.errors import Error, InputError, RankError, ToldError
from headrace.ranks.failures import add_failure, count_failures, describe_repeats
from headrace.ranks.launch import Place
from headrace.report.console import Log, printable
from headrace.signals import StopRequests

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_BEAT_SECONDS = 0.25
_INQUEST_SECONDS = 2.0
_runs = itertools.count()


class RankWatch:
    """Each rank counts up in torchrun's store, on a thread, however long its steps take."""

    def __init__(self, store: "Store", place: Place, out: Path, timeout_seconds: float) -> None:
        self._store, self._place, self._out = store, place, out
        self._timeout_seconds = timeout_seconds
        self._prefix = f"run{next(_runs)}"
        self._heard = dict.fromkeys(range(place.count), (0, time.monotonic()))
        self._ended = threading.Event()
        store.set_timeout(timedelta(seconds=timeout_seconds))
        store.set(f"who/{place.rank}", json.dumps([place.name, place.seat]))
        self._beat()

    def _beat(self) -> None:
        for rank, (before, _) in self._heard.items():
            count = self._store.add(f"{self._prefix}/beat/{rank}", int(rank == self._place.rank))
            if count != before:
                self._heard[rank] = (count, time.monotonic())

    def _silent_since(self, moment: float) -> list[int]:
        """A rank's count is 0 before its run, and under 0 once it has finished."""
        return [r for r, (count, heard) in self._heard.items() if count > 0 and heard < moment]

    def _keep_beating(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            try:
                before = time.monotonic()
                self._beat()
                if not (silent := self._silent_since(before - self._timeout_seconds)):
                    continue
                cause = f"has not answered for {self._timeout_seconds:g} s (--rank-timeout)"
                error = self._settle(silent[0], RankError(cause), " ")
            except RuntimeError:
                error = RankError("torchrun's store, on the host that it was started with, is gone")
            if self._ended.is_set():
                return
            # The main thread may be in a collective, which nothing else would end.
            if not isinstance(error, ToldError):
                Log().write(f"error: {printable(str(error))}\n")
            os._exit(1)

    def _find_lost(self) -> int | None:
        start = time.monotonic() + _BEAT_SECONDS * 2
        while (silent := self._silent_since(start)) and time.monotonic() < start + _INQUEST_SECONDS:
            if self._store.check([f"{self._prefix}/error"]):
                return None
            time.sleep(_BEAT_SECONDS / 4)
        return silent[0] if silent else None

    def _settle(self, rank: int, error: Exception, joint: str) -> Error:
        """The first error of any rank is everyone's."""
        name, seat = f"rank {rank}", ""
        if self._store.check([f"who/{rank}"]):
            name, seat = json.loads(self._store.get(f"who/{rank}"))
        text, is_input = f"{name}{joint}{error or 'out of memory'}", isinstance(error, InputError)
        if not is_input and (earlier := count_failures(self._out)[seat]):
            text += f"\n  It fails again and again: {describe_repeats(seat, earlier + 1)}."
        own = json.dumps([self._place.rank, is_input, text])
        first = self._store.compare_set(f"{self._prefix}/error", "", own).decode()
        if first == own and seat and not is_input:
            add_failure(self._out, seat, str(error))
        _, is_input, text = json.loads(first)
        settled = InputError(text) if is_input else RankError(text)
        tells = self._store.add(f"{self._prefix}/told/{socket.gethostname()}", 1) == 1
        return settled if tells else ToldError(settled)

    @contextmanager
    def watching(self, stop: StopRequests) -> Iterator[None]:
        thread = threading.Thread(target=self._keep_beating, daemon=True)
        thread.start()
        try:
            yield
            with suppress(RuntimeError):  # The store may have gone with a rank that has finished.
                self._store.add(f"{self._prefix}/beat/{self._place.rank}", -(2**60))
        except (Error, OSError, MemoryError) as error:
            settled: Exception = error
            # torchrun answers one rank's end with SIGTERM to the others.
            with stop.deferred(), suppress(RuntimeError):
                lost = self._find_lost() if isinstance(error, RankError) else None
                if lost is None:
                    settled = self._settle(self._place.rank, error, ": ")
                else:
                    cause = RankError("has died, so the run ends. The same command resumes it")
                    settled = self._settle(lost, cause, " ")
            raise settled from None
        finally:
            self._ended.set()
            thread.join()
