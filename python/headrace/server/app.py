"""The routes of a model that generates text."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from headrace._engine import format_size
from headrace.infer.loaded import LoadedModel
from headrace.infer.reply import Completion
from headrace.server import requests
from headrace.server.application import event, read_body
from headrace.server.errors import ApiError
from headrace.server.exchange import Exchange
from headrace.server.responses import Responses
from headrace.server.routes import ModelRoutes

Result = TypeVar("Result")
# The end of a string that holds a file. Parsing takes far less for it than JSON may.
_BASE64 = re.compile(rb'[",][A-Za-z0-9+/=\\]{1024,}"')
_BASE64_COPIES = 3


class Routes(ModelRoutes[LoadedModel]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._flags = {"role": self._options.role, "drain_seconds": self._options.drain_seconds}
        self._flags["max_body_bytes"] = self._limits.body_bytes
        self._instance = secrets.token_hex(8)
        self._compiler = ThreadPoolExecutor(1)  # A slow grammar holds up only other grammars.
        self._watched: dict[asyncio.Task[None], Exchange] = {}

    def add_to(self, app: FastAPI) -> None:
        super().add_to(app)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        app.get("/cluster/status")(self.status)
        app.post("/cluster/describe/v1/chat/completions")(self.describe)
        app.post("/cluster/describe/v1/completions")(self.describe)

    def close_all(self, error: ApiError) -> None:
        for exchange in self._watched.values():
            exchange.close(error)

    async def status(self) -> Response:
        """For a router: the plan, with the costs that have been measured."""
        figures, plan = self._model.statistics(), self._model.plan
        pool = figures["cache"]["tiers"].get("pool")
        seconds = None
        if pool and not pool["trouble"]:
            seconds = (
                pool["load_seconds"] / max(pool["loaded_bytes"], 1) * plan["kv_stored_token_bytes"]
            )
        first, *adapters = self._names()
        own = {"instance": self._instance, "names": [first, *sorted(adapters)]} | self._flags
        costs = {"step_costs": figures["step_costs"], "pool_token_seconds": seconds}
        return JSONResponse(plan | own | costs)

    async def describe(self, request: Request) -> Response:
        """For a router: a request's prompts as ids, in the form of a request for a completion."""
        return JSONResponse((await self._read_order(request))[1].described())

    async def tokenize(self, request: Request) -> Response:
        read = partial(requests.tokenize, self._served)
        return JSONResponse((await self._read(request, read))[1])

    async def detokenize(self, request: Request) -> Response:
        read = partial(requests.detokenize, self._served)
        return JSONResponse((await self._read(request, read))[1])

    def _sizes_of(self, body: bytes) -> tuple[int, int]:
        """Its bytes that are not media, and what parsing it borrows."""
        limits, media_bytes = self._limits, 0
        if limits.decoding_bytes and len(body) > 2**20:
            media_bytes = sum(found.end() - found.start() for found in _BASE64.finditer(body))
        if (text_bytes := len(body) - media_bytes) > limits.text_bytes:
            limit = format_size(limits.text_bytes)
            raise ApiError(413, f"without its media, the body is over the limit of {limit}")
        return text_bytes, limits.parsing_bytes(text_bytes)[1] + _BASE64_COPIES * media_bytes

    async def _read(
        self, request: Request, read: Callable[[bytes], Result]
    ) -> tuple[Exchange, Result]:
        claim = request.scope["claim"]
        exchange = Exchange(self._model, claim, self._most_answers, self.metrics)
        body = await read_body(request, self._limits.body_bytes)
        exchange.body_bytes, lent_bytes = self._sizes_of(body)
        async with self._reading, claim.borrowing(lent_bytes):
            result = await asyncio.wrap_future(self._reader.submit(read, body))
        watcher = asyncio.create_task(exchange.close_with(request))
        self._watched[watcher] = exchange
        watcher.add_done_callback(self._watched.pop)
        return exchange, result

    async def _read_order(self, request: Request) -> tuple[Exchange, requests.Order]:
        is_chat = "/chat/" in request.scope["path"]
        return await self._read(request, partial(requests.draft_order, self._served, is_chat))

    async def answer(self, request: Request) -> Response:
        exchange, order = await self._read_order(request)
        if order.prompts[0].make_guide:
            await exchange.compile(order, self._compiler)
        if order.prompts[0].placed:
            async with self._reading:
                await exchange.decode(order, self._reader)
        exchange.start(order)
        responses = Responses(order)
        answers = [Completion(index) for index in range(len(order.prompts) * order.settings.n)]
        order.prompts.clear()
        if order.streams:
            events = self._events(exchange, responses, order.streams_usage)
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        async for delta in exchange.deltas(kept=True):
            answers[delta.index].extend(delta)
        return JSONResponse(responses.whole(answers))

    @staticmethod
    async def _events(exchange: Exchange, responses: Responses, usage: bool) -> AsyncIterator[str]:
        try:
            async for delta in exchange.deltas(kept=False):
                if chunk := responses.chunk(delta):
                    yield event(chunk)
        except ApiError as error:
            yield event(error.body)
            return
        yield (event(responses.usage_chunk()) if usage else "") + "data: [DONE]\n\n"
