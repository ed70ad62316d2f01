"""A plan in words, for `plan` and for `train`."""

from collections import Counter
from typing import Any

from headrace._engine import format_size
from headrace.report.console import format_duration

Plan = dict[str, Any]
Lines = list[tuple[str, str]]

_HOMES = {
    "vram_bytes": "on the device",
    "ram_bytes": "in RAM",
    "remote_bytes": "in remote memory",
    "disk_bytes": "on disk",
}
_FATES = {
    "device": "kept on the device",
    "ram": "kept in RAM",
    "remote": "spilled to remote memory",
    "disk": "spilled to disk",
    "recomputed": "recomputed",
}
LIMITS = {
    "memory": "the bandwidth of memory",
    "compute": "compute",
    "update": "the optimizer's update",
    "link": "the link to the device",
    "disk": "the disk",
    "remote": "remote memory",
    "network": "the network between the ranks",
}


def _count(count: int) -> str:
    if count < 1e5:
        return f"{count:,}"
    return f"{count / 1e9:,.2f}B" if count >= 1e9 else f"{count / 1e6:,.{1 + (count < 1e6)}f}M"


def describe_model(name: str, plan: Plan) -> str:
    size = f"{_count(plan['parameters'])} parameters"
    if (trained := int(plan.get("trained_parameters") or plan["parameters"])) != plan["parameters"]:
        is_by_parts = "tuning" in plan
        size += (
            f", {_count(trained)} trained"
            if is_by_parts
            else f" frozen and {_count(trained)} in the adapter"
        )
    keys = ("weights", "precision", "optimizer")
    types = ", ".join(dict.fromkeys(plan[key] for key in keys if key in plan))
    return f"{name} ({plan['family']}, {size}, {types})"


def describe_blocks(plan: Plan) -> str:
    fates: Counter[str] = Counter(plan["block_activations"])
    text = ", ".join(f"{fates[fate]} {words}" for fate, words in _FATES.items() if fates[fate])
    tiled = f"; the head in {plan['vocabulary_tiles']} tiles" if plan["head_passes"] > 1 else ""
    halved = "; one input kept for each layer" if plan["inputs_kept_per_layer"] == 1 else ""
    return f"activations of {text}{halved}{tiled}"


def describe_homes(sizes: dict[str, int]) -> str:
    return ", ".join(
        f"{format_size(sizes[key])} {at}" for key, at in _HOMES.items() if sizes.get(key)
    )


def memory_lines(plan: Plan) -> Lines:
    lines = []
    for label, tier in (("memory", "ram"), ("GPU memory", "vram")):
        if plan[f"{tier}_bytes"]:
            planned, limit = (format_size(plan[f"{tier}_{k}"]) for k in ("bytes", "limit_bytes"))
            lines.append((label, f"up to {planned} of {limit} allowed"))
    return lines


def placement_lines(plan: Plan, scratch: str) -> Lines:
    purposes = filter(
        plan["placement"].get, ("weights", "gradients", "optimizer", "activations", "features")
    )
    lines = [(purpose, describe_homes(plan["placement"][purpose])) for purpose in purposes]
    if plan["recomputed_blocks"] or plan["head_passes"] > 1:
        lines.append(("blocks", describe_blocks(plan)))
    return lines + memory_lines(plan) + _scratch_lines(plan, scratch)


def _scratch_lines(plan: Plan, scratch: str | None) -> Lines:
    size = plan["disk_bytes"]
    return [("scratch", f"{format_size(size)} in {scratch}")] if size and scratch else []


def _remark_lines(plan: Plan) -> Lines:
    return [(kind, text) for kind in ("note", "warning") for text in plan[kind + "s"]]


def graph_lines(plan: Plan, scratch: str | None = None) -> Lines:
    lines = [(name, describe_homes(sizes)) for name, sizes in plan["placement"].items()]
    batch = plan["largest_batch"]
    size = f"{batch['labelled_nodes']:,} labelled nodes, and up to {batch['nodes']:,} in all"
    steps = [("steps", f"{plan['updates']:,}, of {size}")]
    return lines + memory_lines(plan) + _scratch_lines(plan, scratch) + steps + _remark_lines(plan)


def _describe_ranks(plan: Plan) -> str:
    text = f"{plan['ranks']}, and all sizes but those of files are for one"
    if plan["sequence_parallel"] > 1:
        text += f"; {plan['sequence_parallel']} share each sequence"
    return text + ("; each computes its own experts" if plan["expert_parallel"] else "")


def prediction_lines(plan: Plan) -> Lines:
    seconds, speed = plan["step_seconds"], plan["tokens_per_second"]
    lost = [
        f"{share:.0%} {what}"
        for what, key in (("waiting", "wait_seconds"), ("recomputing", "recompute_seconds"))
        if (share := plan[key] / seconds) >= 0.01
    ]
    limit = LIMITS[plan["limited_by"]] + (f" ({', '.join(lost)})" if lost else "")
    step = (
        f"{format_duration(seconds)} for {plan['typical_step_tokens']:,} tokens "
        f"({speed:,.{int(speed < 100)}f} tokens/s), limited by {limit}"
    )
    advice = plan["advice"]
    lines = [("step", step), ("faster", f"{advice['change']} would give {advice['speed_up']:.2f}x")]
    if tuning := plan.get("tuning"):
        lines.insert(0, ("parts", ", ".join(f"{part} {way}" for part, way in tuning.items())))
    if plan.get("ranks", 1) > 1:
        lines.insert(0, ("ranks", _describe_ranks(plan)))
    if plan["vram_bytes"]:
        share = plan["parameters_updated_on_device"] / plan["trained_parameters"]
        lines.insert(0, ("update", f"{share:.0%} on the device, {1 - share:.0%} on the host"))
    if plan["checkpoints_on_disk"]:
        text = (
            f"{format_size(plan['checkpoint_bytes'])} about every "
            f"{format_duration(plan['checkpoint_interval_seconds'])}, and up to "
            f"{plan['checkpoints_on_disk']} on disk"
        )
        lines.append(("checkpoint", text))
    if "updates" in plan:
        exact = f" ({format_duration(plan['hours'] * 3600)})" if plan["hours"] < 1 else ""
        text = (
            f"{plan['updates']:,} updates, {plan['hours']:,.2f} hours{exact}"
            f"{' to go' if plan.get('steps_done') else ''}, "
            f"{plan['terabytes_written']:,.3f} TB written"
        )
        lines.append(("in all", text))
    return lines + _remark_lines(plan)
