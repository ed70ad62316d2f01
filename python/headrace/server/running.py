"""The server's process: its socket, its loop and its end."""

import asyncio
import ipaddress
import json
import os
import signal
import socket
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
from headrace.server.exchange import Capacity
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


async def _run(server: uvicorn.Server, listener: socket.socket, model: LoadedModel) -> None:
    failures: list[Error] = []
    loop = asyncio.get_running_loop()

    def deliver() -> None:
        try:
            model.deliver()
        except Error as error:
            failures.append(error)
            loop.remove_reader(model)
            model.fail_all(f"the engine failed: {error}")
            server.should_exit = True

    loop.add_reader(model, deliver)
    reporter = asyncio.create_task(_report_trouble(model))
    await server.serve([listener])
    reporter.cancel()
    loop.remove_reader(model)
    if failures:
        raise failures[0]


def _announce(model: LoadedModel, listener: socket.socket, options: Options, keyed: bool) -> None:
    console = make_console(stderr=True)
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    lines = [("model", describe_model(model.name, model.plan)), *serving_lines(model.plan)]
    if not keyed and not ipaddress.ip_address(host).is_loopback:
        lines.append(("warning", "anyone who reaches this address can use it. Give --api-key"))
    for label, text in [*lines, ("serving", f"{url}/v1")]:
        print_line(console, label, text)
    if options.json:
        print(json.dumps({"url": url, "plan": model.plan}), flush=True)


def serve(options: Options, name: str) -> None:
    api_key = options.api_key or os.environ.get("HEADRACE_API_KEY") or None
    with (
        StopRequests(),
        _bind(options.host, options.port) as listener,
        closing(LoadedModel(name, options, serves=True, guides=True)) as model,
    ):
        names = [options.served_model_name or name, name, Path(name).name]
        names = [each.encode(errors="replace").decode() for each in names]
        answers = model.plan["sequences"] + options.max_queue
        routes = Routes(model, names, Capacity(answers, options.request_ram, options.max_body))
        config = uvicorn.Config(
            routes.application(api_key),
            lifespan="off",
            ws="none",
            log_level="error",
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=options.drain_seconds,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, and SIGTERM is then a clean end.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(_BACKLOG)
        _announce(model, listener, options, api_key is not None)
        asyncio.run(_run(server, listener, model))
