"""llguidance's matchers, in processes whose memory and time are capped.

llguidance's own limits leave out its stack, and most of its memory and time, and it aborts where it
runs out. So it runs here, where that ends nothing else. This file is run as a script, and imports
nothing of Headrace. It loads the vocabulary once, and forks a worker for each socket that it is
sent. All of them end when their sockets close.
"""

import ctypes
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

_LIBC = ctypes.CDLL(None)
_STACK_BYTES = 2**21


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo`."""

    _fields_ = [("counts", ctypes.c_uint * 10)]


def _heap_bytes() -> tuple[int, int]:
    """Those that are allocated, and those that malloc holds free."""
    _LIBC.mallinfo.restype = _Heap
    counts = _LIBC.mallinfo().counts
    return counts[4] + counts[7], counts[8]


def _pages() -> list[int]:
    """In bytes: all, resident, shared, text, 0, and data."""
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return [int(count) * resource.getpagesize() for count in file.read().split()]


def _cap(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _check(matchers: list[LLMatcher]) -> None:
    for matcher in matchers:
        if matcher.is_error():
            raise ValueError(matcher.get_error())


class _Worker:
    """An answer has a matcher for each of its grammars that the tokens so far fit."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._compiled: dict[tuple[str, ...], list[LLMatcher]] = {}  # The latest alone.
        self._sizes = 0, 0
        self._open: dict[int, list[LLMatcher]] = {}
        self.convert, self.is_special = grammar_from, vocabulary.is_special_token

    def _compile(self, grammars: tuple[str, ...]) -> list[LLMatcher]:
        if grammars not in self._compiled:
            self._compiled.clear()
            limits = LLParserLimits(verbose_errors=False)
            made = [LLMatcher(self._vocabulary, g, log_level=0, limits=limits) for g in grammars]
            for matcher in made:
                matcher.compute_bitmask()
            _check(made)
            self._compiled[grammars] = made
        return self._compiled[grammars]

    def measure(self, grammars: tuple[str, ...]) -> tuple[int, int]:
        """The bytes that their matchers take, and that each answer's copy adds."""
        if grammars not in self._compiled:
            self._compiled.clear()
            before = _heap_bytes()[0]
            self._compile(grammars)
            compiled = _heap_bytes()[0]
            self.start(0, grammars, [])
            self._sizes = max(compiled - before, 0), max(_heap_bytes()[0] - compiled, 0)
            del self._open[0]
        return self._sizes

    def start(self, number: int, grammars: tuple[str, ...], tokens: list[int]) -> None:
        self._open[number] = [matcher.deep_copy() for matcher in self._compile(grammars)]
        self._consume(number, tokens)

    def _consume(self, number: int, tokens: list[int]) -> list[LLMatcher]:
        own = self._open[number]
        own[:] = [matcher for matcher in own if not tokens or matcher.consume_tokens(tokens)] or own
        return own

    def step(self, number: int, tokens: list[int], forces: bool) -> tuple[list[int], bytes]:
        """After these tokens: those that are forced, and a bit for each that may follow them."""
        own = self._consume(number, tokens)
        forced = own[0].compute_ff_tokens() if forces and len(own) == 1 else []
        mask, *others = (matcher.compute_bitmask() for matcher in self._consume(number, forced))
        _check(own)
        for other in others:
            bits = int.from_bytes(mask, "little") | int.from_bytes(other, "little")
            mask = bits.to_bytes(len(mask), "little")
        return forced, mask

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._open.pop(number, None)
        _LIBC.malloc_trim(0)


def _work(link: Connection, worker: _Worker) -> None:
    """Answers each call with a result, an error, and the seconds that it took."""
    data_bytes = _pages()[5]
    while True:
        name, arguments, seconds, room_bytes = link.recv()
        _cap(resource.RLIMIT_DATA, data_bytes + room_bytes)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Nothing handles its signal.
        start = time.thread_time()
        answer: tuple[Any, str]
        try:
            answer = getattr(worker, name)(*arguments), ""
        except ValueError as error:
            answer = None, " ".join(str(error)[:2000].split("<state>")[0].split())[:400] or "?"
        signal.setitimer(signal.ITIMER_PROF, 0)
        link.send((*answer, time.thread_time() - start))


def main(descriptor: int) -> None:
    _cap(resource.RLIMIT_CORE, 0)
    _cap(resource.RLIMIT_STACK, _STACK_BYTES)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers leave no zombies.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    link, requests = Connection(os.dup(descriptor)), socket.socket(fileno=descriptor)
    try:
        worker = _Worker(LLTokenizer(*link.recv()))
    except ValueError as error:
        link.send(str(error))
        return
    with suppress(ValueError):  # What the first grammar sets up is then shared by all.
        worker.measure(('start: "{a" %json {}',))
    _LIBC.malloc_trim(0)
    link.send((_pages()[1], _heap_bytes()[1]))
    link.close()
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with suppress(OSError):  # With no room for a process, only this call fails.
            if os.fork() == 0:
                try:
                    requests.close()
                    _work(Connection(descriptors[0]), worker)
                finally:
                    os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    main(int(sys.argv[1]))
