"""`headrace.quantize`"""

import json
from typing import Any

from headrace import _engine
from headrace.adapters import source_of
from headrace.errors import InputError
from headrace.options import Options, PathLike, make_options
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport
from headrace.side_files import side_files
from headrace.signals import StopRequests


def quantize(model: PathLike, **options: Any) -> dict[str, Any]:
    """Writes `model` to `out` with its matrices as `weights`. Returns what `--json` prints."""
    parsed = make_options(options | {"model": model})
    return quantize_with(parsed, parsed.need("model"))


def quantize_with(options: Options, model: PathLike) -> dict[str, Any]:
    if options.out is None:
        raise InputError("--out is required: it names the folder for the model")
    if options.weights not in ("int8", "fp6"):
        raise InputError("--weights int8 or --weights fp6 is required")
    with StopRequests(), ProgressReport() as report:
        source = source_of(model, options)
        if source.adapter is not None:
            raise InputError(
                "an adapter cannot be quantised\n  Run `headrace merge` first, or quantise its "
                "model and give --adapter later."
            )
        check_written_paths(source, options)
        files = side_files(source, "bf16", source.codec(options.chat_template))
        source.fetch_weights()
        sizes: dict[str, Any] = json.loads(
            _engine.quantise_model(
                source.folder,
                options.out,
                getattr(_engine.WeightFormat, options.weights),
                files,
                options.ram,
                options.threads,
                lambda done: report.show("quantising", done),
            )
        )
        before, after = (_engine.format_size(sizes[key]) for key in ("source_bytes", "bytes"))
        each = sizes["bytes"] / sizes["parameters"]
        report.line("saved", f"{options.out}: {after} from {before}, {each:.2f} bytes a weight")
    return {"model": str(options.out), **sizes}
