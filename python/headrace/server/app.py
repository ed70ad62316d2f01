"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.errors import Error, InputError
from headrace.inference.loaded import LoadedModel
from headrace.inference.reply import Completion
from headrace.server import requests
from headrace.server.errors import ApiError
from headrace.server.exchange import Capacity, Exchange
from headrace.server.metrics import Metrics
from headrace.server.responses import Responses

Result = TypeVar("Result")


def _refusal(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, error.headers)


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, InputError):
        error = ApiError.of(error)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return _refusal(error if isinstance(error, ApiError) else ApiError(500, str(error)))


def _event(value: Any) -> str:
    # All ASCII, as some clients also break lines at U+2028 and the like.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


class Routes:
    def __init__(self, model: LoadedModel, served: requests.Served, capacity: Capacity) -> None:
        self._model = model
        self._served = served
        self._capacity = capacity
        self._created = int(time.time())
        self._metrics = Metrics(model)
        # One at a time, so that one request's worth of memory covers tokenizing.
        self._reader = ThreadPoolExecutor(1)
        self._watched: dict[asyncio.Task[None], Exchange] = {}

    def application(self, api_key: str | None) -> ASGIApp:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.get("/health")(self.health)
        app.get("/metrics")(self.metrics)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        for kind in (ApiError, Error, HTTPException, Exception):
            app.add_exception_handler(kind, _refuse)

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._metrics.responses.labels(message["status"]).inc()
                await send(message)

            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if (
                api_key is None
                or scope["path"] == "/health"
                or (scheme.lower() == b"bearer" and hmac.compare_digest(key, api_key.encode()))
            ):
                await app(scope, receive, counted)
            else:
                error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
                await _refusal(error)(scope, receive, counted)

        return guarded

    def close_all(self, error: ApiError) -> None:
        for exchange in self._watched.values():
            exchange.close(error)

    async def health(self) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created}
        return card | {"owned_by": "headrace", "max_model_len": self._model.plan["context_tokens"]}

    async def models(self) -> Response:
        names = dict.fromkeys(name for name, _ in self._served.values())
        return JSONResponse({"object": "list", "data": list(map(self._card, names))})

    async def model(self, name: str) -> Response:
        return JSONResponse(self._card(requests.find_model(self._served, name)[0]))

    async def tokenize(self, request: Request) -> Response:
        read = partial(requests.tokenize, self._served)
        return JSONResponse((await self._read(request, read))[1])

    async def detokenize(self, request: Request) -> Response:
        read = partial(requests.detokenize, self._served)
        return JSONResponse((await self._read(request, read))[1])

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, is_chat=True)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, is_chat=False)

    async def _read(
        self, request: Request, read: Callable[[bytes], Result]
    ) -> tuple[Exchange, Result]:
        exchange = Exchange(self._model, self._capacity, self._metrics)
        try:
            body = await exchange.read_body(request)
            result = await asyncio.get_running_loop().run_in_executor(self._reader, read, body)
        except BaseException:
            exchange.close()
            raise
        watcher = asyncio.create_task(exchange.close_with(request))
        self._watched[watcher] = exchange
        watcher.add_done_callback(self._watched.pop)
        return exchange, result

    async def _generate(self, request: Request, is_chat: bool) -> Response:
        read = partial(requests.read_order, self._served, is_chat)
        exchange, order = await self._read(request, read)
        exchange.start(order)
        responses = Responses(order, order.name, order.variant.text.pieces)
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
                    yield _event(chunk)
        except ApiError as error:
            yield _event(error.body)
            return
        yield (_event(responses.usage_chunk()) if usage else "") + "data: [DONE]\n\n"
