"""The options of `export`, `merge`, `quantize` and `compose`."""

from typing import ClassVar

from headrace.errors import InputError
from headrace.options.common import (
    COUNT,
    Adapted,
    Adapters,
    ModelArgument,
    Out,
    Seed,
    Source,
    Template,
    Weights,
)
from headrace.options.declaring import Option, Options, Parsed, PathLike, choice, option, switch
from headrace.options.values import as_adapters, as_model, as_number

Model = Parsed[PathLike | None, str | None]


class RunArgument(Options, kw_only=False):
    run: Model = option(
        None,
        as_model,
        "RUN|MODEL",
        "a run, or one checkpoint of it. With --gguf, also an adapter, a folder or a Hub id",
    )


class Merging(Template):
    precision: Option[str | None] = choice(
        ["bf16", "fp16", "fp32"],
        "of the weights that an adapter is merged into (default: the model's own)",
        has_default=False,
    )


class ExportOptions(Merging, Weights, Adapted, Out, RunArgument, command="export"):
    helps: ClassVar[dict[str, str]] = {
        "out": "the folder or the .gguf file for the model",
        "adapter": "a PEFT adapter to merge into the GGUF",
        "weights": "int8 stands for --gguf-type q8_0",
    }

    step: Option[int | None] = option(None, COUNT, "N", "which checkpoint (default: the last)")
    gguf: Option[bool] = switch("write a GGUF file for llama.cpp, and an Ollama Modelfile")
    gguf_type: Option[str | None] = choice(
        ["bf16", "f16", "q8_0"],
        "of its matrices (default: bf16, or f16 for a model in that type)",
        has_default=False,
    )

    @property
    def writes_gguf(self) -> bool:
        return bool(
            self.gguf or self.gguf_type or (self.out and self.out.suffix.lower() == ".gguf")
        )

    def check(self) -> None:
        self.only_with(
            self.writes_gguf, "--gguf", "adapter chat_template precision weights", is_shared=True
        )
        if self.gguf_type and self.weights:
            raise InputError("--weights and --gguf-type both name the type\n  Give one of them.")


class AdapterArgument(ModelArgument, kw_only=False):
    adapter: Adapters = option(
        None, as_adapters, "ADAPTER", "a PEFT folder or Hub id, unless MODEL is one"
    )


class MergeOptions(Merging, Out, AdapterArgument, Adapted, command="merge"):
    helps: ClassVar[dict[str, str]] = {"out": "the folder for the model"}


class QuantizeOptions(Template, Weights, Source, Out, ModelArgument, command="quantize"):
    helps: ClassVar[dict[str, str]] = {
        "out": "the folder for the model",
        "weights": "int8, fp6 or int4",
    }


class ComposeOptions(Template, Seed, Source, Out, command="compose"):
    helps: ClassVar[dict[str, str]] = {
        "out": "the folder for the model",
        "seed": "of the projectors' first weights (default: 0)",
        "revision": "the branch, tag or commit of --llm on the Hub (default: main)",
    }

    llm: Model = option(None, as_model, "MODEL", "the language model: a folder or a Hub id")
    audio_encoder: Model = option(None, as_model, "MODEL", "a Whisper model, for its encoder")
    image_encoder: Model = option(None, as_model, "MODEL", "a SigLIP or DINOv2 model")
    projector_layers: Option[int] = option(
        4, as_number(int, 0, 64), "N", "Transformer layers of the audio projector"
    )

    def check(self) -> None:
        self.only_with(self.audio_encoder, "--audio-encoder", "projector_layers")
