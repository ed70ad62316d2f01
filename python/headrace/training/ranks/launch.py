"""What torchrun tells a process about its place."""

import os
import socket
from dataclasses import dataclass

from headrace.errors import InputError


@dataclass(frozen=True)
class Place:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()}"

    @property
    def seat(self) -> str:
        """It outlasts a restart, in which the hosts may be numbered anew."""
        return f"{socket.gethostname()}/{self.local_rank}"


def own_place() -> Place:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if not all(name in os.environ for name in (*names[:2], "MASTER_ADDR", "MASTER_PORT")):
        return Place()
    texts = [os.environ.get(name, usual) for name, usual in zip(names, "0101", strict=True)]
    if all(map(str.isdecimal, texts)):
        place = Place(*map(int, texts))
        if place.rank < place.count and place.local_rank < place.local_count:
            return place
    given = ", ".join(f"{name}={text}" for name, text in zip(names, texts, strict=True))
    raise InputError(f"the environment does not name a rank: {given}")
