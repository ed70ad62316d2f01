"""This process's end of the workers of matchers.py."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from headrace.errors import Error, InputError


class OverrunError(Exception):
    """The worker has ended, as the call took too much memory, stack or time."""


def _end(process: "subprocess.Popen[bytes]", channel: socket.socket) -> None:
    channel.close()
    process.kill()
    process.wait()


class Spawner:
    """The process that holds the vocabulary, and from which workers are forked."""

    def __init__(self, vocabulary: Callable[[], tuple[Any, ...]]) -> None:
        """`vocabulary` gives the arguments of llguidance's LLTokenizer."""
        self._vocabulary, self._lock, self._is_closed = vocabulary, threading.Lock(), False
        self._start()

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            process = self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("matchers.py"), str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process to handle.
            )
        self._end = weakref.finalize(self, _end, process, self._channel)
        try:
            with Connection(self._channel.dup().detach()) as link:
                link.send(self._vocabulary())
                answer = link.recv()
        except (EOFError, OSError):
            raise Error(f"the process for grammars has ended with {process.wait()}") from None
        if isinstance(answer, str):
            raise InputError(f"grammars cannot use this tokenizer: {answer}")
        # A worker can fill the heap's free space without counting it.
        self.resident_bytes, self.free_bytes = map(int, answer)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._end()

    def fork(self) -> Connection:
        with self._lock:
            if self._is_closed:
                raise Error("the model is closed")
            if self._process.poll() is not None:  # As when the system is short of memory.
                self._end()
                self._start()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                socket.send_fds(self._channel, [b"."], [theirs.fileno()])
            except OSError as error:
                raise Error(f"the process for grammars has ended: {error.strerror}") from None
            return Connection(ours.detach())


class Worker:
    """It is forked at the first call, and again after one that ends it. Hold `turn` to call."""

    def __init__(self, spawner: Spawner, room_bytes: int) -> None:
        self._spawner, self._room_bytes = spawner, room_bytes
        self.size_bytes = room_bytes + spawner.free_bytes
        self._link: Connection | None = None
        self.turn = threading.Lock()
        self.held: dict[int, int] = {}  # The bytes of its grammars and answers, beyond its room.

    def call(self, seconds: float, name: str, *arguments: Any) -> tuple[Any, float]:
        """The result and its seconds. Raises ValueError with llguidance's message."""
        if self._link and self._link.poll():  # It has been ended from outside.
            self.close()
        link = self._link = self._link or self._spawner.fork()
        try:
            link.send((name, arguments, seconds, self._room_bytes + sum(self.held.values())))
            result, error, spent = link.recv()
        except BaseException as cause:
            self.close()
            raise OverrunError if isinstance(cause, EOFError | OSError) else cause from None
        if error:
            raise ValueError(error)
        return result, spent

    def close(self) -> None:
        link, self._link = self._link, None
        self.held.clear()
        if link is not None:
            link.close()
