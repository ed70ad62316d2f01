"""The routes that every kind of model has."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from headrace.options.serving import RequestLimits, ServeOptions
from headrace.server.errors import ApiError
from headrace.server.metrics import Metrics
from headrace.server.requests import Served, find_model

# By a model's task.
PATHS = {
    "generate": ["/v1/chat/completions", "/v1/completions"],
    "transcribe": ["/v1/audio/transcriptions", "/v1/audio/translations"],
    "embed": ["/v1/embeddings"],
}


class _Model(Protocol):
    plan: dict[str, Any]

    @property
    def task(self) -> str: ...
    def statistics(self) -> dict[str, Any]: ...


Model = TypeVar("Model", bound=_Model)


class ModelRoutes(Generic[Model]):
    def __init__(
        self, model: Model, served: Served, options: ServeOptions, limits: RequestLimits
    ) -> None:
        self._model, self._served, self._options, self._limits = model, served, options, limits
        self._most_answers = model.plan.get("sequences", 1) + options.max_queue
        self._created = int(time.time())
        self.metrics = Metrics(model.statistics)
        # One at a time, so that one request's worth of memory covers parsing and tokenizing.
        self._reader, self._reading = ThreadPoolExecutor(1), asyncio.Lock()
        self._ends: set[asyncio.Future[ApiError]] = set()  # Of the requests in `_while_wanted`.

    def add_to(self, app: FastAPI) -> None:
        app.get("/health")(self.health)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        for task, paths in PATHS.items():
            for path in paths:
                app.post(path)(self.answer if task == self._model.task else self._refuse)

    async def answer(self, request: Request) -> Response:
        """On the paths of the model's own task."""
        raise NotImplementedError

    async def _refuse(self, request: Request) -> Response:
        own = " and ".join(PATHS[self._model.task])
        raise ApiError(
            400, f"this model does not serve {request.scope['path']}, but {own}", "model"
        )

    def close_all(self, error: ApiError) -> None:
        for end in self._ends:
            if not end.done():
                end.set_result(error)

    async def _while_wanted(
        self, request: Request, work: Coroutine[Any, Any, Response]
    ) -> Response:
        """For a request whose body is read. It is given up if the client leaves, or at shutdown."""
        if len(self._ends) >= self._most_answers:
            work.close()
            raise ApiError.busy("the queue is full")
        self._ends.add(end := asyncio.get_running_loop().create_future())
        task, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([task, leaving, end], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise end.result() if end.done() else ApiError(499, "the client has gone")
        finally:
            self._ends.remove(end)
            task.cancel()
            leaving.cancel()
            del task  # Its error would hold this frame, and so itself and the body.

    async def health(self) -> Response:
        return JSONResponse({"status": "ok"})

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._served.values()))

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created}
        return card | {"owned_by": "headrace", "max_model_len": self._model.plan["context_tokens"]}

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._card, self._names()))})

    async def model(self, name: str) -> Response:
        return JSONResponse(self._card(find_model(self._served, name)[0]))
