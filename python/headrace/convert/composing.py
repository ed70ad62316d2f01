"""`headrace.compose`"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.convert.merging import own_precision
from headrace.convert.side_files import side_files
from headrace.errors import InputError
from headrace.files import read_object, read_text
from headrace.hub import ModelSource, find_folder
from headrace.options.converting import ComposeOptions
from headrace.options.declaring import takes
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests


def _preprocessor_of(encoder: Path) -> str:
    """The SigLIP of a vision-language model sees each image whole, as it does alone."""
    config = read_object(encoder / "config.json")
    if config.get("model_type") == "siglip" or not isinstance(config.get("vision_config"), dict):
        return read_text(encoder / "preprocessor_config.json")
    size = dict.fromkeys(("height", "width"), config["vision_config"].get("image_size", 224))
    return json.dumps({"image_processor_type": "SiglipImageProcessor", "size": size})


@takes(ComposeOptions)
def compose(options: ComposeOptions) -> dict[str, Any]:
    """Writes `llm` to `out` with encoders before it, each joined by a new, untrained projector.

    Returns what `--json` prints.
    """
    llm, out = options.need("llm"), options.need("out")
    audio, image = _engine.Modality.audio, _engine.Modality.image
    names = {audio: options.audio_encoder, image: options.image_encoder}
    if not any(names.values()):
        raise InputError("--audio-encoder or --image-encoder is required")
    with StopRequests(), ProgressReport() as report:
        source = ModelSource(llm, options)
        source.need("generate")
        if source.adapter is not None:
            raise InputError(f"--llm: {llm} is an adapter\n  Run `headrace merge` first.")
        for modality in filter(names.get, source.shape.encoders):
            raise InputError(f"--{modality.name}-encoder: {llm} has such an encoder already")
        check_written_paths(source, options)
        encoders = {modality: find_folder(name) for modality, name in names.items() if name}
        if any(out.resolve().is_relative_to(folder.resolve()) for folder in encoders.values()):
            raise InputError(f"--out: {out} is in an encoder's folder, which is never written")
        files = side_files(source, own_precision(source), source.codec(options.chat_template))
        if image in encoders:
            files["preprocessor_config.json"] = _preprocessor_of(encoders[image]).encode()
            files.pop("processor_config.json", None)  # Its image processor would win.
        source.fetch_weights()
        job = _engine.Conversion(source.folder, out, options.ram, partial(report.show, "composing"))
        layers, seed = options.projector_layers, options.seed or 0
        summary = json.loads(_engine.compose_model(job, encoders, layers, seed, files))
        report.line("saved", str(out))
    return {"model": str(out), **summary}
