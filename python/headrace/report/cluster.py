"""A simulated cluster in words."""

from rich.console import Console
from rich.table import Table

from headrace.report.console import format_duration, make_table, print_line
from headrace.report.plan import Plan

_POLICIES = {
    "soonest": "soonest",
    "least_loaded": "least loaded",
    "rejecting_by_prediction": "429, predicted",
    "rejecting_by_current_load": "429, current",
}


def _times(seconds: dict[str, float] | None) -> str:
    return " / ".join(format_duration(seconds[key]) for key in ("mean", "p90")) if seconds else "-"


def _policies(plan: Plan, has_targets: bool) -> Table:
    titles = ["first token\nmean / p90", "each further\nmean / p90", "cached"]
    table = make_table("simulated", titles + ["rejected", "within\ntargets"] * has_targets)
    for key, name in _POLICIES.items():
        if own := plan["policies"].get(key):
            cells = [
                _times(own["first_token_seconds"]),
                _times(own["token_seconds"]),
                f"{own['cached_share']:.0%}",
            ]
            shares = [
                f"{own[count] / plan['requests']:.1%}" for count in ("rejected", "within_targets")
            ]
            table.add_row(name, *cells, *shares * has_targets)
    return table


def _count(workers: dict[str, int]) -> str:
    prefill = workers["prefill_workers"]
    return f"{workers['workers']:,}" + (f", of which {prefill:,} only prefill" if prefill else "")


def print_cluster(console: Console, plan: Plan) -> None:
    span = f"{plan['requests']:,} request{'s' * (plan['requests'] > 1)}"
    span += f" in {format_duration(plan['seconds'])}"
    print_line(console, "trace", f"{span}, at {plan['rate']:g} times its own pace")
    if plan["too_long"]:
        context = plan["worker"]["context_tokens"]
        cause = f"{plan['too_long']:,} more are left out, as they pass the context of {context:,}"
        print_line(console, "warning", cause)
    load = plan["uncached_prefill_load"]
    share = f"; with no cache, prefill would take {load:.0%} of their time" if load else ""
    print_line(console, "workers", _count(plan) + share)
    has_targets = "least" in plan
    console.print("", _policies(plan, has_targets), "", sep="")
    if not has_targets:
        print_line(console, "note", "give --max-ttft or --max-tpot to learn how many it takes")
        return
    goal = f"{plan['served_share']:.0%} of the requests within the targets"
    if plan["least"]:
        print_line(console, "needed", f"{_count(plan['least'])}, for {goal}")
    else:
        print_line(console, "needed", f"no number of such workers has {goal}")
    if plan["most_rate"]:
        print_line(console, "capacity", f"these have that up to --rate {plan['most_rate']:.3g}")
    else:
        print_line(console, "capacity", "for these, the pace makes no difference to that")
