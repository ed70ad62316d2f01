"""Ranks on loopback: under torchrun, or forked from a process that has imported torch already.

That import takes longer than any job here, and torchrun and each of its ranks would repeat it.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import headrace
from headrace import cli

from helpers.support import free_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["headrace.cli.train", "headrace.training.ranks.joining"])


def rank_processes(launcher):
    """Their ids, by rank."""
    found = {}
    for task in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
        for pid in task.read_text().split():
            with suppress(OSError, KeyError):
                pairs = Path(f"/proc/{pid}/environ").read_text().split("\0")
                found[int(dict(pair.split("=", 1) for pair in pairs if pair)["RANK"])] = int(pid)
    return found


@contextmanager
def torchrun(count, *arguments, restarts=0):
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", count]
    words += [
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
        "--max-restarts",
        restarts,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, [*words, *arguments])], **pipes) as launcher:
        try:
            yield launcher
        finally:
            for pid in rank_processes(launcher).values() if launcher.poll() is None else ():
                os.kill(pid, signal.SIGKILL)
            launcher.kill()


def environments(count):
    """What torchrun would give each rank, but that rank 0 hosts the store."""
    shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)
    ]


def _enter(environment, log, action, argument):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:  # noqa: PTH123
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(action(argument))


class Rank:
    """A forked process that calls action(argument), with the methods of Popen that tests use."""

    def __init__(self, environment, log, action, argument):
        self.stderr = log
        self._process = _FORKS.Process(
            target=_enter, args=(environment, log.name, action, argument)
        )
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def finish(self, timeout=120):
        """Its exit status, and all that it has printed."""
        self._process.join(timeout)
        return self.poll(), self.stderr.read()

    def close(self):
        self._process.kill()
        self._process.join()


@contextmanager
def _forked(action, arguments):
    with ExitStack() as stack:
        ranks = []
        for environment, argument in zip(environments(len(arguments)), arguments, strict=True):
            log = stack.enter_context(tempfile.NamedTemporaryFile("r"))
            ranks.append(Rank(environment, log, action, argument))
            stack.callback(ranks[-1].close)
        yield ranks


def forked_commands(*commands):
    """A rank for each, with no launcher to end one when another has gone, as on several hosts."""
    return _forked(cli.main, [list(map(str, words)) for words in commands])


def _train_each(jobs):
    for job in jobs:
        headrace.train(**job)


def train_all(count, jobs):
    """Each job is the keyword arguments of `headrace.train`. Returns what the ranks printed."""
    with _forked(_train_each, [jobs] * count) as ranks:
        statuses, logs = zip(*(rank.finish(600) for rank in ranks), strict=True)
    assert statuses == (0,) * count, "".join(log[-3000:] for log in logs)
    return "".join(logs)
