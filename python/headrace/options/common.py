"""The groups that commands of every kind share."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from headrace._engine import WeightFormat
from headrace.options.declaring import (
    File,
    Option,
    Options,
    Parsed,
    PathLike,
    Size,
    choice,
    option,
    switch,
)
from headrace.options.values import (
    as_adapters,
    as_columns,
    as_encoding,
    as_key,
    as_model,
    as_number,
    as_path,
    as_paths,
    as_size,
    as_size_or_zero,
    as_word,
)

COUNT = as_number(int, 1)
Paths = Parsed[PathLike | Sequence[PathLike] | None, list[Path] | None]
Adapters = Parsed[
    PathLike | Sequence[PathLike] | Mapping[str, PathLike] | None, dict[str, str] | None
]


class Common(Options):
    """Every command takes these. They are caps and places, so none changes a result."""

    ram: Size[int | None] = option(
        None,
        as_size,
        "SIZE",
        "cap on the memory of the whole process (default: most of what is free)",
    )
    vram: Size[int | None] = option(
        None, as_size, "SIZE", "cap on what it takes of the GPU (default: 90% of what is free)"
    )
    disk: File = option(
        None,
        as_path,
        "DIR",
        "where scratch files go (default: RUN, or the user's cache)",
        is_written=True,
    )
    disk_size: Size[int | None] = option(
        None, as_size_or_zero, "SIZE", "cap on the tensors kept there"
    )
    device: Option[str] = option("auto", as_word, "auto|cpu|cuda[:N]", "where to compute")
    threads: Option[int | None] = option(
        None, as_number(int, 1, 1024), "N", "compute threads (default: one for each core)"
    )
    json: Option[bool] = switch("print the result as JSON")
    config: File = option(None, as_path, "FILE", "YAML with any of these options; flags win")


class ModelArgument(Options, kw_only=False):
    model: Parsed[PathLike | None, str | None] = option(
        None, as_model, "MODEL", "a Hugging Face folder or Hub id"
    )


class DataArgument(ModelArgument, kw_only=False):
    data: Paths = option(
        None,
        as_paths,
        "DATA",
        "JSONL, JSON, CSV, TSV, Parquet, .xlsx or .txt files, folders of them, or Hub data sets",
        repeats=True,
    )


class Out(Options):
    out: File = option(None, as_path, "PATH", "where to write", is_written=True)


class Seed(Options):
    seed: Option[int | None] = option(
        None, as_number(int, 0, 2**53), "N", "decides all that is random (default: 0 in training)"
    )


class Trace(Options):
    trace: File = option(None, as_path, "FILE", "write a timeline for Perfetto", is_written=True)


class Source(Common):
    """How MODEL is read."""

    revision: Option[str | None] = option(
        None, as_key, "REV", "the branch, tag or commit of MODEL on the Hub (default: main)"
    )


class Adapted(Source):
    adapter: Adapters = option(
        None,
        as_adapters,
        "[NAME=]DIR",
        "a PEFT adapter to apply, or to train on. A server takes several",
        repeats=True,
    )


class Template(Options):
    chat_template: File = option(
        None, as_path, "FILE", "a Jinja chat template in place of the model's"
    )


class Images(Options):
    max_image_pixels: Option[int | None] = option(
        None, COUNT, "N", "the most pixels that an image is scaled to (default: the model's)"
    )
    split_images: Option[str | None] = choice(
        ["on", "off"], "show tiles beside the whole image (default: the model's)", has_default=False
    )


class Chats(Images, Template):
    system: Option[str | None] = option(
        None, as_word, "TEXT", "a system message, for chats that have none"
    )


class Context(Options):
    max_length: Option[int | None] = option(
        None,
        as_number(int, 2),
        "N",
        "the most tokens of an example, or of a prompt and its answer (default: the context)",
    )


class Precision(Options):
    precision: Option[str] = choice(
        ["bf16", "fp32"], "of weights, activations, the KV cache and the export"
    )


class Weights(Options):
    weights: Option[str | None] = choice(
        list(WeightFormat.__members__),
        "of the model's matrices, frozen if quantised (default: as its files have them)",
        has_default=False,
    )


class Computing(Adapted, Context, Precision, Weights, Trace):
    """For running a language model, to train it or to ask it."""

    micro_batch_tokens: Option[int | None] = option(
        None, COUNT, "N", "tokens that pass through a stage at once (default: planned)"
    )


class Files(Common):
    """How the user's data files are read."""

    encoding: Option[str] = option(
        "utf-8", as_encoding, "NAME", "of data files that have no byte-order mark, such as cp1252"
    )


class Rows(Files, Context):
    columns: Parsed[str | Mapping[str, str | None] | None, dict[str, str] | None] = option(
        None, as_columns, "MAP", "the data's own names, as in prompt=Frage,completion=Antwort"
    )


class ChatRows(Chats, Rows):
    """For rows that become token ids."""


class Show(Options):
    show: Option[int] = option(3, as_number(int, 0), "N", "examples to show")
