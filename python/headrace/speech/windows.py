"""Long audio as windows of 30 s, and a window's tokens as segments."""

import asyncio
from concurrent.futures import Executor
from itertools import pairwise

import numpy as np

from headrace.media.audio import SAMPLE_RATE, Samples, stream_audio
from headrace.media.files import MediaFile
from headrace.speech.tokens import WINDOW_SECONDS

WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE
_TIMESTAMP_SAMPLES = SAMPLE_RATE // 50
# A pause is the quietest fifth of a second among a window's last five seconds.
_PAUSE_SAMPLES, _PAUSE_CANDIDATES = SAMPLE_RATE // 5, 25

Span = tuple[int, int, list[int]]  # Its first sample, its end, and its tokens.


class Reader:
    """Hands out a file's samples in order, while `decoder`, which has one thread, reads ahead."""

    def __init__(self, file: MediaFile, max_seconds: float, decoder: Executor) -> None:
        self.position = 0  # In samples. The caller moves it on, by a window at most.
        self._pieces, self._decoder = stream_audio(file, max_seconds), decoder
        self._first = 0
        self._ahead = decoder.submit(self._extended, np.zeros(0, np.float32), WINDOW_SAMPLES)

    def _extended(self, samples: Samples, count: int) -> Samples:
        parts, count = [samples], count - len(samples)
        while count >= 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            count -= len(piece)
        return np.concatenate(parts)

    async def rest(self) -> Samples:
        """From `position` on: more than a window, or all that is left."""
        samples = (await asyncio.wrap_future(self._ahead))[self.position - self._first :]
        self._first = self.position
        self._ahead = self._decoder.submit(self._extended, samples, 2 * WINDOW_SAMPLES)
        return samples

    def close(self) -> None:
        self._decoder.submit(self._pieces.close)


def up_to_pause(samples: Samples) -> Samples:
    """At most a window of them."""
    if len(samples) <= WINDOW_SAMPLES:
        return samples
    first = WINDOW_SAMPLES - _PAUSE_CANDIDATES * _PAUSE_SAMPLES
    loudness = np.abs(samples[first:WINDOW_SAMPLES]).reshape(_PAUSE_CANDIDATES, -1).sum(1)
    return samples[: first + int((loudness.argmin() + 0.5) * _PAUSE_SAMPLES)].copy()


def spans_of(ids: list[int], first_timestamp: int, count: int) -> tuple[list[Span], int]:
    """The segments of a window of `count` samples, and the sample at which the next one starts.

    Two timestamps in a row close one segment and open another. One that is left open is dropped,
    to be heard again whole. A lone timestamp at the end says that no more speech follows.
    """

    def sample_of(token: int) -> int:
        return min((token - first_timestamp) * _TIMESTAMP_SAMPLES, count)

    is_time = [token >= first_timestamp for token in ids]
    cuts = [at for at, pair in enumerate(pairwise(is_time), 1) if all(pair)]
    if not cuts:
        last = max(ids, default=0)
        return [(0, sample_of(last) if last > first_timestamp else count, ids)], count
    is_over = is_time[-2:] == [False, True]
    parts = [ids[first:end] for first, end in pairwise([0, *cuts, *[len(ids)] * is_over])]
    spans = [(sample_of(part[0]), sample_of(part[-1]), part) for part in parts]
    return spans, count if is_over else spans[-1][1] or count
