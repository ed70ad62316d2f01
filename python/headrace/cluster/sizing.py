"""`headrace plan --task cluster`: hands a trace of requests to the engine's simulator."""

import asyncio
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.cluster.workers import WorkerDownError, open_session, read_status, routing_policy
from headrace.data.data_file import DataFile
from headrace.data.json_rows import read_json
from headrace.errors import InputError
from headrace.options.planning import ClusterPlan

_MOST_REQUESTS = 10**6
_MOST_TOKENS = 2**24
_FORM = '{"timestamp": 0, "input_length": 700, "output_length": 90, "hash_ids": [0, 1]}'


def _is_within(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _read_requests(file: DataFile, block_tokens: int) -> Iterator[_engine.TracedRequest]:
    for count, (line, row) in enumerate(read_json(file)):
        if count == _MOST_REQUESTS:
            raise file.error(line, f"over the limit of {_MOST_REQUESTS:,} requests")
        limits = {
            "timestamp": (0, 1e15),
            "input_length": (1, _MOST_TOKENS),
            "output_length": (0, _MOST_TOKENS),
        }
        for key, (low, high) in limits.items():
            if not _is_within(row.get(key), low, high):
                raise file.error(
                    line,
                    f"{key} must be a number from {low} to {high:.0f}\n  A request is {_FORM}.",
                )
        ids, length = row.get("hash_ids") or [], int(row["input_length"])
        if not isinstance(ids, list) or not all(
            type(n) is int and -(2**63) <= n < 2**64 for n in ids
        ):
            raise file.error(line, "hash_ids must be a list of whole numbers, of up to 64 bits")
        if ids and not length // block_tokens <= len(ids) <= math.ceil(length / block_tokens):
            cause = f"{len(ids)} hash_ids for {length} tokens are not one for each {block_tokens}"
            raise file.error(line, f"{cause}\n  Give the trace's --block-tokens.")
        unsigned = [number % 2**64 for number in ids]
        yield _engine.TracedRequest(
            row["timestamp"] / 1000, length, int(row["output_length"]), unsigned
        )


def measured_worker(options: ClusterPlan) -> dict[str, Any]:
    """The first --worker, with the costs that it has fitted to its own steps."""

    async def ask(url: str) -> dict[str, Any]:
        async with open_session(options) as session:
            return await read_status(session, url, options.worker_timeout)

    url = (options.worker or [""])[0]
    try:
        status = asyncio.run(ask(url))
    except (InputError, WorkerDownError) as error:
        raise InputError(f"--worker {url}: {error}") from None
    if not any(status["step_costs"].values()):
        raise InputError(f"--worker {url}: it has measured nothing yet\n  Send it some requests.")
    return status


def read_trace(options: ClusterPlan, data: list[Path]) -> list[_engine.TracedRequest]:
    if len(data) != 1:
        raise InputError(
            f"--task cluster takes one trace after MODEL, with lines such as\n  {_FORM}"
        )
    trace = list(_read_requests(DataFile(data[0], str(data[0]), options), options.block_tokens))
    if not trace:
        raise InputError(f"{data[0]}: there is no request in it")
    return trace


def size_cluster(
    options: ClusterPlan, trace: list[_engine.TracedRequest], worker: dict[str, Any]
) -> dict[str, Any]:
    policy = routing_policy(options, options.block_tokens)
    counts = (options.workers, options.prefill_workers)
    sized: dict[str, Any] = json.loads(
        _engine.size_cluster(trace, json.dumps(worker), *counts, policy, options.rate)
    )
    return sized | {"worker": worker}
