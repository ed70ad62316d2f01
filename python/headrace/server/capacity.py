"""The memory of connections and open requests, and who gives way when it runs out."""

from typing import Protocol

from headrace._engine import format_size
from headrace.server.errors import ApiError


class Holder(Protocol):
    claims: set["Claim"]

    def evict(self, error: ApiError) -> None: ...


class Capacity:
    def __init__(self, size_bytes: int, source: str) -> None:
        self.size_bytes = size_bytes
        self.held_bytes = 0
        self.name = f"the {format_size(size_bytes)} of {source}"
        # Connections that wait for their client to send or to read, from the longest wait on.
        self.waiting: dict[Holder, None] = {}

    def full(self) -> ApiError:
        return ApiError.busy(f"open requests fill {self.name}")

    def make_room(self, most_bytes: int, spared: "Claim") -> bool:
        """Evicts those that have waited longest, unless even all of them would not be enough."""
        excess, chosen = self.held_bytes - most_bytes, []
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

    def hold(self, size_bytes: int, is_answer: bool = False) -> None:
        """What is refused is never counted, and new requests leave a quarter for answers."""
        capacity = self._capacity
        if size_bytes > 0 and not self._is_released:
            room = capacity.size_bytes if is_answer else capacity.size_bytes * 3 // 4
            if self.size_bytes + size_bytes > room:
                raise ApiError(400, f"this request is too large for {capacity.name}: ask for less")
            if not capacity.make_room(room - size_bytes, self):
                raise capacity.full()
        self._add(size_bytes)

    def resize(self, size_bytes: int) -> bool:
        """For memory that is taken already. Returns whether there is room for it."""
        growth = size_bytes - self.size_bytes
        self._add(growth)
        return growth <= 0 or self._capacity.make_room(self._capacity.size_bytes, self)

    def release(self) -> None:
        self._add(-self.size_bytes)
        self._is_released = True
