"""One client's connection: uvicorn's HTTP/1.1, with limits on its time and its memory."""

import asyncio
import json
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h11
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from headrace.server.capacity import Capacity, Claim
from headrace.server.errors import ApiError

HEAD_BYTES = 32_768
HEADERS = 100
STALL_SECONDS = 30
LEAST_BYTES_PER_SECOND = 1024
# A client that is still sending sees a refusal only if its bytes are taken for a while.
_LINGER_SECONDS = 5
_READ_BYTES = 16_384
# What Python's objects take for each.
_CONNECTION_BYTES = 8192
_REQUEST_BYTES = 32_768
_HEADER_BYTES = 160


class _Parser(h11.Connection):
    def __init__(self) -> None:
        super().__init__(h11.SERVER, HEAD_BYTES - 1)

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request):
            if len(event.headers) > HEADERS:
                raise h11.RemoteProtocolError("too many headers", 431)
            # A proxy in front might take the other one for the length.
            if {b"content-length", b"transfer-encoding"} <= dict(event.headers).keys():
                raise h11.RemoteProtocolError("both Content-Length and Transfer-Encoding")
        return event


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """Each request finds its `Claim` in its scope, as "claim"."""

    def __init__(
        self, capacity: Capacity, most: int, count: Callable[[int], object], **uvicorns: Any
    ) -> None:
        """There may be `most` connections. `count` is told the status of each refusal."""
        super().__init__(**uvicorns)
        self.conn = _Parser()
        self._capacity, self._most, self._count = capacity, most, count
        self._own = Claim(capacity)
        self.claims = {self._own}
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = math.inf
        self._has_ended = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = self._answer
        transport.set_write_buffer_limits(0)  # So that every unsent byte is reported.
        self._update()
        if len(self.connections) > self._most and self._capacity.waiting:
            error = ApiError.busy(f"the server is at its limit of {self._most:,} connections")
            next(iter(self._capacity.waiting)).evict(error)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._end()
        self._forget()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["claim"] = claim = Claim(self._capacity)
        self.claims.add(claim)
        try:
            if not claim.resize(_REQUEST_BYTES + self._head_bytes()):
                self._refuse(self._capacity.full())
            await self.flow.drain()  # A client that has not read one answer gets no second.
            if not self._has_ended:
                await self.config.loaded_app(scope, receive, send)
        finally:
            claim.release()
            self.claims.discard(claim)

    def get_buffer(self, sizehint: int) -> bytearray:
        """Reads no further than a head may reach, however many requests are sent ahead."""
        room = HEAD_BYTES - len(self.conn.trailing_data[0])
        self._buffer = bytearray(max(min(room, _READ_BYTES), 1))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data, self._buffer = bytes(self._buffer[:nbytes]), bytearray()
        if not self._has_ended:
            self.data_received(data)
            self._deadline += nbytes / LEAST_BYTES_PER_SECOND
            self._update()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update()

    def _head_bytes(self) -> int:
        scope: Any = self.scope or {"raw_path": b"", "query_string": b"", "headers": []}
        headers = sum(_HEADER_BYTES + 2 * len(name) + len(text) for name, text in scope["headers"])
        return headers + 5 * len(scope["raw_path"]) + len(scope["query_string"])

    def _update(self) -> None:
        """Counts what the connection holds, and notes whether it waits for its client."""
        if self._has_ended:
            return
        waiting = self._capacity.waiting
        is_receiving = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if self._timer:
            self._timer.cancel()
        # Between requests, uvicorn's own timer runs.
        if is_receiving and self.timeout_keep_alive_task is None:
            if self._deadline == math.inf:
                waiting.pop(self, None)
            self._deadline = min(self._deadline, self.loop.time() + STALL_SECONDS)
            self._timer = self.loop.call_at(self._deadline, self._time_out)
        else:
            self._deadline = math.inf
        if is_receiving or self.flow.write_paused:
            waiting.setdefault(self)
        else:
            waiting.pop(self, None)
        buffered = len(self.conn.trailing_data[0]) + self.transport.get_write_buffer_size()
        buffered += len(self.cycle.body) if self.cycle else 0
        size = _CONNECTION_BYTES + self._head_bytes() + 2 * buffered
        if not self._own.resize(size) and is_receiving and not self.flow.write_paused:
            self.evict(self._capacity.full())

    def _time_out(self) -> None:
        cause = f"for {STALL_SECONDS} s, or is slower than {LEAST_BYTES_PER_SECOND} bytes a second"
        self._refuse(ApiError(408, f"the request has stalled {cause}"))

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls it while it handles h11's error."""
        error = sys.exc_info()[1]
        if getattr(error, "error_status_hint", 400) == 431:
            limit = f"the limit of {HEAD_BYTES:,} bytes, or of {HEADERS} headers"
            self._refuse(ApiError(431, f"the request line and the headers are over {limit}"))
        else:
            self._refuse(ApiError(400, f"this is not valid HTTP: {str(error)[:200]}"))

    def _refuse(self, error: ApiError) -> None:
        """Answers with `error` unless an answer has begun, and ends the connection."""
        if self._has_ended:
            return
        is_unanswered = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        self._end()
        if is_unanswered and not self.transport.is_closing():
            body = json.dumps(error.body).encode()
            own = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            headers = list((own | {"Connection": "close"} | error.headers).items())
            head = _Parser().send(h11.Response(status_code=error.status, headers=headers))
            self.transport.write(head + body)
            self._count(error.status)
        with suppress(OSError):
            self.transport.write_eof()
        self.flow.resume_reading()
        self._capacity.waiting.setdefault(self)
        self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def evict(self, error: ApiError) -> None:
        """Its memory counts as free at once, and is so within a turn of the loop."""
        self._refuse(error)
        self.transport.abort()
        self._forget()
        for claim in self.claims:
            claim.release()

    def _end(self) -> None:
        self._has_ended = True
        # Nothing may point back at this object, or its buffers would wait for the collector.
        self.app, self.conn = self.config.loaded_app, _Parser()
        self._unset_keepalive_if_required()
        if self._timer:
            self._timer.cancel()
        if self.cycle:
            self.cycle.disconnected, self.cycle.body = True, bytearray()
            self.cycle.message_event.set()

    def _forget(self) -> None:
        self.connections.discard(self)
        self._capacity.waiting.pop(self, None)
        self._own.release()
