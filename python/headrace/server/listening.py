"""The socket of a server or a router, its loop and its end."""

import asyncio
import ipaddress
import json
import math
import os
import signal
import socket
import time
from collections.abc import Coroutine
from typing import Any

import uvicorn

from headrace.errors import Error, InputError
from headrace.options.serving import Listening
from headrace.report.console import make_console, print_line
from headrace.server.application import Front, make_application
from headrace.server.errors import ApiError

_BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Before anything loads, so that a port that is taken is known at once."""
    try:
        found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot serve on {host}:{port}: {cause}") from None
    return listener


class DrainingServer(uvicorn.Server):
    """At the first signal it drains. At the second, or in time, open requests get an error."""

    def __init__(self, front: Front, options: Listening, listener: socket.socket) -> None:
        self._api_key = options.api_key or os.environ.get("HEADRACE_API_KEY") or None
        config = uvicorn.Config(
            make_application(front, self._api_key),
            lifespan="off",
            ws="none",
            log_level="error",
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            # For clients that neither send nor read.
            timeout_graceful_shutdown=options.drain_seconds + 5,
        )
        super().__init__(config)
        self._front, self._options, self._listener = front, options, listener
        self._deadline = math.inf
        self._failure: Error | None = None
        self._interrupted = False
        signal.signal(signal.SIGTERM, self.handle_exit)
        listener.listen(_BACKLOG)

    def announce(self, lines: list[tuple[str, str]], facts: dict[str, Any]) -> None:
        console = make_console(stderr=True)
        host, port = self._listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if self._api_key is None and not ipaddress.ip_address(host).is_loopback:
            lines.append(("warning", "anyone who reaches this address can use it. Give --api-key"))
        for label, text in [*lines, ("serving", f"{url}/v1")]:
            print_line(console, label, text)
        if self._options.json:
            print(json.dumps({"url": url} | facts), flush=True)

    def handle_exit(self, sig: int, frame: object) -> None:
        self._deadline = time.monotonic() + (0 if self.should_exit else self._options.drain_seconds)
        self._interrupted |= sig == signal.SIGINT
        self.should_exit = True

    def fail(self, error: Error) -> None:
        self._failure, self.should_exit = error, True

    async def _end_requests(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            if self._failure:
                self._front.close_all(ApiError(500, f"the engine failed: {self._failure}"))
            elif time.monotonic() > self._deadline:
                self._front.close_all(ApiError(503, "the server is shutting down"))

    async def serve_with(self, *chores: Coroutine[Any, Any, None]) -> None:
        tasks = list(map(asyncio.create_task, (*chores, self._end_requests())))
        await self.serve([self._listener])
        for task in tasks:
            task.cancel()
        if self._failure:
            raise self._failure
        if self._interrupted:
            raise KeyboardInterrupt
