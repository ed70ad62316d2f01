"""Routing and admission on Mooncake's conversation trace.

routing    simulated: 16 workers, of whose time uncached prefill would take 70%
overload   simulated: prefill and decode workers, at twice the pace that they can serve
real       the simulator beside two real workers and a router, on a shrunken part of the trace
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import aiohttp
import headrace
from compare import verdict
from http_load import headrace_command, server
from shapes import SHAPES

TRACE_BLOCK, SHRINKING = 512, 16


def simulate(options, folder, **flags):
    """Qwen2.5-7B on H100s, with 100 Gbit/s to a pool of 1 TiB."""
    hardware = json.loads((Path(headrace.__file__).parent / "hardware/h100.json").read_text())
    (folder / "hardware.json").write_text(
        json.dumps(hardware | {"network": {"bytes_per_second": 12.5e9}})
    )
    (folder / "config.json").write_text(json.dumps(SHAPES["Qwen2.5-7B"]))
    flags = {
        "task": "cluster",
        "hardware": folder / "hardware.json",
        "workers": 16,
        "pool_size": "1024GiB",
    } | flags
    return headrace.plan(folder / "config.json", options.trace, **flags)


def routing(options, folder):
    rate = 0.7 / simulate(options, folder)["uncached_prefill_load"]
    print(f"\nSimulated, at {rate:.2f} times the trace's pace")
    seconds = {}
    for pool, flags in (("with the pool", {}), ("with no pool", {"pool_size": 0})):
        for name, own in simulate(options, folder, rate=rate, **flags)["policies"].items():
            mean_seconds = seconds[name, pool] = own["first_token_seconds"]["mean"]
            cached = f"{own['cached_share']:.1%} cached"
            print(f"  {name:13}{pool:14}{mean_seconds:6.3f} s to the first token, {cached}")
    for ours, theirs in itertools.combinations_with_replacement(
        ("with the pool", "with no pool"), 2
    ):
        gain = 1 - seconds["soonest", ours] / seconds["least_loaded", theirs]
        verdict(f"{ours}, below least loaded {theirs}", gain, 0.25, "{:.0%}")


def overload(options, folder):
    for prefill in (8, 12):
        flags = {"prefill_workers": prefill, "max_ttft": 10, "max_tpot": 0.02}
        rate = 2 * simulate(options, folder, rate=4, **flags)["most_rate"]
        plan = simulate(options, folder, rate=rate, **flags)
        print(f"\nSimulated, {prefill} of 16 workers for prefill, at {rate:.2f} times the pace")
        for name, own in plan["policies"].items():
            print(f"  {name:28}{own['within_targets']:7,} in time, {own['rejected']:6,} rejected")
        ours, theirs = (
            plan["policies"][f"rejecting_by_{by}"]["within_targets"]
            for by in ("prediction", "current_load")
        )
        verdict("against the current load", ours / theirs, 1)


def shrunken(trace, count, seed):
    """Whole conversations, with a sixteenth of their tokens."""
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    conversations = {}
    for row in rows:
        conversations.setdefault(tuple(row["hash_ids"][:2]), []).append(row)
    chosen = []
    for turns in random.Random(seed).sample(list(conversations.values()), len(conversations)):
        if (
            len(chosen) < count
            and len(turns) <= 8
            and max(row["input_length"] for row in turns) <= 2**14
        ):
            chosen += turns
    lengths = ("input_length", "output_length")
    chosen = [
        row | {key: max(math.ceil(row[key] / SHRINKING), 2) for key in lengths} for row in chosen
    ]
    return sorted(chosen, key=lambda row: row["timestamp"])


async def replay(port, rows, rate, salt):
    """Each request's seconds to its first token and for each further one, and its cached tokens."""

    async def ask(session, row):
        await asyncio.sleep((row["timestamp"] - rows[0]["timestamp"]) / 1000 / rate)
        blocks = (
            random.Random(n).choices(range(100, 40000), k=TRACE_BLOCK // SHRINKING)
            for n in row["hash_ids"]
        )
        body = {
            "prompt": [token for block in blocks for token in block][: row["input_length"]],
            "cache_salt": salt,
        }
        body |= {
            "max_tokens": row["output_length"],
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        async with session.post(f"http://127.0.0.1:{port}/v1/completions", json=body) as response:
            await response.content.readline()
            first = time.perf_counter()
            cached = int(re.search(rb'"cached_tokens":(\d+)', await response.read())[1])
        return first - start, (time.perf_counter() - first) / (row["output_length"] - 1), cached

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*(ask(session, row) for row in rows))


def real(options, folder):
    with ExitStack() as stack:
        serve = headrace_command(options.model, "--threads", 1, "--max-length", 2048)
        urls = [f"http://127.0.0.1:{stack.enter_context(server(serve))}" for _ in range(2)]
        route = [sys.executable, "-m", "headrace", "route", "--worker", ",".join(urls), "--port"]
        port = stack.enter_context(server(lambda port: [*route, str(port)]))
        # The costs come from other requests, and the prediction is made before the run.
        asyncio.run(replay(port, shrunken(options.trace, 16, 0), 400, "calibration"))
        rows, trace = shrunken(options.trace, options.requests, 1), folder / "trace.jsonl"
        trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = {
            "task": "cluster",
            "worker": urls[0],
            "workers": 2,
            "block_tokens": TRACE_BLOCK // SHRINKING,
        }
        rate = 0.7 / headrace.plan(options.model, trace, **flags)["uncached_prefill_load"]
        simulated = headrace.plan(options.model, trace, rate=rate, **flags)["policies"]["soonest"]
        firsts, others, cached = zip(*asyncio.run(replay(port, rows, rate, "")), strict=True)
    print(f"\n{len(rows)} requests on two workers of one thread{'real':>16}{'simulated':>11}")
    for title, measured, predicted in (
        ("mean seconds to the first token", mean(firsts), simulated["first_token_seconds"]["mean"]),
        (
            "their 90th percentile",
            sorted(firsts)[(len(rows) - 1) * 9 // 10],
            simulated["first_token_seconds"]["p90"],
        ),
        ("mean seconds for each further one", mean(others), simulated["token_seconds"]["mean"]),
        (
            "share of prompts that is cached",
            sum(cached) / sum(row["input_length"] for row in rows),
            simulated["cached_share"],
        ),
    ):
        print(f"  {title:44}{measured:10.3f}{predicted:11.3f}{predicted / measured - 1:+8.0%}")


def main():
    parts = {part.__name__: part for part in (routing, overload, real)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=120, help="of the real run")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
