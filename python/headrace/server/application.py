"""What a server and a router have in common: errors, the key, bodies and metrics."""

import hmac
import json
from collections.abc import Callable
from typing import Any, Protocol

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace._engine import format_size
from headrace.errors import Error, InputError
from headrace.server.errors import ApiError

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]


class FrontMetrics(Collector):
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.first_token = self.histogram("time_to_first_token", "From a request's arrival.")
        self.responses = Counter(
            "headrace_responses", "Responses by status.", ["status"], registry=self.registry
        )

    def histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"headrace_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)


class Front(Protocol):
    @property
    def metrics(self) -> FrontMetrics: ...
    def add_to(self, app: FastAPI) -> None: ...
    def close_all(self, error: ApiError) -> None: ...


def refusal(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, error.headers)


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, InputError):
        error = ApiError.of(error)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return refusal(error if isinstance(error, ApiError) else ApiError(500, str(error)))


def event(value: Any) -> str:
    # All ASCII, as some clients also break lines at U+2028 and the like.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


async def read_body(request: Request, limit: int, hold: Callable[[int], object] = int) -> bytes:
    """`hold` is told the size of each piece, and may refuse it."""
    too_large = ApiError(413, f"the body is over the limit of {format_size(limit)}")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
            hold(len(chunk))
    except ClientDisconnect:
        raise ApiError(400, "the body ends early") from None
    return bytes(body)


def make_application(front: Front, api_key: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    front.add_to(app)
    for kind in (ApiError, Error, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(front.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                front.metrics.responses.labels(message["status"]).inc()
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
            await refusal(error)(scope, receive, counted)

    return guarded
