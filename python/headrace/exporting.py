"""`headrace.export`"""

import json
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.errors import InputError
from headrace.options import Options, PathLike, make_options, path_argument
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests


def export(run: PathLike, **options: Any) -> dict[str, Any]:
    """Writes a model folder to `out` from a checkpoint of `run`, which may still be training.

    That is the last whole checkpoint, or the one of `step`. Returns what `--json` prints.
    """
    return export_with(make_options(options), path_argument("run", run))


def export_with(options: Options, run: Path) -> dict[str, Any]:
    if options.out is None:
        raise InputError("--out is required: it names the folder for the model")
    out = options.out.absolute().parent.resolve() / options.out.name
    is_runs_model = out.name == "model" and (out.parent / "checkpoints").is_dir()
    if is_runs_model or any(
        path.name == "checkpoints" and (path.parent / "metrics.jsonl").exists()
        for path in out.parents
    ):
        raise InputError(f"{options.out}: the run writes there itself\n  Choose another --out.")
    with StopRequests(), ProgressReport() as report:
        text = _engine.export_checkpoint(
            run, options.step, options.out, options.ram, lambda done: report.show("exporting", done)
        )
        result: dict[str, Any] = json.loads(text)
        for warning in result["warnings"]:
            report.line("warning", warning)
        report.line("saved", f"{result['model']}, from step {result['step']:,}")
    return result
