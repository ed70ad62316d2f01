"""The server's process."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import Any

from headrace.errors import Error, InputError
from headrace.hub import ModelSource, pinned_to
from headrace.infer.loaded import LoadedModel
from headrace.media.files import needs_extra
from headrace.options.serving import RequestLimits, ServeOptions
from headrace.options.speech import Hearing
from headrace.report.console import log_line
from headrace.report.plan import describe_model, memory_lines
from headrace.report.serving import serving_lines
from headrace.server.app import Routes
from headrace.server.capacity import Capacity
from headrace.server.listening import DrainingServer
from headrace.server.requests import Served
from headrace.server.routes import ModelRoutes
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


def _load_generating(name: str, options: ServeOptions) -> tuple[LoadedModel, RequestLimits]:
    """Where the budget has no room for large media, requests get what those of text do."""
    model = LoadedModel(name, options, guides=True, loads=False)
    limits, tight = (options.limits(model.source.shape, is_tight) for is_tight in (False, True))
    front_bytes = model.engine_options.front_bytes
    try:
        model.load()
    except InputError as error:
        if limits == tight or "smallest budget" not in str(error):
            raise
        model.engine_options.front_bytes = (
            front_bytes - limits.reserved_bytes + tight.reserved_bytes
        )
        model.load()
        limits = tight
        log_line("note", "--ram leaves room only for small media in requests")
    model.set_context(model.plan["context_tokens"])
    return model, limits


def _load(name: str, options: ServeOptions) -> tuple[Any, RequestLimits, type[ModelRoutes[Any]]]:
    """Each task imports its own libraries."""
    shape = ModelSource(name, options).shape
    task = shape.task
    names = "system chat_template max_image_pixels split_images role text_only"
    options.only_with(task == "generate", "a model that generates text", names, is_shared=True)
    if task == "embed":
        from headrace.embedding.embedder import EmbeddingModel
        from headrace.server.embeddings import EmbeddingRoutes

        return EmbeddingModel(name, options), options.limits(shape), EmbeddingRoutes
    if task == "transcribe":
        with needs_extra("audio"):
            import python_multipart  # noqa: F401
        from headrace.server.speech import SpeechRoutes
        from headrace.speech.transcriber import Transcriber

        return Transcriber(name, options, Hearing()), options.limits(shape), SpeechRoutes
    return *_load_generating(name, options), Routes


def serve(options: ServeOptions, name: str) -> None:
    names = [options.served_model_name or name, name, Path(name).name]
    names = [each.encode(errors="replace").decode() for each in names]
    if names[0] in (options.adapter or {}):
        raise InputError(f"--adapter: {names[0]} is the model's own name")
    with StopRequests(), bind(options.host, options.port) as listener:
        with pinned_to({}):
            model, limits, routes = _load(name, options)
        with closing(model):
            decodes = isinstance(model, LoadedModel)
            variant: Any = model.variant() if decodes else None
            served: Served = dict.fromkeys(names, (names[0], variant))
            served |= {own: (own, model.variant(own)) for own in options.adapter or {}}
            capacity = Capacity(limits.request_ram, "--request-ram")
            front = routes(model, served, options, limits)
            server = DrainingServer(front, options, listener, capacity)
            lines = [("model", describe_model(model.name, model.plan))]
            lines += (serving_lines if decodes else memory_lines)(model.plan)
            if options.adapter:
                lines.append(("adapters", ", ".join(options.adapter)))
            server.announce(lines, {"plan": model.plan})
            asyncio.run(_serve_model(server, model) if decodes else server.serve_with())
