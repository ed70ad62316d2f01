"""Finds a rank that has gone, and has one process on each host say why the run ends."""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.errors import Error, InputError, RankError, ReportedError, TransientError
from headrace.report.console import Log, printable
from headrace.signals import StopRequests
from headrace.training.ranks.failures import add_failure, count_failures, describe_repeats
from headrace.training.ranks.launch import Place

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_BEAT_SECONDS = 0.25
_INQUEST_SECONDS = 2.0


class RankWatch:
    """Each rank counts up in torchrun's store, on a thread, however long its steps take.

    Its clock stands still while the process is suspended, so that it blames nobody for that.
    """

    def __init__(self, store: "Store", place: Place, out: Path, timeout_seconds: float) -> None:
        """`store` is of this run alone."""
        # With a connection of its own, as the main thread may wait on the other.
        self._store: Store = store.clone()  # type: ignore[attr-defined]
        self._place, self._out = place, out
        self._timeout_seconds = timeout_seconds
        self._now = 0.0
        self._heard = dict.fromkeys(range(place.count), (0, self._now))
        self._ended = threading.Event()
        store.set(f"who/{place.rank}", json.dumps([place.name, place.seat]))
        self._beat()

    def _beat(self) -> None:
        for rank, (before, _) in self._heard.items():
            count = self._store.add(f"beat/{rank}", int(rank == self._place.rank))
            if count != before:
                self._heard[rank] = (count, self._now)

    def _silent_since(self, moment: float) -> list[int]:
        """A rank's count is 0 before its run, and under 0 once it has left in good order."""
        return [r for r, (count, heard) in self._heard.items() if count > 0 and heard < moment]

    def _give_up(self, error: Error) -> None:
        """The main thread may be in a collective, which nothing else would end."""
        if self._ended.is_set():
            return
        if not isinstance(error, ReportedError):
            Log().write(f"error: {printable(str(error))}\n")
        os._exit(1)

    def _keep_beating(self) -> None:
        with suppress(RuntimeError):  # The clock's thread finds that the store has gone.
            while not self._ended.wait(_BEAT_SECONDS):
                before = self._now
                self._beat()
                if silent := self._silent_since(before - self._timeout_seconds):
                    cause = f"has not answered for {self._timeout_seconds:g} s (--rank-timeout)"
                    self._give_up(self._settle(silent[0], TransientError(cause), " "))

    def _keep_time(self) -> None:
        """It never calls the store, as a call to a host that is frozen does not return."""
        while not self._ended.wait(_BEAT_SECONDS):
            self._now += _BEAT_SECONDS
            if self._place.rank in self._silent_since(self._now - self._timeout_seconds):
                host = os.environ["MASTER_ADDR"]
                cause = (
                    f"torchrun's store on {host} has not answered for {self._timeout_seconds:g} s"
                )
                self._give_up(RankError(f"{self._place.name}: {cause}"))

    def _find_lost(self) -> int | None:
        start = self._now + 2 * _BEAT_SECONDS
        while (silent := self._silent_since(start)) and self._now < start + _INQUEST_SECONDS:
            if self._store.check(["error"]):
                return None
            time.sleep(_BEAT_SECONDS / 4)
        return silent[0] if silent else None

    def _settle(self, rank: int, error: Exception, joint: str) -> Error:
        """The first error of any rank is everyone's."""
        name, seat = json.loads(self._store.get(f"who/{rank}"))
        text = f"{name}{joint}{str(error) or 'out of memory'}"
        # Others, such as a loss that diverges, would come on any machine.
        is_its_own = isinstance(error, TransientError | OSError | MemoryError)
        is_its_own &= not isinstance(error, RankError)
        if is_its_own and (earlier := count_failures(self._out)[seat]):
            text += f"\n  It fails again and again: {describe_repeats(seat, earlier + 1)}."
        own = json.dumps([self._place.rank, isinstance(error, InputError), text])
        first = self._store.compare_set("error", "", own).decode()
        if first == own and is_its_own:
            add_failure(self._out, seat, str(error))
        _, is_input, text = json.loads(first)
        settled = InputError(text) if is_input else RankError(text)
        reports = self._store.add(f"reported/{socket.gethostname()}", 1) == 1
        return settled if reports else ReportedError(settled)

    def _explain(self, error: Exception) -> BaseException:
        if not isinstance(error, RankError):
            return self._settle(self._place.rank, error, ": ")
        if self._store.check(["interrupted"]):
            return KeyboardInterrupt()
        if (lost := self._find_lost()) is None:
            return self._settle(self._place.rank, error, ": ")
        cause = TransientError("has died, so the run ends. The same command resumes it")
        return self._settle(lost, cause, " ")

    def _leave(self, is_interrupted: bool) -> None:
        with suppress(RuntimeError):  # The store may have gone with a rank that has left.
            if is_interrupted:
                self._store.set("interrupted", "")
            self._store.add(f"beat/{self._place.rank}", -(2**60))

    @contextmanager
    def watching(self, stop: StopRequests) -> Iterator[None]:
        chores = (self._keep_beating, self._keep_time)
        threads = [threading.Thread(target=chore, daemon=True) for chore in chores]
        for thread in threads:
            thread.start()
        try:
            yield
            self._leave(is_interrupted=False)
        except KeyboardInterrupt:
            self._leave(is_interrupted=True)
            raise
        except (Error, OSError, MemoryError) as error:
            explained: BaseException = error
            # torchrun answers one rank's end with SIGTERM to the others.
            with stop.deferred():
                with suppress(RuntimeError):
                    explained = self._explain(error)
                raise explained from None
        finally:
            self._ended.set()
            for thread in threads:
                thread.join(_INQUEST_SECONDS)
