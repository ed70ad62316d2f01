"""From the flags of adapters to the engine's options."""

from collections.abc import Callable
from pathlib import Path

from headrace import _engine
from headrace.engine_options import training_options
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.options.common import Adapted
from headrace.options.declaring import PathLike
from headrace.options.training import TrainOptions
from headrace.text.codec import Codec

UNLEARNED_END = (
    "this model does not end its answers with the chat template's end token, and an adapter "
    "may be unable to teach it\n  Give --lora-tokens template."
)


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
    source = ModelSource(model, config_will_do, check_config)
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
    for word in words:
        if word == "template":
            ids.update(_template_ids(codec))
        elif word.isdecimal() and len(word) < 10:
            ids.add(int(word))
        elif (number := codec.tokenizer.token_to_id(word)) is not None:
            ids.add(number)
        else:
            raise InputError(f"--lora-tokens: {word} is not one token of this model's tokenizer")
    return sorted(ids)


def run_options(source: ModelSource, options: TrainOptions, codec: Codec) -> _engine.RunOptions:
    """All but the model."""
    adapts = bool(options.lora or source.adapter)
    options.only_with(adapts, "--lora", "lora_alpha lora_dropout lora_modules lora_tokens")
    run = training_options(options, adapts)
    lora = run.lora
    lora.stored, lora.base_name = source.adapter, source.lasting_name
    lora.rank, lora.alpha, lora.dropout = options.lora, options.lora_alpha, options.lora_dropout
    lora.modules = [] if options.lora_modules == ["all-linear"] else options.lora_modules or []
    lora.tokens = _token_ids(options.lora_tokens or [], codec)
    return run
