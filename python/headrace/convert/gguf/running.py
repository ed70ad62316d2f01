"""The steps of an export. All that can refuse comes before any weight is fetched or written."""

import json
import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from headrace import _engine
from headrace.adapters import source_of
from headrace.convert.gguf.destination import Destination
from headrace.convert.gguf.layout import Layout, check_family
from headrace.convert.gguf.modelfile import make_modelfile
from headrace.convert.gguf.vocabulary import add_chat, add_vocabulary
from headrace.convert.gguf.weights import bytes_of, slice_shape, slices, type_of
from headrace.convert.merging import own_precision
from headrace.errors import InputError
from headrace.hub import ADAPTER_CONFIG, ModelSource
from headrace.infer.settings import read_defaults
from headrace.options.converting import ExportOptions
from headrace.options.values import as_path, as_word
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport

_MIB = 2**20
# Ollama's names, and GGUF's.
_SAMPLING = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}


def _find(name: str, step: int | None) -> tuple[str, bool]:
    """Where the config and the tokenizer are, and whether the weights are in a checkpoint."""
    run = as_path(name)
    if not run.is_dir() or any((run / file).exists() for file in ("config.json", ADAPTER_CONFIG)):
        if step:
            raise InputError(f"{name}: this is not a run, so --step has no meaning")
        return name, False
    if (run / "model").is_dir() and not step:
        return str(run / "model"), False
    saved = [*run.glob("files"), *run.glob("step-*/files"), *run.glob("checkpoints/step-*/files")]
    if not saved:
        raise InputError(f"{name}: there is no config.json, finished model or checkpoint here")
    # All of a run's checkpoints have the same files.
    wanted = [files for files in saved if files.parent.name == f"step-{step or 0:08}"]
    return str(max(wanted or saved)), True


def _wanted_type(options: ExportOptions, layout: Layout) -> Type:
    if options.gguf_type:
        return Type[options.gguf_type.upper()]
    if options.weights not in (None, "bf16", "int8"):
        raise InputError(f"--weights: GGUF has no {options.weights}\n  Give --gguf-type.")
    if options.weights == "int8":
        return Type.Q8_0
    return Type.F16 if layout.is_fp16 and not options.weights else Type.BF16


