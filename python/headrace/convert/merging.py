"""`headrace.merge`"""

from functools import partial
from typing import Any

from headrace import _engine
from headrace.adapters import source_of
from headrace.convert.side_files import DTYPES, side_files
from headrace.errors import InputError
from headrace.files import read_model_config
from headrace.hub import ModelSource
from headrace.options.converting import MergeOptions
from headrace.options.declaring import takes
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests


def own_precision(source: ModelSource) -> str:
    """The type that config.json gives the model's weights."""
    config = read_model_config(source.config)
    stated = config.get("dtype") or config.get("torch_dtype")
    return next((name for name, dtype in DTYPES.items() if dtype == stated), "bf16")


@takes(MergeOptions)
def merge(options: MergeOptions) -> dict[str, Any]:
    """Writes `model` with a PEFT adapter merged in to `out`. Returns what `--json` prints.

    An adapter that names its model may be given alone.
    """
    model, out = options.need("model"), options.need("out")
    with StopRequests(), ProgressReport() as report:
        source = source_of(model, options)
        if source.adapter is None:
            raise InputError(f"ADAPTER is required, as {source.name} is a whole model")
        check_written_paths(source, options)
        precision = options.precision or own_precision(source)
        files = side_files(source, precision, source.codec(options.chat_template))
        source.fetch_weights()
        job = _engine.Conversion(source.folder, out, options.ram, partial(report.show, "merging"))
        kind = getattr(_engine.Precision, precision)
        _engine.merge_adapter(job, source.adapter, kind, files, options.threads)
        report.line("saved", str(out))
    return {"model": str(out)}
