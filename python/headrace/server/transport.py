"""The socket and the uvicorn server of `serve`, `route` and training's metrics alike."""

import ipaddress
import os
import resource
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from headrace.errors import InputError
from headrace.server.capacity import Capacity
from headrace.server.connection import STALL_SECONDS, Connection

_BACKLOG = 2048
_SPARE_FILES = 24  # For those that the engine opens later.
# Python seldom gives the pages of small objects back, so these may take only a part.
_BYTES_A_CONNECTION = 32_768
_IDLE_SECONDS = 75
# Connections inherit these. The kernel ends one whose client reads nothing, or has vanished.
_SOCKET_OPTIONS = (
    (socket.SOL_SOCKET, socket.SO_REUSEADDR, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, STALL_SECONDS),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2 * STALL_SECONDS * 1000),
    (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2**17),
)


def bind(host: str, port: int) -> socket.socket:
    """Before anything loads, so that a port that is taken is known at once."""
    try:
        found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        for setting in _SOCKET_OPTIONS:
            listener.setsockopt(*setting)
        listener.bind(address)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot serve on {host}:{port}: {cause}") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0].removeprefix("::ffff:")).is_loopback


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        capacity: Capacity,
        count: Callable[[int], object] = int,
        files_each: int = 1,
    ) -> None:
        """A connection takes `files_each` descriptors. `count` hears of refusals below `app`."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        free = files - len(os.listdir("/proc/self/fd")) - _SPARE_FILES  # noqa: PTH208
        # The loop accepts a batch in each turn, and takes some turns to count and close one.
        batch = min(free // 16, 64)
        if batch < 1:
            raise InputError(f"`ulimit -n` is {files}, and serving needs {files - free + 16}")
        most = min((free - 4 * batch) // files_each, capacity.size_bytes // _BYTES_A_CONNECTION)
        protocol: Any = partial(Connection, capacity, max(most, 1), count)
        config = uvicorn.Config(
            app,
            http=protocol,
            loop="asyncio",
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="error",
            backlog=batch,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)
        self.listener, self._capacity = listener, capacity
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        listener.listen(_BACKLOG)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self.listener])
        self.listener.listen(_BACKLOG)  # asyncio has one number for the queue and for a batch.

    async def on_tick(self, counter: int) -> bool:
        self._capacity.trim()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Without a time to drain in, no client holds up the end."""
        if self.config.timeout_graceful_shutdown is None:
            self.servers[0].close()
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        await super().shutdown()
