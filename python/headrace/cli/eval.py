"""`headrace eval`"""

import json
from typing import Any

from headrace.evaluation.running import evaluate_with
from headrace.options.inference import EvalOptions
from headrace.report.console import format_duration, make_console, print_line


def run(options: EvalOptions) -> None:
    evaluate_with(options, lambda result: _show(result, options.json))


def _show(result: dict[str, Any], as_json: bool) -> None:
    console = make_console(stderr=False)
    if as_json:
        print(json.dumps(result))
        return
    for sample in result["samples"]:
        for key in filter(sample.get, ("prompt", "reference", "output")):
            text = " ".join(sample[key].split())
            print_line(console, key, text if len(text) < 200 else f"{text[:120]} … {text[-70:]}")
        console.print()
    print_line(
        console,
        f"{'examples':<13}",
        f"{result['examples']:,} in {format_duration(result['seconds'])}",
    )
    for name, value in result["metrics"].items():
        print_line(console, f"{name:<13}", f"{value:.4f}")
