"""`headrace.quantize`"""

import json
from functools import partial
from typing import Any

from headrace import _engine
from headrace.convert.side_files import side_files
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.options.converting import QuantizeOptions
from headrace.options.declaring import takes
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests


@takes(QuantizeOptions)
def quantize(options: QuantizeOptions) -> dict[str, Any]:
    """Writes `model` to `out` with its matrices as `weights`. Returns what `--json` prints."""
    model, out = options.need("model"), options.need("out")
    if not options.weights or options.weights == "bf16":
        flags = [f"--weights {name}" for name in _engine.WeightFormat.__members__ if name != "bf16"]
        raise InputError(f"{' or '.join(flags)} is required")
    with StopRequests(), ProgressReport() as report:
        source = ModelSource(model, options)
        if source.adapter is not None:
            raise InputError(
                "an adapter cannot be quantised\n  Run `headrace merge` first, or quantise its "
                "model and give --adapter later."
            )
        check_written_paths(source, options)
        files = side_files(source, "bf16", source.codec(options.chat_template))
        source.fetch_weights()
        job = _engine.Conversion(
            source.folder, out, options.ram, partial(report.show, "quantising")
        )
        kind = getattr(_engine.WeightFormat, options.weights)
        sizes = json.loads(_engine.quantise_model(job, kind, files, options.threads))
        before, after = (_engine.format_size(sizes[key]) for key in ("source_bytes", "bytes"))
        each = sizes["bytes"] / sizes["parameters"]
        report.line("saved", f"{out}: {after} from {before}, {each:.2f} bytes a weight")
    return {"model": str(out), **sizes}
