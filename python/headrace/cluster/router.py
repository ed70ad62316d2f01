"""`headrace route`: its routes and its process."""

import asyncio
import socket
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from headrace import _engine
from headrace.cluster.metrics import RouterMetrics
from headrace.cluster.relay import GENERATING, Relay
from headrace.cluster.workers import Worker, Workers, open_session
from headrace.errors import InputError
from headrace.options.serving import RouteOptions
from headrace.server.application import read_body
from headrace.server.capacity import Capacity
from headrace.server.errors import ApiError
from headrace.server.listening import DrainingServer
from headrace.server.transport import bind
from headrace.signals import StopRequests

# The least that open requests get, beside what one of them takes for a moment as it is copied.
_LEAST_REQUEST_BYTES = 64 * 2**20
_PASSING_BYTES = 32 * 2**20


class Router:
    def __init__(self, options: RouteOptions, workers: Workers) -> None:
        self._options, self._workers = options, workers
        self.metrics = RouterMetrics(workers)
        self._relays: set[Relay] = set()

    def add_to(self, app: FastAPI) -> None:
        app.get("/health")(self.health)
        app.get("/workers")(self.workers)
        app.post("/workers/{index}/{action}")(self.change)
        for path in ("/v1/models", "/v1/models/{name:path}"):
            app.get(path)(self.relay)
        for path in (*GENERATING, "/tokenize", "/detokenize"):
            app.post(path)(self.relay)

    def close_all(self, error: ApiError) -> None:
        for relay in self._relays:
            relay.close(error)

    async def health(self) -> Response:
        if all((worker.status or {})["role"] == "prefill" for worker in self._workers.up()):
            raise ApiError(503, "no worker is up")
        return JSONResponse({"status": "ok"})

    @staticmethod
    def _card(worker: Worker) -> dict[str, Any]:
        card = {"index": worker.index, "url": worker.url, "state": worker.state}
        role = (worker.status or {}).get("role")
        return card | {"role": role, "requests": len(worker.calls), "trouble": worker.trouble}

    async def workers(self) -> Response:
        return JSONResponse({"workers": list(map(self._card, self._workers.all))})

    async def change(self, index: str, action: str) -> Response:
        worker = next((each for each in self._workers.all if str(each.index) == index), None)
        if worker is None or action not in ("drain", "resume"):
            raise ApiError(404, "expected /workers/INDEX/drain or /resume, as /workers lists them")
        self._workers.drain(worker, action == "drain")
        return JSONResponse(self._card(worker))

    async def relay(self, request: Request) -> Response:
        limits = [self._options.max_body]
        if limits == [RouteOptions.declared["max_body"].default]:  # Workers with media take more.
            limits += [(each.status or {}).get("max_body_bytes", 0) for each in self._workers.all]
        body = await read_body(request, max(limits))
        if len(self._relays) >= max(self._options.max_queue, 1) * max(len(self._workers.up()), 1):
            self.metrics.rejections.labels("queue_full").inc()
            raise ApiError.busy("the queue is full")
        name = quote(request.path_params.get("name", ""), safe="")
        path = request.scope["route"].path.replace("{name:path}", name)
        return Relay(self._workers, self.metrics, request.method, path, body, self._relays)


async def _route(options: RouteOptions, listener: socket.socket) -> None:
    async with open_session(options) as session:
        workers = Workers(options, session)
        least = _LEAST_REQUEST_BYTES + 2 * options.max_body
        spare = _engine.check_ram(least + _PASSING_BYTES + options.max_body, options.ram)
        # The allocator cannot reuse all that is freed.
        capacity = Capacity(least + spare // 2, "--ram that requests may hold")
        await asyncio.gather(*map(workers.check, workers.all))
        # Each client's connection may have one to a worker.
        server = DrainingServer(Router(options, workers), options, listener, capacity, files_each=2)
        server.announce([], {})
        await server.serve_with(*map(workers.keep_checking, workers.all))


def route(options: RouteOptions) -> None:
    if not options.worker:
        raise InputError("--worker is required: give the URL of each `headrace serve`")
    with StopRequests(), bind(options.host, options.port) as listener:
        asyncio.run(_route(options, listener))
