"""`headrace plan`"""

import json

from rich.table import Table

from headrace._engine import format_size
from headrace.options.declaring import call_with
from headrace.options.planning import PlanOptions
from headrace.report.cluster import print_cluster
from headrace.report.console import format_duration, make_console, make_table, print_line
from headrace.report.plan import Plan, describe_blocks, describe_model, prediction_lines
from headrace.report.serving import serving_lines
from headrace.training.planning import plan as predict

_WIDTH = 9
_TIERS = {"vram_bytes": "VRAM", "ram_bytes": "RAM", "remote_bytes": "remote", "disk_bytes": "disk"}
_PURPOSES = "weights gradients optimizer activations features buffers temporaries process".split()  # noqa: SIM905


def _size(size_bytes: int) -> str:
    return format_size(size_bytes) if size_bytes else "-"


def _placement(plan: Plan) -> Table:
    tiers = [key for key in _TIERS if plan[key] or key in ("ram_bytes", "disk_bytes")]
    table = make_table("", [_TIERS[key] for key in tiers], _WIDTH)
    totals = {key: plan[key] for key in tiers}
    for purpose in filter(plan["placement"].get, _PURPOSES):
        table.add_row(purpose, *(_size(plan["placement"][purpose][key]) for key in tiers))
    for purpose, size in (
        ("checkpoints", plan["checkpoint_bytes"] * plan["checkpoints_on_disk"]),
        ("export", plan["export_bytes"]),
    ):
        table.add_row(purpose, *["-"] * (len(tiers) - 1), _size(size))
        totals["disk_bytes"] += size
    table.add_row("total", *map(_size, totals.values()), style="bold")
    return table


def _sweep(plan: Plan) -> Table:
    table = make_table(
        "--ram", ["step", "tokens/s", "of the best", "scratch", "limited by"], _WIDTH
    )
    for point in plan["sweep"]["points"]:
        table.add_row(
            format_size(point["ram_bytes"]),
            format_duration(point["step_seconds"]),
            f"{point['tokens_per_second']:,.1f}",
            f"{point['share_of_best']:.0%}",
            _size(point["disk_bytes"]),
            point["limited_by"],
        )
    return table


def run(options: PlanOptions) -> None:
    plan = call_with(predict, options)
    if options.json:
        print(json.dumps(plan))
        return
    console = make_console(stderr=False)
    one = plan.get("worker", plan)
    origin = "measured by the worker" if "instance" in one else one["hardware"]["origin"]
    print_line(console, "model", describe_model(options.need("model"), one))
    print_line(console, "hardware", f"{one['hardware']['name']} ({origin})")
    if options.task == "cluster":
        print_cluster(console, plan)
        return
    if options.task == "serve":
        for label, text in serving_lines(plan) + [("warning", text) for text in plan["warnings"]]:
            print_line(console, label, text)
        return
    if not options.data:
        assumed = f"examples of {plan['example_tokens']:,} tokens. Name DATA, or give --max-length"
        print_line(console, "assumed", assumed)
    console.print("", _placement(plan), "", sep="")
    print_line(console, "blocks", describe_blocks(plan))
    for label, text in prediction_lines(plan):
        print_line(console, label, text)
    if options.sweep:
        console.print("", _sweep(plan), "", sep="")
        least = plan["sweep"]["least_ram_bytes"]
        print_line(console, "least", f"--ram {least // 2**20}MiB is within 1% of the best speed")
