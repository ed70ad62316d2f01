"""torchrun on loopback. As a script, it trains each job of a file in turn, as one of the ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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


def train_all(count, jobs, folder):
    """Each job is the keyword arguments of `headrace.train`. Starting torch outlasts any."""
    path = folder / f"jobs-{count}.json"
    path.write_text(json.dumps(jobs, default=str))
    with torchrun(count, __file__, path) as launcher:
        _, log = launcher.communicate(timeout=600)
    assert launcher.returncode == 0, log[-6000:]
    return log


if __name__ == "__main__":
    import headrace

    for job in json.loads(Path(sys.argv[1]).read_text()):
        headrace.train(**job)
