"""`--retries`: trains in a child process, so that even a crash or a kill can be followed up."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.errors import Error, TransientError
from headrace.options.training import Run
from headrace.report.console import format_duration, log_line
from headrace.signals import StopRequests

_LONGEST_PAUSE_SECONDS = 300

# A terminal sends Ctrl-C to both processes. The child hears of it from its parent alone.
_CHILD = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[3:];"
    "from headrace.training.supervisor import work; work(*map(int, sys.argv[1:3]))"
)


def supervise(
    train: Callable[..., dict[str, Any]], options: Run, *arguments: Any
) -> dict[str, Any]:
    """The child calls train(options, *arguments, the RAM that this process takes)."""
    # Only this process's own pages add to the child's, as they share their libraries.
    found = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    job = (train, options, *arguments, int(found[1]) * 1024 if found else 0)
    with StopRequests() as stop:
        restarts = 0
        while isinstance(outcome := _attempt(job, stop), TransientError | MemoryError):
            cause = str(outcome) or "out of memory"
            if restarts == options.retries:
                raise TransientError(f"{cause}\n  Gave up, as --retries {restarts} is used up.")
            pause = min(2**restarts, _LONGEST_PAUSE_SECONDS)
            restarts += 1
            text = (
                f"{cause}\n  Restart {restarts} of {options.retries} in {format_duration(pause)}."
            )
            log_line("failed", text)
            time.sleep(pause)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome | {"restarts": restarts}


def _attempt(job: tuple[Any, ...], stop: StopRequests) -> dict[str, Any] | BaseException:
    ours, theirs = Pipe()
    command = [sys.executable, "-c", _CHILD, str(os.getpid()), str(theirs.fileno()), *sys.path]
    outcome: dict[str, Any] | BaseException | None = None
    with ours, stop.deferred(), subprocess.Popen(command, pass_fds=[theirs.fileno()]) as child:
        theirs.close()
        try:
            ours.send(job)
            while not stop.requested and not ours.poll(0.1):
                pass
            if stop.requested:
                child.terminate()
            outcome = ours.recv()
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            child.kill()
            raise
    if stop.requested and not isinstance(outcome, dict | KeyboardInterrupt | Error):
        return KeyboardInterrupt()
    if outcome is not None:
        return outcome
    if child.returncode >= 0:
        return Error(f"the training process ended with status {child.returncode}")
    number = -child.returncode
    hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
    return TransientError(f"the training process died of {signal.strsignal(number)!r}{hint}")


def work(parent: int, descriptor: int) -> None:
    """The child. It sends back the summary, or what it raised."""
    _engine.end_with_parent()
    if os.getppid() != parent:
        return
    with Connection(descriptor) as connection:
        try:
            train, *arguments = connection.recv()
            outcome: dict[str, Any] | BaseException = train(*arguments)
        except (Error, OSError, MemoryError, KeyboardInterrupt) as error:
            outcome = error
        connection.send(outcome)
