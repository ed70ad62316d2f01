"""The options of `serve` and `route`."""

import re
from typing import Any, NamedTuple

from headrace._engine import ModelShape
from headrace.errors import InputError
from headrace.media.processor import KEPT_BYTES
from headrace.options.common import Chats, Common, ModelArgument
from headrace.options.declaring import Listed, Option, Options, Size, choice, option, switch
from headrace.options.inference import Engine
from headrace.options.speech import FILE_BYTES, USUAL_FILES
from headrace.options.values import (
    as_key,
    as_number,
    as_size,
    as_size_or_zero,
    as_texts,
    as_urls,
    as_word,
    as_words,
)

_HOST = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
_BODY_BYTES, _MEDIA_BODY_BYTES = 4 * 2**20, 32 * 2**20


def _as_names(value: Any, pattern: str, example: str) -> list[str]:
    names = [word.lower().removesuffix("/") for word in as_words(",".join(as_texts(value)))]
    for name in names:
        if not re.fullmatch(pattern, name):
            raise InputError(f"expected the form {example}, got {name!r}")
    return names


def _as_hosts(value: Any) -> list[str]:
    return _as_names(value, _HOST, "chat.example.com, with no port")


def _as_origins(value: Any) -> list[str]:
    """As a browser writes them, which leaves out the usual port.

    Not `null`, which any site can make a browser send.
    """
    pattern = rf"\*|[a-z][a-z0-9+.-]*://({_HOST})(:[0-9]+)?"
    origins = _as_names(value, pattern, "https://chat.example.com, with no path")
    return [re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", origin) for origin in origins]


class Listening(Common):
    host: Option[str] = option("127.0.0.1", as_word, "HOST", "the address to listen on")
    port: Option[int] = option(8000, as_number(int, 0, 65535), "PORT", "or 0 for any")
    api_key: Option[str | None] = option(
        None, as_key, "KEY", "clients must send this (default: $HEADRACE_API_KEY)"
    )
    allow_origin: Listed[str] = option(
        None, _as_origins, "ORIGIN", "a site whose pages may ask, or * for any", repeats=True
    )
    allow_host: Listed[str] = option(
        None, _as_hosts, "NAME", "a name by which it is reached, as through a proxy", repeats=True
    )
    max_queue: Option[int] = option(
        512, as_number(int, 0, 2**20), "N", "answers that may wait for a server"
    )
    drain_seconds: Option[int] = option(
        60, as_number(int, 0), "N", "how long answers may go on after SIGTERM"
    )


class RequestLimits(NamedTuple):
    body_bytes: int
    text_bytes: int  # Of a body, without its media.
    request_ram: int
    decoding_bytes: int  # For media, beside that. A model that takes none has 0.

    def parsing_bytes(self, text_bytes: int) -> tuple[int, int]:
        """What is set aside for parsing, and what such a body borrows of --request-ram as well."""
        lendable = min(max(self.request_ram - 3 * self.text_bytes, 0), 12 * self.text_bytes)
        own = 16 * self.text_bytes - lendable
        return own, max(16 * text_bytes - own, 0)

    @property
    def reserved_bytes(self) -> int:
        return self.request_ram + self.parsing_bytes(0)[0] + self.decoding_bytes


class ServeOptions(Listening, Chats, ModelArgument, Engine, command="serve"):
    served_model_name: Option[str | None] = option(
        None, as_word, "NAME", "the model's id (default: MODEL)"
    )
    max_body: Size[int | None] = option(
        None, as_size, "SIZE", "cap on a request's body (default: 4MiB, or 32MiB with media)"
    )
    request_ram: Size[int | None] = option(
        None,
        as_size,
        "SIZE",
        "of --ram, what connections and open requests may hold (default: 64MiB; more with media)",
    )
    role: Option[str] = choice(["both", "prefill", "decode"], "what `route` sends it")
    text_only: Option[bool] = switch("leave the model's encoders out, and refuse media")

    def limits(self, shape: ModelShape, is_tight: bool = False) -> RequestLimits:
        """With `is_tight`, chats with media get the defaults of those without."""
        text_bytes = body_bytes = self.max_body or _BODY_BYTES
        ram_bytes, decoding_bytes = 64 * 2**20, 0
        if shape.task == "transcribe":  # It parses no JSON, and decodes in pieces.
            text_bytes, body_bytes, ram_bytes = 0, _MEDIA_BODY_BYTES, 256 * 2**20
            decoding_bytes = (self.max_sequences or USUAL_FILES) * FILE_BYTES
        elif shape.task == "generate" and shape.encoders and not self.text_only:
            decoding_bytes = KEPT_BYTES
            if not is_tight:
                body_bytes, ram_bytes = _MEDIA_BODY_BYTES, 384 * 2**20
        return RequestLimits(
            self.max_body or body_bytes, text_bytes, self.request_ram or ram_bytes, decoding_bytes
        )

    def check(self) -> None:
        if self.role != "both" and self.kv_pool is None:
            raise InputError(
                f"--role {self.role} needs --kv-pool, through which prompts are handed over"
            )


class Routing(Options):
    worker: Listed[str] = option(
        None,
        as_urls,
        "URL",
        "a `headrace serve`: to route to, or whose speed to plan with",
        repeats=True,
    )
    worker_key: Option[str | None] = option(
        None, as_key, "KEY", "its --api-key (default: $HEADRACE_WORKER_KEY)"
    )
    worker_timeout: Option[float] = option(
        10, as_number(float, 0.1, 3600), "SECONDS", "after which a silent worker is down"
    )
    max_ttft: Option[float | None] = option(
        None, as_number(float, 1e-6, 1e6), "SECONDS", "the target for a first token"
    )
    max_tpot: Option[float | None] = option(
        None, as_number(float, 1e-6, 1e6), "SECONDS", "and for each further one"
    )
    pool_size: Size[int] = option(32 * 2**30, as_size_or_zero, "SIZE", "what the KV pool holds")


class RouteOptions(Routing, Listening, command="route"):
    max_body: Size[int] = option(_BODY_BYTES, as_size, "SIZE", "cap on a request's body")


class EmbedderOptions(Engine, ModelArgument, command="Embedder"):
    pass
