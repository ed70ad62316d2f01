"""`headrace.export`"""

import json
import shlex
from functools import partial
from typing import Any

from headrace import _engine
from headrace.errors import InputError
from headrace.options.converting import ExportOptions
from headrace.options.declaring import takes
from headrace.options.values import as_path
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests


@takes(ExportOptions)
def export(options: ExportOptions) -> dict[str, Any]:
    """Writes a model folder to `out` from a checkpoint of `run`, which may still be training.

    That is the last whole checkpoint, or the one of `step`. With `gguf`, it writes a GGUF file and
    an Ollama Modelfile, and `run` may also be a model or an adapter. Returns what `--json` prints.
    """
    run, given = options.need("run"), options.need("out")
    folder, out = as_path(run), given.absolute().parent.resolve() / given.name
    is_runs_model = out.name == "model" and (out.parent / "checkpoints").is_dir()
    if is_runs_model or any(
        path.name == "checkpoints" and (path.parent / "metrics.jsonl").exists()
        for path in out.parents
    ):
        raise InputError(f"{given}: the run writes there itself\n  Choose another --out.")
    with StopRequests(), ProgressReport() as report:
        if options.writes_gguf:
            # Other commands do not pay for NumPy.
            from headrace.convert.gguf.running import export_gguf

            result = export_gguf(options, run, given, report)
        elif (folder / "config.json").exists():
            raise InputError(f"{run}: this is a model already\n  To convert it, give --gguf.")
        else:
            job = _engine.Conversion(folder, given, options.ram, partial(report.show, "exporting"))
            result = json.loads(_engine.export_checkpoint(job, options.step))
        for warning in result["warnings"]:
            report.line("warning", warning)
        step = f", from step {result['step']:,}" if "step" in result else ""
        report.line("saved", result["model"] + step)
        if "modelfile" in result:
            report.line("ollama", f"ollama create NAME -f {shlex.quote(result['modelfile'])}")
    return result