class _Export:
    """Once made, the file's header is written."""

    def __init__(
        self, name: str, source: ModelSource, options: ExportOptions, to: Destination
    ) -> None:
        self.warnings: list[str] = []
        self.layout = layout = Layout(source)
        self.type = _wanted_type(options, layout)
        self.tensors = [(t, type_of(t, self.type, layout)) for t in layout.tensors]
        self.data_bytes = sum(bytes_of(*tensor) for tensor in self.tensors)
        if wide := sum(kind not in (self.type, Type.F32) for _, kind in self.tensors):
            self.warnings.append(f"{wide} matrices keep 16 bits, as 32 does not divide their rows")

        writer = gguf.GGUFWriter(to.unfinished, layout.architecture)
        writer.add_name(as_word(Path(name).resolve().name))
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{self.type.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        layout.describe(writer, self.warnings)
        self.modelfile = self._add_text(writer, source, options, to.model.name)
        for tensor, kind in self.tensors:
            size = bytes_of(tensor, kind)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

    def _add_text(
        self, writer: gguf.GGUFWriter, source: ModelSource, options: ExportOptions, file_name: str
    ) -> str:
        """Returns the Modelfile."""
        codec, size = source.codec(options.chat_template), source.shape.vocabulary
        start = add_vocabulary(
            writer, codec, size, str(source.file("tokenizer.json")), self.warnings
        )
        # As `headrace chat` samples. Left alone, both programs would use defaults of their own.
        usual, end_ids = read_defaults(source, 0)
        sampling = {"temperature": usual.temperature or 0.0}
        sampling["repeat_penalty"] = usual.repetition_penalty or 1.0
        if usual.temperature:
            sampling["top_p"] = 1.0 if usual.top_p is None else usual.top_p
            sampling |= {"top_k": max(usual.top_k or 0, 0), "min_p": usual.min_p or 0.0}
        for key, value in sampling.items():
            getattr(writer, f"add_sampling_{_SAMPLING.get(key, key)}")(value)
        stops = add_chat(writer, codec, end_ids, size)
        stops += filter(None, [usual.stop] if isinstance(usual.stop, str) else usual.stop or ())
        self.warnings += (f"generation_config.json: {fault}" for fault in usual.faults.values())
        if usual.suppress_tokens:
            self.warnings.append("generation_config.json: the file leaves out suppress_tokens")
        template = codec.template(False) if codec.has_template else None
        return make_modelfile(file_name, template, start, stops, sampling, self.warnings)

    def working_bytes(self, is_copied: bool) -> int:
        tensors = self.layout.tensors
        # A slice as it is read, widened, reordered and rounded, beside the one before it.
        own = 8 * _MIB + 32 * max(math.prod(slice_shape(tensor)) for tensor in tensors)
        # The engine's slices grow with a layer's matrices. It refuses by itself if they need more.
        largest = max(math.prod(t.shape[-2:]) for t in tensors if t.name.startswith("blk."))
        return own + (48 * _MIB + min(largest, 256 * _MIB) if is_copied else 0)

    def write_weights(self, folder: Path, path: Path, report: ProgressReport) -> None:
        found, done = _engine.find_tensors(self.layout.model, folder), 0
        with path.open("ab") as file:
            for tensor, kind in self.tensors:
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                for data in slices(tensor, kind, found):
                    done += file.write(data)
                    report.show("converting", done / self.data_bytes)
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def export_gguf(
    options: ExportOptions, name: str, out: Path, report: ProgressReport
) -> dict[str, Any]:
    to = Destination(out)
    place, is_checkpoint = _find(name, options.step)
    source = source_of(place, options, check_config=check_family)
    options.only_with(source.adapter, "an adapter to merge", "precision", is_shared=True)
    check_written_paths(source, options)
    result: dict[str, Any] = {"warnings": []}
    with to.claimed():
        export = _Export(name, source, options, to)
        # The engine writes an unfinished or a merged model out first.
        is_copied = bool(is_checkpoint or source.adapter)
        _engine.check_ram(export.working_bytes(is_copied), options.ram)
        precision = options.precision or own_precision(source)
        if not options.precision and (precision, export.type) == ("bf16", Type.F16):
            precision = "fp16"  # The file has three more bits for the adapter's changes.
        copy_bytes = source.shape.parameters * (4 if precision == "fp32" else 2)
        to.check(export.modelfile, export.data_bytes + copy_bytes * is_copied)

        if is_checkpoint:
            show = partial(report.show, "exporting")
            job = _engine.Conversion(as_path(name), to.scratch / "checkpoint", options.ram, show)
            result = json.loads(_engine.export_checkpoint(job, options.step))
            source = source_of(result["model"], options)
            # The files that were read may be damaged, or removed by the run in the meantime.
            if result["warnings"] or not os.path.lexists(place):
                export = _Export(name, source, options, to)
        source.fetch_weights()
        folder = to.scratch / "merged" if source.adapter else source.folder
        if source.adapter:
            show, kind = partial(report.show, "merging"), getattr(_engine.Precision, precision)
            job = _engine.Conversion(source.folder, folder, options.ram, show)
            threads = options.threads or min(_engine.usable_cores(), 4)
            _engine.merge_adapter(job, source.adapter, kind, {}, threads)
        export.write_weights(folder, to.unfinished, report)
        to.commit(export.modelfile)
    return result | {
        "model": str(to.model),
        "modelfile": str(to.modelfile),
        "type": export.type.name.lower(),
        "bytes": to.model.stat().st_size,
        "peak_ram_bytes": _engine.peak_resident_bytes(),
        "warnings": result["warnings"] + export.warnings,
    }
