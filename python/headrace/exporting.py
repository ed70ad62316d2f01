"""`headrace.export`"""

import json
import os
import shlex
from typing import Any

from headrace import _engine
from headrace.errors import InputError
from headrace.options import Options, PathLike, make_options, path_argument
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests


def export(run: PathLike, **options: Any) -> dict[str, Any]:
    """Writes a model folder to `out` from a checkpoint of `run`, which may still be training.

    That is the last whole checkpoint, or the one of `step`. With `gguf`, it writes a GGUF file and
    an Ollama Modelfile, and `run` may also be a model or an adapter. Returns what `--json` prints.
    """
    return export_with(make_options(options), run)


def export_with(options: Options, run: PathLike) -> dict[str, Any]:
    folder = path_argument("run", run)
    if options.out is None:
        raise InputError("--out is required: it names the folder or the .gguf file for the model")
    out = options.out.absolute().parent.resolve() / options.out.name
    is_runs_model = out.name == "model" and (out.parent / "checkpoints").is_dir()
    if is_runs_model or any(
        path.name == "checkpoints" and (path.parent / "metrics.jsonl").exists()
        for path in out.parents
    ):
        raise InputError(f"{options.out}: the run writes there itself\n  Choose another --out.")
    with StopRequests(), ProgressReport() as report:
        if options.gguf or options.gguf_type or out.suffix.lower() == ".gguf":
            # Other commands do not pay for NumPy.
            from headrace.to_gguf.running import export_gguf

            result = export_gguf(options, os.fspath(run), options.out, report)
        elif (folder / "config.json").exists():
            raise InputError(f"{run}: this is a model already\n  To convert it, give --gguf.")
        else:
            result = json.loads(
                _engine.export_checkpoint(
                    folder,
                    options.step,
                    options.out,
                    options.ram,
                    lambda done: report.show("exporting", done),
                )
            )
        for warning in result["warnings"]:
            report.line("warning", warning)
        step = f", from step {result['step']:,}" if "step" in result else ""
        report.line("saved", result["model"] + step)
        if "modelfile" in result:
            report.line("ollama", f"ollama create NAME -f {shlex.quote(result['modelfile'])}")
    return result
