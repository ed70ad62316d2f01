"""Clients that each send their next request once the last is answered, and what they see."""

import random
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import NamedTuple

from headrace.errors import Error
from headrace.infer.loaded import LoadedModel
from headrace.infer.prompts import Prompt
from headrace.infer.reply import Completion
from headrace.infer.settings import Settings

# Of each kind of time, the latest are kept, so that a long run stays within --ram.
_KEPT_TIMES = 50_000
TIMES = ("ttft_seconds", "tpot_seconds", "itl_seconds", "latency_seconds")


class Load(NamedTuple):
    prompt_length: int
    output_length: int
    concurrency: int


def summarise(times: Iterable[float]) -> dict[str, float] | None:
    """Percentiles lie on the line between the two nearest values."""
    if not (ranked := sorted(times)):
        return None
    summary = {"mean": fmean(ranked)}
    for name, share in (("min", 0), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1)):
        below, part = divmod(share * (len(ranked) - 1), 1)
        low, high = ranked[int(below)], ranked[int(below) + (part > 0)]
        summary[name] = low + part * (high - low)
    return summary


class Clients:
    def __init__(self, model: LoadedModel, load: Load, draw: random.Random) -> None:
        self._model, self._load, self._draw = model, load, draw
        self.times: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT_TIMES))
        self.output_tokens = 0

    def run(self, rounds: int, on_progress: Callable[[float], None]) -> float:
        """Returns the seconds from the first request to the last token."""
        tokens = self._load.output_length * self._load.concurrency
        started = time.perf_counter()
        for _ in range(self._load.concurrency):
            self._send(rounds)
        while self._model.open_count:
            on_progress(self.output_tokens / (rounds * tokens))
            self._model.wait_and_deliver()
        return time.perf_counter() - started

    def _send(self, rounds: int) -> None:
        variant, length = self._model.variant(), self._load.output_length
        ids = self._draw.choices(range(variant.text.vocabulary), k=self._load.prompt_length)
        # With a salt of its own, it finds nothing cached, even by an earlier run.
        salt = secrets.token_hex(16)
        settings = Settings(max_tokens=length, temperature=0, repetition_penalty=1, cache_salt=salt)
        first = last = 0.0

        def receive(delta: Completion) -> None:
            nonlocal first, last
            now = time.perf_counter()
            if delta.error:
                raise Error(delta.error)
            if first:
                self.times["itl_seconds"].append(now - last)
            first, last = first or now, now
            self.output_tokens += len(delta.token_ids)
            if delta.is_last:
                self.times["ttft_seconds"].append(first - sent)
                self.times["latency_seconds"].append(now - sent)
                if length > 1:
                    self.times["tpot_seconds"].append((now - first) / (length - 1))
                if rounds > 1:
                    self._send(rounds - 1)

        sent = time.perf_counter()
        self._model.start(variant, [Prompt(ids, end_ids=[])], settings, length, receive)
