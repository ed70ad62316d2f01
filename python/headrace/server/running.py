"""The server's process."""

import asyncio
from contextlib import closing
from pathlib import Path

from headrace.errors import Error, InputError
from headrace.infer.loaded import LoadedModel
from headrace.options.serving import ServeOptions
from headrace.report.console import log_line
from headrace.report.plan import describe_model
from headrace.report.serving import serving_lines
from headrace.server.app import Routes
from headrace.server.capacity import Capacity
from headrace.server.listening import DrainingServer
from headrace.server.requests import Served
from headrace.server.transport import bind
from headrace.signals import StopRequests

_TROUBLE_SECONDS = 1


async def _report_trouble(model: LoadedModel) -> None:
    """Once for each spell of it."""
    before = model.troubles()
    while True:
        await asyncio.sleep(_TROUBLE_SECONDS)
        now = model.troubles()
        for tier in now.keys() - before.keys():
            log_line("warning", now[tier])
        before = now


async def _serve_model(server: DrainingServer, model: LoadedModel) -> None:
    loop = asyncio.get_running_loop()

    def deliver() -> None:
        try:
            model.deliver()
        except Error as error:
            server.fail(error)
            loop.remove_reader(model)

    loop.add_reader(model, deliver)
    try:
        await server.serve_with(_report_trouble(model))
    finally:
        loop.remove_reader(model)


def serve(options: ServeOptions, name: str) -> None:
    names = [options.served_model_name or name, name, Path(name).name]
    names = [each.encode(errors="replace").decode() for each in names]
    if names[0] in (options.adapter or {}):
        raise InputError(f"--adapter: {names[0]} is the model's own name")
    with (
        StopRequests(),
        bind(options.host, options.port) as listener,
        closing(LoadedModel(name, options, guides=True)) as model,
    ):
        served: Served = dict.fromkeys(names, (names[0], model.variant()))
        served |= {own: (own, model.variant(own)) for own in options.adapter or {}}
        capacity = Capacity(options.request_ram, "--request-ram")
        server = DrainingServer(Routes(model, served, options), options, listener, capacity)
        lines = [("model", describe_model(model.name, model.plan)), *serving_lines(model.plan)]
        if options.adapter:
            lines.append(("adapters", ", ".join(options.adapter)))
        server.announce(lines, {"plan": model.plan})
        asyncio.run(_serve_model(server, model))
