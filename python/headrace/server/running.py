"""The server's process: its socket, its loop and its end."""

import asyncio
import ipaddress
import json
import math
import os
import signal
import socket
import time
from contextlib import closing
from pathlib import Path

import uvicorn

from headrace.errors import Error, InputError
from headrace.inference.loaded import LoadedModel
from headrace.options import Options
from headrace.report.console import make_console, print_line
from headrace.report.plan import describe_model
from headrace.report.serving import serving_lines
from headrace.server.app import Routes
from headrace.server.errors import ApiError
from headrace.server.exchange import Capacity
from headrace.server.requests import Served
from headrace.signals import StopRequests

_BACKLOG = 2048
_TROUBLE_SECONDS = 5


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port that is taken is known at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot serve on {host}:{port}: {cause}") from None
    return listener


async def _report_trouble(model: LoadedModel) -> None:
    while not any(
        troubles := [t["trouble"] for t in model.statistics()["cache"]["tiers"].values()]
    ):
        await asyncio.sleep(_TROUBLE_SECONDS)
    print_line(make_console(stderr=True), "warning", max(troubles))


class _Server(uvicorn.Server):
    """At the first signal it drains. At the second, or in time, open requests get an error."""

    def __init__(self, config: uvicorn.Config, routes: Routes, drain_seconds: int) -> None:
        super().__init__(config)
        self._routes = routes
        self._drain_seconds = drain_seconds
        self._deadline = math.inf
        self._failure: Error | None = None
        self._interrupted = False

    def handle_exit(self, sig: int, frame: object) -> None:
        self._deadline = time.monotonic() + (0 if self.should_exit else self._drain_seconds)
        self._interrupted |= sig == signal.SIGINT
        self.should_exit = True

    async def _end_requests(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            if self._failure:
                self._routes.close_all(ApiError(500, f"the engine failed: {self._failure}"))
            elif time.monotonic() > self._deadline:
                self._routes.close_all(ApiError(503, "the server is shutting down"))

    async def serve_model(self, listener: socket.socket, model: LoadedModel) -> None:
        loop = asyncio.get_running_loop()

        def deliver() -> None:
            try:
                model.deliver()
            except Error as error:
                self._failure, self.should_exit = error, True
                loop.remove_reader(model)

        loop.add_reader(model, deliver)
        chores = [loop.create_task(_report_trouble(model)), loop.create_task(self._end_requests())]
        await self.serve([listener])
        for chore in chores:
            chore.cancel()
        loop.remove_reader(model)
        if self._failure:
            raise self._failure

    def run_model(self, listener: socket.socket, model: LoadedModel) -> None:
        asyncio.run(self.serve_model(listener, model))
        if self._interrupted:
            raise KeyboardInterrupt


def _announce(model: LoadedModel, listener: socket.socket, options: Options, keyed: bool) -> None:
    console = make_console(stderr=True)
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    lines = [("model", describe_model(model.name, model.plan)), *serving_lines(model.plan)]
    if options.adapter:
        lines.append(("adapters", ", ".join(options.adapter)))
    if not keyed and not ipaddress.ip_address(host).is_loopback:
        lines.append(("warning", "anyone who reaches this address can use it. Give --api-key"))
    for label, text in [*lines, ("serving", f"{url}/v1")]:
        print_line(console, label, text)
    if options.json:
        print(json.dumps({"url": url, "plan": model.plan}), flush=True)


def serve(options: Options, name: str) -> None:
    api_key = options.api_key or os.environ.get("HEADRACE_API_KEY") or None
    names = [options.served_model_name or name, name, Path(name).name]
    names = [each.encode(errors="replace").decode() for each in names]
    if names[0] in (options.adapter or {}):
        raise InputError(f"--adapter: {names[0]} is the model's own name")
    with (
        StopRequests(),
        _bind(options.host, options.port) as listener,
        closing(LoadedModel(name, options, serves=True, guides=True)) as model,
    ):
        served: Served = dict.fromkeys(names, (names[0], model.variant()))
        served |= {own: (own, model.variant(own)) for own in options.adapter or {}}
        answers = model.plan["sequences"] + options.max_queue
        routes = Routes(model, served, Capacity(answers, options.request_ram, options.max_body))
        config = uvicorn.Config(
            routes.application(api_key),
            lifespan="off",
            ws="none",
            log_level="error",
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            # For clients that neither send nor read.
            timeout_graceful_shutdown=options.drain_seconds + 5,
        )
        server = _Server(config, routes, options.drain_seconds)
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(_BACKLOG)
        _announce(model, listener, options, api_key is not None)
        server.run_model(listener, model)
