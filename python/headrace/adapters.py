"""From the flags of adapters to the engine's options."""

from collections.abc import Callable
from pathlib import Path

from headrace import _engine
from headrace.convert.side_files import new_end_ids
from headrace.engine_options import training_options
from headrace.errors import InputError
from headrace.files import read_object
from headrace.hub import ADAPTER_CONFIG, ModelSource
from headrace.options.common import Adapted
from headrace.options.declaring import PathLike
from headrace.options.training import TrainOptions
from headrace.report.progress import ProgressReport
from headrace.text.codec import Codec

TOKENS_KEY = "trainable_token_indices"


def check_one_adapter(options: Adapted) -> None:
    if len(options.adapter or {}) > 1:
        raise InputError("--adapter: only `serve` takes several")


def check_is_whole(source: ModelSource) -> None:
    if source.adapter:
        raise InputError(f"{source.name} is an adapter already, and --adapter names another")


def source_of(
    model: PathLike,
    options: Adapted,
    config_will_do: bool = False,
    check_config: Callable[[Path], None] | None = None,
) -> ModelSource:
    """With its one adapter, if it has any."""
    check_one_adapter(options)
    source = ModelSource(model, options, config_will_do, check_config)
    for name in (options.adapter or {}).values():
        check_is_whole(source)
        source = source.with_adapter(name)
    return source


def _template_ids(codec: Codec) -> list[int]:
    """The tokenizer's added tokens that the chat template can write."""
    template = codec.template(with_tools=False)
    turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
    text = template.source + codec.template(with_tools=True).source + template.render(turns)
    added = codec.tokenizer.get_added_tokens_decoder().items()
    return [number for number, token in added if token.content.strip() and token.content in text]


def _token_ids(words: list[str], codec: Codec) -> list[int]:
    ids: set[int] = set()
    for word in words if words != ["none"] else []:
        if word == "template":
            ids.update(_template_ids(codec))
        elif word.isdecimal() and len(word) < 10:
            ids.add(int(word))
        elif (number := codec.tokenizer.token_to_id(word)) is not None:
            ids.add(number)
        else:
            raise InputError(f"--lora-tokens: {word} is not one token of this model's tokenizer")
    return sorted(ids)


def _treatments(options: TrainOptions, adapts: bool) -> dict[str, _engine.Treatment]:
    """Of the parts that --tune lists."""
    kinds = {"full": _engine.Treatment.trained, "lora": _engine.Treatment.adapted}
    ways = {}
    for part, _, way in (word.partition(":") for word in options.tune or []):
        if way == "lora" and not adapts:
            raise InputError(f"--tune {part}:lora needs --lora")
        if (part, way, adapts) == ("llm", "full", True):
            raise InputError("--tune llm:full makes a whole model, so it takes no adapter")
        ways[part] = way or ("lora" if adapts and part != "projector" else "full")
    if ways and options.lora and "lora" not in ways.values():
        raise InputError("--lora has nothing to adapt\n  Add llm or encoder to --tune.")
    return {part: kinds[way] for part, way in ways.items()}


def run_options(
    source: ModelSource, options: TrainOptions, codec: Codec
) -> _engine.TrainingOptions:
    """All but the model."""
    adapts = bool(options.lora or source.adapter)
    options.only_with(adapts, "--lora", "lora_alpha lora_dropout lora_modules lora_tokens")
    run = training_options(options, adapts)
    if listed := _treatments(options, adapts):
        options.only_with("llm" in listed, "llm in --tune", "lora_tokens")
        parts = ("encoder", "projector", "llm")
        run.tuning = _engine.Tuning(*(listed.get(p, _engine.Treatment.frozen) for p in parts))
    lora = run.lora
    lora.stored = source.adapter
    lora.base_name, lora.base_revision = source.lasting_name, source.commit
    lora.rank, lora.alpha, lora.dropout = options.lora, options.lora_alpha, options.lora_dropout
    lora.modules = [] if options.lora_modules == ["all-linear"] else options.lora_modules or []
    lora.tokens = _token_ids(options.lora_tokens or [], codec)
    return run


def teach_turn_ends(
    run: _engine.TrainingRun | _engine.DryRun,
    source: ModelSource,
    options: TrainOptions,
    codec: Codec,
    report: ProgressReport,
) -> None:
    """The default of --lora-tokens, for after the data is read.

    A base model has never written its template's end token, and an adapter on the layers alone
    may be unable to teach it that.
    """
    is_frozen = options.tune and not any(word.startswith("llm") for word in options.tune)
    if options.lora_tokens or is_frozen or not (options.lora or source.adapter):
        return
    has_tokens = source.adapter and read_object(source.adapter / ADAPTER_CONFIG).get(TOKENS_KEY)
    if has_tokens or not (ends := new_end_ids(source, codec)):
        return
    ids = sorted(n for n in {*ends, *_template_ids(codec)} if n < source.shape.vocabulary)
    run.adapt_tokens(ids)
    report.line(
        "note",
        f"this model does not end its turns with {codec.tokenizer.id_to_token(ends[0])} yet, so "
        f"the adapter also trains the chat template's {len(ids)} tokens (--lora-tokens template)",
    )
