"""The model that --draft names."""

from pathlib import Path

from headrace.errors import InputError
from headrace.hub import ADAPTER_CONFIG, ModelSource, find_folder
from headrace.options.inference import Engine
from headrace.paths import check_is_not_written
from headrace.text.tokenizer_files import TokenizerFiles

# Models of one family differ in a few added tokens.
_LEAST_SHARED = 0.95


def find_draft(source: ModelSource, options: Engine, with_weights: bool = True) -> Path | None:
    """Its folder, or without weights its config."""
    if not options.draft or options.speculate not in ("auto", "mtp"):
        return None
    try:
        folder = find_folder(options.draft, with_weights=False)
    except InputError as error:
        raise InputError(f"--draft: {error}") from None
    if (folder / ADAPTER_CONFIG).exists():
        raise InputError(f"--draft: {options.draft} has an adapter\n  Use `headrace merge` first.")
    check_is_not_written("the draft model", folder, options)
    _check_tokens(options.draft, TokenizerFiles(folder), TokenizerFiles(source.text_folder))
    return find_folder(options.draft) if with_weights else folder / "config.json"


def _check_tokens(name: str, own: TokenizerFiles, target: TokenizerFiles) -> None:
    paths = (own.path, target.path)
    if not all(map(Path.exists, paths)) or paths[0].read_bytes() == paths[1].read_bytes():
        return
    tokenizers = (own.load(), target.load())
    count = min(tokenizer.get_vocab_size() for tokenizer in tokenizers)
    ids = range(0, count, count // 1000 + 1)
    shared = sum(tokenizers[0].id_to_token(i) == tokenizers[1].id_to_token(i) for i in ids)
    if shared < _LEAST_SHARED * len(ids):
        raise InputError(
            f"--draft: {name} has another tokenizer than the model, so its guesses would all fail\n"
            "  Give a smaller model of the same family."
        )
