"""Makes the process groups, and hands them to the engine by name."""

import functools
import itertools
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from headrace import _engine
from headrace.errors import Error, InputError, RankError
from headrace.training.ranks.launch import Place

_JOINING = timedelta(minutes=10)
# For a rank that is stuck, although its process lives. One that has gone is missed much sooner.
_COLLECTIVE = timedelta(hours=1)
_runs = itertools.count()


@contextmanager
def _meeting() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RankError(f"the ranks cannot meet: {cause}") from None


def _fresh_part(store: Store, place: Place) -> Store:
    """torchrun keeps its store over restarts, with the addresses of processes that have ended."""
    deadline = time.monotonic() + _JOINING.total_seconds()
    if place.rank > 0:
        greeting = secrets.token_hex(8)
        store.set(f"hello/{place.rank}", greeting)
        attempt = int(store.get(f"welcome/{greeting}"))
        store.add(f"joined/{attempt}", 1)
        return PrefixStore(str(attempt), store)
    attempt = store.add("attempts", 1)
    while (joined := store.add(f"joined/{attempt}", 0) + 1) < place.count:
        if time.monotonic() > deadline:
            raise RankError(f"only {joined} of the {place.count} ranks have started")
        for rank in range(1, place.count):
            if store.check([f"hello/{rank}"]):
                store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", str(attempt))
        time.sleep(0.02)
    return PrefixStore(str(attempt), store)


@functools.cache
def _join(place: Place) -> Store:
    if place.local_count == place.count:
        # Ranks do not authenticate one another, so those of one host listen to no other.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
    store, _, _ = next(rendezvous("env://", timeout=_JOINING))
    own = _fresh_part(PrefixStore("headrace", store), place)
    if not dist.is_initialized():
        groups = PrefixStore("groups", own)
        dist.init_process_group("gloo", None, _JOINING, place.count, place.rank, groups)
    return own


def start_run(place: Place, sequence: int) -> Store:
    """Returns the part of the store that is this run's."""
    with _meeting():
        store = PrefixStore(f"run{next(_runs)}", _join(place))
        # Ranks that differed in this would wait for each other in different groups.
        store.set(f"sequence/{place.rank}", str(sequence))
        given = {int(store.get(f"sequence/{rank}")) for rank in range(place.count)}
    if len(given) > 1:
        numbers = " and ".join(map(str, sorted(given)))
        raise InputError(f"the ranks have --sequence-parallel {numbers}\n  Give all the same.")
    return store


def device_of(wanted: str, place: Place) -> str:
    """Each rank of a host takes the card of its number."""
    wanted = os.environ.get("HEADRACE_DEVICE") or wanted if wanted == "auto" else wanted
    if wanted.startswith("cuda:") and place.local_count > 1:
        raise InputError(f"--device {wanted} is one card for several ranks\n  Give --device cuda.")
    if wanted not in ("auto", "cuda") or (wanted == "auto" and not torch.cuda.is_available()):
        return "cpu" if wanted == "auto" else wanted
    if (cards := torch.cuda.device_count()) < place.local_count:
        raise InputError(
            f"this host has {place.local_count} ranks, and {cards} GPUs\n"
            "  Start a rank for each, or give --device cpu."
        )
    return f"cuda:{place.local_rank}"


@functools.cache
def make_team(place: Place, sequence: int, device: str) -> _engine.Team:
    card = torch.device(device) if device.startswith("cuda") else None
    if card is not None:
        torch.cuda.set_device(card)

    def group_of(size: int) -> _engine.Group:
        if size == 1:
            return _engine.Group()
        backend = "gloo" if card is None else "cpu:gloo,cuda:nccl"
        group, _ = dist.new_subgroups(size, timeout=_COLLECTIVE, backend=backend)  # type: ignore[no-untyped-call]
        if card is not None:  # NCCL takes its buffers now, before the budget is measured.
            values = torch.zeros(2, size * 2**18, device=card)
            dist.all_reduce(values, group=group)
            dist.broadcast(values, group=group, group_src=0)
            dist.reduce(values, group=group, group_dst=0)
            dist.all_to_all_single(values[0], values[1], group=group)
        return _engine.Group(group.group_name)

    with _meeting():
        # The engine refuses a number that does not divide the ranks.
        sizes = (place.count, sequence if place.count % sequence == 0 else 1)
        return _engine.Team(group_of(sizes[0]), group_of(sizes[1]), place.name)
