"""What a sentence-transformers folder says: how texts become token ids, and those one vector."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from headrace._engine import ModelShape, Pooling
from headrace.errors import InputError, SettingError
from headrace.files import is_unicode, read_object, read_text
from headrace.text.messages import show

_MODES = {"mean": Pooling.mean, "cls": Pooling.cls, "max": Pooling.max, "lasttoken": Pooling.last}
_OLDER_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
# Keys that would change a vector, with the values at which they do not.
_NEUTRAL = dict.fromkeys(
    """processing_kwargs query_length document_length query_expansion model_args tokenizer_args
    config_args truncate_dim""".split(),  # noqa: SIM905
    "",
)
_NEUTRAL |= {"transformer_task": "feature-extraction", "model_type": "SentenceTransformer"}
# Far above what real text has. A longer text is too long, and is not tokenised whole.
_CHARACTERS_PER_TOKEN = 64


def _modules(path: Path) -> list[tuple[str, Path]]:
    """As in sentence-transformers, a model that lists none gets the mean of its tokens."""
    if not path.exists():
        return []
    try:
        listed = json.loads(read_text(path))
        modules = [(each["type"].rpartition(".")[2], path.parent / each["path"]) for each in listed]
        is_foreign = any(not each["type"].startswith("sentence_transformers.") for each in listed)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path}: expected a list of modules, with a type and a path") from None
    kinds = [kind for kind, _ in modules]
    is_known = kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
    if is_foreign or not is_known or modules[0][1] != path.parent:
        raise InputError(
            f"{path}: {show([each['type'] for each in listed if is_foreign] or kinds)} is not "
            "supported\n  Supported: a Transformer in this folder, Pooling, and maybe Normalize."
        )
    return modules


def _pooling(path: Path, stated: dict[str, Any]) -> Pooling:
    older = [key[13:] for key, is_on in stated.items() if key[:13] == "pooling_mode_" and is_on]
    modes = stated.get("pooling_mode") or [_OLDER_MODES.get(mode, mode) for mode in older] or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        known = ", ".join(_MODES)
        raise InputError(f"{path}: the pooling {show(mode)} is not supported\n  Known: {known}.")
    return _MODES[mode]


def _tokenizer(folder: Path, settings: dict[str, Any], lowers: bool) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path := folder / "tokenizer.json"))
    except Exception as error:  # The library raises plain Exceptions.
        raise InputError(f"{path}: cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    steps: Any = tokenizer.normalizer
    # As in Transformers, these settings overrule tokenizer.json.
    if isinstance(steps, normalizers.BertNormalizer):
        own = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}
        for key, name in (own | {"strip_accents": "strip_accents"}).items():
            if isinstance(settings.get(key), bool):
                setattr(steps, name, settings[key])
    if lowers:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [steps])]
        )
    return tokenizer


class SentenceFolder:
    """Any thread may use it."""

    def __init__(self, folder: Path, shape: ModelShape, max_tokens: int | None) -> None:
        names = ("sentence_bert_config.json", "config_sentence_transformers.json")
        network, whole = configs = [read_object(folder / name) for name in names]
        for name, stated in zip(names, configs, strict=True):
            for key in (key for key, own in _NEUTRAL.items() if (stated.get(key) or own) != own):
                raise InputError(f"{folder / name}: {key} is not supported")
        modules = _modules(folder / "modules.json")
        path = modules[1][1] / "config.json" if modules else folder
        pooling = read_object(path) if modules else {}
        if modules and not pooling:
            raise InputError(f"{path}: no such file, though modules.json names it")
        self.pooling, self.normalises = _pooling(path, pooling), len(modules) == 3
        self._pools_prompts = pooling.get("include_prompt", True)
        prompts = whole.get("prompts")
        self._prompts = (
            {k: str(v or "") for k, v in prompts.items()} if type(prompts) is dict else {}
        )
        self._usual_prompt = str(whole.get("default_prompt_name") or "")
        self._prompt(None)
        settings = read_object(folder / "tokenizer_config.json")
        self._tokenizer = _tokenizer(folder, settings, bool(network.get("do_lower_case")))
        self._vocabulary = shape.vocabulary
        stated_tokens = network.get("max_seq_length") or settings.get("model_max_length")
        usual = stated_tokens if type(stated_tokens) is int else shape.max_positions
        self.max_tokens = max_tokens or max(min(usual, shape.max_positions), 2)

    def _prompt(self, name: str | None) -> str:
        name = self._usual_prompt if name is None else name
        if name and name not in self._prompts:
            known = ", ".join(self._prompts) or "none"
            message = f"prompt_name: this model has no prompt {show(name)}. It has: {known}"
            raise SettingError(message, "prompt_name")
        if (prompt := self._prompts.get(name, "")) and not self._pools_prompts:
            raise InputError("a pooling whose include_prompt is false is not supported")
        return prompt

    def ids_of(self, text: str | list[int], prompt_name: str | None, truncates: bool) -> list[int]:
        """Token ids are taken as they are, with no prompt and no special tokens."""
        if not text:
            raise SettingError("it is empty")
        most_characters, room = _CHARACTERS_PER_TOKEN * self.max_tokens, self.max_tokens
        if isinstance(text, str):
            if not is_unicode(text):
                raise SettingError("it has half of a surrogate pair, which is no character")
            whole = self._prompt(prompt_name) + text[:most_characters]
            encoding = self._tokenizer.encode(whole, add_special_tokens=False)
            room -= self._tokenizer.num_special_tokens_to_add(False)
            is_long = len(encoding) > room or len(text) > most_characters
            encoding.truncate(max(room, 0))
            ids = list(self._tokenizer.post_process(encoding).ids)
        elif prompt_name:
            raise SettingError("prompt_name is for texts, not for token ids")
        else:
            ids, is_long = text[:room], len(text) > room
        if is_long and not truncates:
            cause = f"it is longer than the maximum context length of {self.max_tokens} tokens"
            hint = "Split it, or give truncate as true to keep its start."
            raise SettingError(f"{cause}\n  {hint}", None, "context_length_exceeded")
        if max(ids, default=self._vocabulary) >= self._vocabulary:
            raise SettingError("it has no tokens, or one that is outside the vocabulary")
        return ids
