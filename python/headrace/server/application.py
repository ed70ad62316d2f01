"""What a server and a router have in common: errors, bodies and metrics."""

import json
import sys
from typing import Any, Protocol

from fastapi import FastAPI, Request
from fastapi.responses import Response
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
from headrace.server.access import refusal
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

    def count(self, status: int) -> None:
        self.responses.labels(status).inc()

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted_app(scope: Scope, receive: Receive, send: Send) -> None:
            async def counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.count(message["status"])
                await send(message)

            await app(scope, receive, counted)

        return counted_app


class Front(Protocol):
    @property
    def metrics(self) -> FrontMetrics: ...
    def add_to(self, app: FastAPI) -> None: ...
    def close_all(self, error: ApiError) -> None: ...


async def _refuse(_: Request, error: Exception) -> Response:
    # Its frames hold the body, and may hold the error, which only the collector would untie.
    error.__traceback__ = None
    if isinstance(error, InputError):
        error = ApiError.of(error)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return refusal(error if isinstance(error, ApiError) else ApiError(500, str(error)))


def event(value: Any) -> str:
    # All ASCII, as some clients also break lines at U+2028 and the like.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


async def read_body(request: Request, limit: int) -> bytes:
    """It counts towards the request's claim, in pieces, as a buffer that grows leaves holes."""
    stated, size, pieces = int(request.headers.get("content-length", 0)), 0, []
    try:
        if stated <= limit:
            async for piece in request.stream():
                if (size := size + len(piece)) > limit:
                    break
                request.scope["claim"].hold(sys.getsizeof(piece) + 16)
                pieces.append(piece)
    except ClientDisconnect:
        raise ApiError(499, "the client has gone") from None
    if max(stated, size) > limit:
        raise ApiError(413, f"the body is over the limit of {format_size(limit)}")
    return b"".join(pieces)


def make_application(front: Front) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    front.add_to(app)
    for kind in (ApiError, Error, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(front.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
