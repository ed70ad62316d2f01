"""`headrace bench`"""

import json

from headrace.bench.grid import bench, grid_of
from headrace.errors import InputError
from headrace.files import write_whole
from headrace.options.inference import BenchOptions
from headrace.report.bench import COLOURS, Layout, tables
from headrace.report.console import log_line, make_console, print_line
from headrace.report.page import check_replaceable, fill
from headrace.report.plan import describe_model
from headrace.report.serving import describe_speculation

# How each kind of file begins.
_RESULT = b'{"task": "bench"'
_PLOTS = {".html": b"<!DOCTYPE html>\n<!-- headrace bench -->", ".svg": b"<!-- headrace bench -->"}


def run(options: BenchOptions) -> None:
    model = options.need("model")
    out, plot, layout = options.out, options.plot, Layout(grid_of(options))
    if out:
        out = out / "bench.json" if out.is_dir() or not out.suffix else out
        check_replaceable(out, _RESULT, "a result of `bench`", "an --out")
    if plot:
        if plot.suffix.lower() not in _PLOTS or plot == out:
            raise InputError(f"--plot: {plot} must be a file of its own, ending in .html or .svg")
        if len(layout.rows) > len(COLOURS):
            raise InputError(f"--plot: this grid has {len(layout.rows)} lines, over {len(COLOURS)}")
        check_replaceable(plot, _PLOTS[plot.suffix.lower()], "a plot of `bench`", "another --plot")
    result = bench(model, options)
    shown = tables(result["points"])
    if out:
        write_whole(out, json.dumps(result) + "\n")
    if plot:
        write_whole(
            plot, fill(f"bench{plot.suffix.lower()}", result=result, layout=layout, tables=shown)
        )
    if options.json:
        print(json.dumps(result))
    else:
        console, plan = make_console(stderr=False), result["plan"]
        print_line(console, "model", f"{describe_model(model, plan)} on {plan['hardware']['name']}")
        print_line(console, "speculation", describe_speculation(plan))
        for title, rows in shown.items():
            console.print(f"\n{title}", style="bold")
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            for row in rows:
                console.print("  ".join(map(str.rjust, row, widths)))
        console.print()
    for note in result["notes"]:
        log_line("note", note)
    for path in filter(None, (out, plot)):
        log_line("saved", str(path))
