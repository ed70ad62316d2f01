"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from headrace.infer.loaded import LoadedModel
from headrace.infer.reply import Completion
from headrace.options.serving import ServeOptions
from headrace.server import requests
from headrace.server.application import event, read_body
from headrace.server.errors import ApiError
from headrace.server.exchange import Exchange
from headrace.server.metrics import Metrics
from headrace.server.responses import Responses

Result = TypeVar("Result")


class Routes:
    def __init__(self, model: LoadedModel, served: requests.Served, options: ServeOptions) -> None:
        self._model = model
        self._served = served
        self._most_answers = model.plan["sequences"] + options.max_queue
        self._options = options
        self._flags = {"role": options.role, "drain_seconds": options.drain_seconds}
        self._instance = secrets.token_hex(8)
        self._created = int(time.time())
        self.metrics = Metrics(model)
        # One at a time, so that one request's worth of memory covers tokenizing.
        self._reader, self._reading = ThreadPoolExecutor(1), asyncio.Lock()
        self._compiler = ThreadPoolExecutor(1)  # A slow grammar holds up only other grammars.
        self._watched: dict[asyncio.Task[None], Exchange] = {}

    def add_to(self, app: FastAPI) -> None:
        app.get("/health")(self.health)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/chat/completions")(self.generate)
        app.post("/v1/completions")(self.generate)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        app.get("/cluster/status")(self.status)
        app.post("/cluster/describe/v1/chat/completions")(self.describe)
        app.post("/cluster/describe/v1/completions")(self.describe)

    def close_all(self, error: ApiError) -> None:
        for exchange in self._watched.values():
            exchange.close(error)

    async def health(self) -> Response:
        return JSONResponse({"status": "ok"})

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
        order = (await self._read_order(request))[1]
        prompts, settings = [prompt.ids for prompt in order.prompts], order.settings
        own = {"model": order.name, "prompt": prompts, "cache_salt": settings.cache_salt}
        return JSONResponse(own | {"n": settings.n, "max_tokens": settings.max_tokens or 1})

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._served.values()))

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created}
        return card | {"owned_by": "headrace", "max_model_len": self._model.plan["context_tokens"]}

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._card, self._names()))})

    async def model(self, name: str) -> Response:
        return JSONResponse(self._card(requests.find_model(self._served, name)[0]))

    async def tokenize(self, request: Request) -> Response:
        read = partial(requests.tokenize, self._served)
        return JSONResponse((await self._read(request, read))[1])

    async def detokenize(self, request: Request) -> Response:
        read = partial(requests.detokenize, self._served)
        return JSONResponse((await self._read(request, read))[1])

    async def _read(
        self, request: Request, read: Callable[[bytes], Result]
    ) -> tuple[Exchange, Result]:
        claim = request.scope["claim"]
        exchange = Exchange(self._model, claim, self._most_answers, self.metrics)
        body = await read_body(request, self._options.max_body)
        exchange.body_bytes = len(body)
        async with self._reading, claim.borrowing(self._options.parsing_bytes(len(body))[1]):
            result = await asyncio.wrap_future(self._reader.submit(read, body))
        watcher = asyncio.create_task(exchange.close_with(request))
        self._watched[watcher] = exchange
        watcher.add_done_callback(self._watched.pop)
        return exchange, result

    async def _read_order(self, request: Request) -> tuple[Exchange, requests.Order]:
        is_chat = "/chat/" in request.scope["path"]
        return await self._read(request, partial(requests.draft_order, self._served, is_chat))

    async def generate(self, request: Request) -> Response:
        exchange, order = await self._read_order(request)
        if order.prompts[0].make_guide:
            await exchange.compile(order, self._compiler)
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
