"""`headrace.graph.train`: hands a folder's rows and the options to the engine."""

import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.engine_options import graph_options
from headrace.errors import InputError
from headrace.files import read_object
from headrace.graph.files import find_graph, read_graph
from headrace.options.declaring import takes
from headrace.options.training import GraphOptions
from headrace.paths import check_trace
from headrace.report.graph import GraphReport
from headrace.signals import StopRequests
from headrace.training.events import RunEvents


@takes(GraphOptions)
def train(options: GraphOptions) -> dict[str, Any]:
    """Trains a node classifier on the graph in `folder`, and writes predictions and embeddings.

    The options are the flags of `headrace graph train`. It returns, raises and resumes as
    `headrace.train` does.
    """
    folder = options.need("folder")
    if not options.retries:
        return train_once(options, folder)
    from headrace.training.supervisor import supervise

    return supervise(train_once, options, folder)


def train_once(options: GraphOptions, folder: Path, reserved_ram: int = 0) -> dict[str, Any]:
    files = find_graph(folder)
    name = folder.resolve().name
    out = options.out or Path("runs", f"{name}-{options.layer}" if options.layer else name)
    _check_out(out, folder)
    check_trace(options)
    engine_options = graph_options(options)
    engine_options.model, engine_options.features, engine_options.out = folder, files.features, out
    engine_options.reserved_ram_bytes = reserved_ram
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequests())
        run = stack.enter_context(closing(_engine.GraphRun(engine_options)))
        report = stack.enter_context(GraphReport(name))
        events = stack.enter_context(RunEvents(options, out, report, stop))
        report.show("reading", 0)
        read_graph(run, files, options, lambda text: report.line("note", text))
        with stop.deferred():
            summary: dict[str, Any] = json.loads(
                run.run(lambda text: events.hear(json.loads(text)))
            )
        for path in (out / "predictions.csv", out / "embeddings.npy"):
            summary[path.stem] = str(path)
            if not summary.get("stopped") and not path.exists():
                raise InputError(
                    f"{path}: this run has finished, but the file is gone\n"
                    f"  Move {out / 'model'} away, and the same command writes it again."
                )
        events.finish(summary)
        return summary


def _check_out(out: Path, folder: Path) -> None:
    if out.resolve() == folder.resolve():
        raise InputError(f"{out}: the graph's own folder is never written\n  Choose another --out.")
    for path in (out / "predictions.csv", out / "embeddings.npy"):
        if path.exists() and read_object(out / "plan.json").get("task") != "graph":
            raise InputError(f"{path}: no run wrote this, so it is kept\n  Choose another --out.")
