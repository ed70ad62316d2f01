"""The memory of connections and open requests, and who gives way when it runs out."""

import asyncio
import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from headrace._engine import format_size
from headrace.server.errors import ApiError

_NEW_SHARE = 0.75  # New requests leave the rest for answers to grow in.
_TRIMMED_BYTES = 8 * 2**20


class Holder(Protocol):
    claims: set["Claim"]

    def evict(self, error: ApiError) -> None: ...


class Capacity:
    def __init__(self, size_bytes: int, source: str) -> None:
        self.size_bytes = size_bytes
        self.held_bytes = self.lent_bytes = self.freed_bytes = 0
        self.name = f"the {format_size(size_bytes)} of {source}"
        # Connections that wait for their client to send or to read, from the longest wait on.
        self.waiting: dict[Holder, None] = {}

    def full(self) -> ApiError:
        return ApiError.busy(f"open requests fill {self.name}")

    def trim(self) -> None:
        """malloc keeps what is freed, where neither Python's objects nor other threads get it."""
        if self.freed_bytes >= _TRIMMED_BYTES:
            self.freed_bytes = 0
            ctypes.CDLL(None).malloc_trim(0)

    def make_room(self, more_bytes: int, share: float, spared: "Claim") -> bool:
        """Evicts those that have waited longest, unless even all of them would not be enough."""
        excess = self.held_bytes + more_bytes - share * (self.size_bytes - self.lent_bytes)
        chosen = []
        for holder in self.waiting:
            if excess <= 0:
                break
            if spared not in holder.claims:
                chosen.append(holder)
                excess -= sum(claim.size_bytes for claim in holder.claims)
        for holder in chosen if excess <= 0 else ():
            holder.evict(self.full())
        return excess <= 0


class Claim:
    """One connection's or one request's part. Once released, it counts nothing more."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.size_bytes = 0
        self._is_released = False

    def _add(self, size_bytes: int) -> None:
        if not self._is_released:
            self.size_bytes += size_bytes
            self._capacity.held_bytes += size_bytes
            self._capacity.freed_bytes -= min(size_bytes, 0)

    def hold(self, size_bytes: int, is_answer: bool = False) -> None:
        """What is refused is never counted."""
        capacity, share = self._capacity, 1 if is_answer else _NEW_SHARE
        if size_bytes > 0 and not (
            self._is_released or capacity.make_room(size_bytes, share, self)
        ):
            # Its own connection takes a little too, so this near the limit no wait would help.
            if self.size_bytes + size_bytes > 0.95 * share * capacity.size_bytes:
                raise ApiError(400, f"this request is too large for {capacity.name}: ask for less")
            raise capacity.full()
        self._add(size_bytes)

    def resize(self, size_bytes: int) -> bool:
        """For memory that is taken already. Returns whether there is room for it."""
        growth = size_bytes - self.size_bytes
        self._add(growth)
        return growth <= 0 or self._capacity.make_room(0, 1, self)

    @asynccontextmanager
    async def borrowing(self, size_bytes: int) -> AsyncIterator[None]:
        """For a moment. The others share the rest as they do the whole."""
        capacity = self._capacity
        capacity.lent_bytes += size_bytes
        try:
            if size_bytes:
                if not capacity.make_room(0, _NEW_SHARE, self):
                    raise capacity.full()
                await asyncio.sleep(0.02)  # In which the evicted let go of their memory.
                capacity.freed_bytes += _TRIMMED_BYTES
                capacity.trim()
            yield
        finally:
            capacity.lent_bytes -= size_bytes
            capacity.freed_bytes += size_bytes

    def release(self) -> None:
        self._add(-self.size_bytes)
        self._is_released = True
