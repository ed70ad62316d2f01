"""One request, from its first byte to the end of its connection."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor

from starlette.requests import Request

from headrace.infer.loaded import LoadedModel
from headrace.infer.prompts import compile_grammar
from headrace.infer.reply import Completion
from headrace.server.capacity import Claim
from headrace.server.errors import ApiError
from headrace.server.metrics import Metrics
from headrace.server.requests import Order

# What Python and the engine hold for each, with the text that it is turned into.
_PARSED_BYTES = 10  # For a byte of a schema.
_LISTED_ID_BYTES = 48
_COPIED_ID_BYTES = 12
_TOKEN_BYTES = 64
_LOGPROB_BYTES = 600
_USUAL_COMPLETION_TOKENS = 16


class Exchange:
    def __init__(
        self, model: LoadedModel, claim: Claim, most_answers: int, metrics: Metrics
    ) -> None:
        self.body_bytes = 0
        self._model = model
        self._claim = claim
        self._most_answers = most_answers
        self._metrics = metrics
        self._start_seconds = time.monotonic()
        self._last_seconds: dict[int, float] = {}
        self._numbers: list[int] = []
        self._unfinished = 0
        self._is_guided = False
        self._arrived: dict[int, Completion] = {}  # What a slow reader has not taken is joined.
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def _hold(self, size_bytes: int) -> None:
        self._claim.hold(size_bytes, is_answer=bool(self._numbers))

    async def compile(self, order: Order, compiler: Executor) -> None:
        """What was parsed counts while it waits for its turn, which it skips if it is closed."""
        ids = sum(len(prompt.ids) for prompt in order.prompts)
        self._hold(size_bytes := self.body_bytes * _PARSED_BYTES + ids * _LISTED_ID_BYTES)
        await asyncio.wrap_future(
            compiler.submit(lambda: self._error or compile_grammar(order.prompts))
        )
        self._hold(-size_bytes)

    async def decode(self, order: Order, decoder: Executor) -> None:
        """A chat's media count until it ends, and decoding them for as long as it takes."""
        [prompt] = order.prompts
        self._hold(prompt.media_bytes + prompt.decoding_bytes)
        try:
            await asyncio.wrap_future(decoder.submit(lambda: self._error or prompt.media))
        finally:
            self._hold(-prompt.decoding_bytes)

    def start(self, order: Order) -> None:
        if self._error:
            raise self._error
        count, n = len(order.prompts) * order.settings.n, order.settings.n
        if count > self._most_answers:
            raise ApiError(400, f"{count} answers are more than the queue holds", "n")
        if self._model.open_count + count > self._most_answers:
            raise ApiError.busy("the queue is full")
        guide = order.prompts[0].guide
        self._is_guided = guide is not None
        ids = sum(len(prompt.ids) + len(order.settings.logit_bias) for prompt in order.prompts)
        grammar = guide.bytes_for(count) if guide else 0
        self._hold(ids * (_LISTED_ID_BYTES + n * _COPIED_ID_BYTES) + grammar)
        self._numbers = self._model.start(
            order.variant, order.prompts, order.settings, _USUAL_COMPLETION_TOKENS, self._receive
        )
        self._unfinished = count

    @staticmethod
    def _bytes_of(delta: Completion) -> int:
        entries = sum(1 + len(token.top) for token in delta.logprobs)
        return len(delta.token_ids) * _TOKEN_BYTES + entries * _LOGPROB_BYTES

    def _receive(self, delta: Completion) -> None:
        now, last = time.monotonic(), self._last_seconds.get(delta.index)
        if last is None:
            self._metrics.first_token.observe(now - self._start_seconds)
        else:
            self._metrics.between_tokens.observe(now - last)
        self._last_seconds[delta.index] = now
        try:
            if delta.error:
                raise ApiError(400 if self._is_guided else 500, delta.error)
            self._hold(self._bytes_of(delta))
        except ApiError as error:
            self.close(error.with_traceback(None))
            return
        self._unfinished -= delta.is_last
        self._arrived.setdefault(delta.index, Completion(delta.index)).extend(delta)
        self._changed.set()

    async def deltas(self, kept: bool) -> AsyncIterator[Completion]:
        """Raises ApiError if an answer fails. Those that are `kept` go on counting as held."""
        while self._unfinished or self._arrived or self._error:
            await self._changed.wait()
            self._changed.clear()
            while self._arrived and not self._error:
                delta = self._arrived.pop(next(iter(self._arrived)))
                size_bytes = self._bytes_of(delta)
                yield delta
                self._hold(0 if kept else -size_bytes)
            if self._error:
                raise self._error

    async def close_with(self, request: Request) -> None:
        """The server reports the end of the response, too, as a disconnection."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.close()

    def close(self, error: ApiError | None = None) -> None:
        self._model.cancel(self._numbers)
        self._arrived.clear()
        self._error = self._error or error or ApiError(499, "the client has gone")
        self._changed.set()
