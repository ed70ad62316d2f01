"""The loop of a server or a router, and its end."""

import asyncio
import json
import math
import os
import resource
import signal
import socket
import time
from collections.abc import Coroutine
from typing import Any

from headrace.errors import Error
from headrace.options.serving import Listening
from headrace.report.console import log_line
from headrace.server.access import local_only, with_cors, with_key
from headrace.server.application import Front, make_application
from headrace.server.capacity import Capacity
from headrace.server.errors import ApiError
from headrace.server.transport import HttpServer, is_loopback


class DrainingServer(HttpServer):
    """At the first signal it drains. At the second, or in time, open requests get an error."""

    def __init__(
        self,
        front: Front,
        options: Listening,
        listener: socket.socket,
        capacity: Capacity,
        files_each: int = 1,
    ) -> None:
        self._api_key = options.api_key or os.environ.get("HEADRACE_API_KEY") or None
        app, origins = make_application(front), options.allow_origin or []
        if self._api_key:
            app = with_key(app, self._api_key)
        if origins:
            app = with_cors(app, origins)
        if options.allow_host or (self._api_key is None and is_loopback(listener)):
            app = local_only(app, [options.host, *(options.allow_host or [])], origins)
        # The soft limit is low only for the sake of programs that use select().
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        metrics = front.metrics
        super().__init__(metrics.counting(app), listener, capacity, metrics.count, files_each)
        # For clients that neither send nor read.
        self.config.timeout_graceful_shutdown = options.drain_seconds + 5
        self._front, self._options = front, options
        self._deadline = math.inf
        self._failure: Error | None = None
        self._interrupted = False
        signal.signal(signal.SIGTERM, self.handle_exit)

    def announce(self, lines: list[tuple[str, str]], facts: dict[str, Any]) -> None:
        if self._api_key is None and not is_loopback(self.listener):
            lines.append(("warning", "anyone who reaches this address can use it. Give --api-key"))
        for label, text in [*lines, ("serving", f"{self.url}/v1")]:
            log_line(label, text)
        if self._options.json:
            print(json.dumps({"url": self.url} | facts), flush=True)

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
        await self.serve()
        for task in tasks:
            task.cancel()
        if self._failure:
            raise self._failure
        if self._interrupted:
            raise KeyboardInterrupt
