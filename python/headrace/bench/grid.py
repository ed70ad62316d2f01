"""Measures each point of a grid of lengths and concurrency."""

import itertools
import os
import random
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from headrace.adapters import source_of
from headrace.bench.load import TIMES, Clients, Load, summarise
from headrace.bench.meters import Meters
from headrace.errors import InputError
from headrace.infer.loaded import LoadedModel
from headrace.options.inference import BenchOptions
from headrace.report.progress import ProgressReport

Json = dict[str, Any]
_COUNTED = ("cached_tokens", "preemptions", "draft_tokens", "accepted_tokens", "steps")
_CLEAR_REFS = Path("/proc/self/clear_refs")


def grid_of(options: BenchOptions) -> list[Load]:
    lengths = (options.prompt_lengths or [128, 1024], options.output_lengths or [64])
    return [Load(*point) for point in itertools.product(*lengths, options.concurrency or [1, 8])]


def _sized(options: BenchOptions, most: Load, context: int) -> BenchOptions:
    """So that the plan makes room for the largest point."""
    tokens = most.prompt_length + most.output_length
    limits = {"the model's context": context, "--max-length": options.max_length}
    for name, limit in (limits | {"--kv-tokens": options.kv_tokens}).items():
        if limit and tokens > limit:
            raise InputError(
                f"a prompt of {most.prompt_length:,} tokens and an answer of {most.output_length:,}"
                f" do not fit in {name} of {limit:,}\n  Lower --prompt-lengths or --output-lengths."
            )
    sequences = options.max_sequences or most.concurrency
    return options.but(max_length=options.max_length or tokens, max_sequences=sequences)


def card_index(device: str, plan: Json) -> int | None:
    device = device if device != "auto" else os.environ.get("HEADRACE_DEVICE") or device
    found = plan["vram_bytes"] and re.fullmatch(r"auto|cuda(?::(\d+))?", device)
    return int(found[1] or 0) if found else None


def _reset_peak() -> bool:
    try:
        return _CLEAR_REFS.write_text("5") > 0
    except OSError:
        return False


def _per_billion(point: Json, parameters: int) -> Json:
    """Times count by their medians."""
    figures = {key: point[key] and point[key]["p50"] for key in TIMES}
    figures["inverse_ttft"] = 1 / figures["ttft_seconds"]
    figures |= {key: point[key] for key in point if "_per_" in key or key.startswith("peak_")}
    return {key: value and value * 1e9 / parameters for key, value in figures.items()}


def _measure(
    model: LoadedModel, load: Load, options: BenchOptions, meters: Meters, show: Any
) -> Json:
    draw = random.Random(f"{options.seed or 0} {load}")
    # One full step of prompts and a few of decoding run every kernel, and touch every buffer.
    prompt = min(load.prompt_length, model.plan["step_tokens"] // load.concurrency + 1)
    warm_up = Load(prompt, min(load.output_length, 4), load.concurrency)
    Clients(model, warm_up, draw).run(1, lambda _: show(0))
    clients, before = Clients(model, load, draw), model.statistics()
    with meters.measuring() as reading:
        seconds = clients.run(options.rounds, show)
    after, tokens = model.statistics(), clients.output_tokens
    joules = reading["joules"] and sum(reading["joules"].values())
    point: Json = load._asdict() | {"requests": load.concurrency * options.rounds}
    point |= {"seconds": seconds, "output_tokens": tokens}
    point |= {key: after[key] - before[key] for key in _COUNTED}
    point |= {key: summarise(clients.times[key]) for key in TIMES}
    return point | {
        "output_tokens_per_second": tokens / seconds,
        "total_tokens_per_second": (tokens + point["requests"] * load.prompt_length) / seconds,
        "requests_per_second": point["requests"] / seconds,
        "peak_ram_bytes": after["peak_ram_bytes"],
        **reading,
        "joules_per_token": joules and joules / tokens,
        "tokens_per_joule": joules and tokens / joules,
    }


def bench(name: str, options: BenchOptions) -> Json:
    shape, grid = source_of(name, options).shape, grid_of(options)
    options = _sized(options, grid[-1], shape.max_positions)
    with closing(LoadedModel(name, options, guides=False, loads=False)) as model:
        model.load_with_media(0)
        plan, points, notes = model.plan, [], []
        meters = Meters(card_index(options.device, plan))
        loading_bytes = model.statistics()["peak_ram_bytes"]
        with ProgressReport() as report:
            for load in grid:
                label, resets = "{:,} in, {:,} out, {:,} at once".format(*load), _reset_peak()
                point = _measure(model, load, options, meters, partial(report.show, label))
                points.append(point | {"per_billion": _per_billion(point, shape.active_parameters)})
                report.line(
                    "measured", f"{label}: {point['output_tokens_per_second']:,.1f} tokens/s"
                )
                room = min(plan["sequences"], plan["kv_tokens"] // sum(load[:2]))
                if room < load.concurrency:
                    notes.append(f"{label}: the plan holds {room:,} at full length, so some wait")
    if not resets:
        notes.append(
            "this kernel cannot reset the peak of RAM, so each is the peak since the start"
        )
    return {
        "task": "bench",
        "version": 1,
        "model": model.name,
        "active_parameters": shape.active_parameters,
        "rounds": options.rounds,
        "peak_ram_bytes": max(loading_bytes, *(point["peak_ram_bytes"] for point in points)),
        "points": points,
        "notes": notes + meters.notes,
        "plan": plan,
    }
