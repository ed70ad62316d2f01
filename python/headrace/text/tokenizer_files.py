"""A tokenizer from all of its files, as Transformers makes it, and the files of an export.

tokenizer.json says how text is split. Of tokenizer_config.json, all that Transformers reads and
that changes ids is followed or refused here. Its other keys are for padding, cutting and decoding,
or unknown there too. Beside a tokenizer.json, it ignores add_bos_token and add_eos_token.
"""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.errors import InputError
from headrace.files import read_model_config, read_object

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CONFIG = "tokenizer_config.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_REFUSED = ("split_special_tokens", "do_lower_case")
# Transformers builds any other class from its own rules, which tokenizer.json may not share.
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "tokenizer.json"

    @cached_property
    def settings(self) -> dict[str, Any]:
        stated = read_object(self.folder / _CONFIG)
        older = read_object(self.folder / "special_tokens_map.json")
        return older | stated if "added_tokens_decoder" in stated else stated | older

    @property
    def _class(self) -> str:
        return str(self.settings.get("tokenizer_class")).removesuffix("Fast")

    @property
    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and so on."""
        extra = self.settings.get("extra_special_tokens")
        stated = (extra if isinstance(extra, dict) else {}) | self.settings
        named = {name: _content(v) for name, v in stated.items() if name.endswith("_token")}
        return {name: token for name, token in named.items() if isinstance(token, str)}

    def load(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        if not self.path.exists():
            raise InputError(
                f"text needs a tokenizer, but {self.folder} has no tokenizer.json\n"
                "  Transformers writes it: "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(MODEL)"
            )
        for key in filter(self.settings.get, _REFUSED):
            raise InputError(f"{self.folder / _CONFIG}: {key} is not supported")
        try:
            tokenizer = Tokenizer.from_str(self.path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises plain Exceptions.
            raise InputError(f"{self.path}: cannot be read: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if self._is_rebuilt:
            self._rebuild(tokenizer)
        try:
            self._add_tokens(tokenizer)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{self.folder / _CONFIG}: a token is malformed: {error}") from None
        return tokenizer

    @property
    def _is_rebuilt(self) -> bool:
        """Whether the settings may overrule tokenizer.json on spaces or words."""
        if self._class != "LlamaTokenizer":
            has_class = "tokenizer_class" in self.settings and self._class not in _PLAIN_CLASSES
            is_spaced = has_class and self.settings.get("add_prefix_space")
            return bool(is_spaced or self.settings.get("fix_mistral_regex"))
        kind = read_model_config(self.folder / "config.json").get("model_type")
        return kind not in ("mistral", "mixtral")

    def _rebuild(self, tokenizer: "Tokenizer") -> None:
        from tokenizers import decoders, pre_tokenizers

        first: Any = tokenizer.pre_tokenizer
        steps = list(first) if type(first).__name__ == "Sequence" else [first]
        is_spaced = self.settings.get("add_prefix_space")
        if self.settings.get("fix_mistral_regex") and not (
            first and b"{Lu}" in first.__getstate__()
        ):
            raise InputError(
                f"{self.folder / _CONFIG}: fix_mistral_regex is not supported\n"
                "  Save the tokenizer again with Transformers, which writes it into tokenizer.json."
            )
        if isinstance(steps[-1], pre_tokenizers.ByteLevel):
            if is_spaced and self._class in ("GPT2Tokenizer", "Qwen2Tokenizer"):
                steps[-1].add_prefix_space = True
        elif self._class == "LlamaTokenizer":
            # tokenizer.json may put a space after each special token, which `legacy` alone keeps.
            scheme = "always" if self.settings.get("legacy") else "first"
            scheme = "never" if is_spaced is False else scheme
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
            joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            stripping = [] if is_spaced is False else [decoders.Strip(" ", 1)]
            tokenizer.decoder = decoders.Sequence(joining + stripping)

    def _add_tokens(self, tokenizer: "Tokenizer") -> None:
        from tokenizers import AddedToken

        extra = self.settings.get("extra_special_tokens")
        extra = extra or self.settings.get("additional_special_tokens") or []
        special = [
            *self.named_tokens.values(),
            *map(_content, extra if type(extra) is list else []),
        ]
        known = tokenizer.get_added_tokens_decoder()
        declared = self.settings.get("added_tokens_decoder")
        if declared is None:
            declared = {
                number: {"content": text, "special": text in special}
                for text, number in read_object(self.folder / "added_tokens.json").items()
                if number not in known
            }
        for number, stated in sorted((int(key), token) for key, token in declared.items()):
            token = AddedToken(stated["content"], **{k: stated[k] for k in _FLAGS if k in stated})
            if repr(known.get(number)) == repr(token):
                continue
            token.special = token.special or token.content in special
            tokenizer.add_tokens([token])
            if (actual := tokenizer.token_to_id(token.content)) != number:
                raise InputError(
                    f"{self.folder / _CONFIG}: {token.content} is listed as the token {number}, "
                    f"but with tokenizer.json it is {actual}"
                )
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens([text for text in special if text and text not in added])

    def for_export(self, named_tokens: Callable[[], dict[str, str]]) -> dict[str, Any]:
        """The files that must differ from the source's, so that Transformers gives our ids.

        `named_tokens` stand in for the defaults of the class that is given up.
        """
        if not self.path.exists() or self._class in _PLAIN_CLASSES:
            return {}
        usual: dict[str, Any] = {"model_input_names": ["input_ids", "attention_mask"]}
        if self._class in ("LlamaTokenizer", "GemmaTokenizer"):
            usual["padding_side"] = "left"
        if "eos_token" not in self.settings:
            usual |= named_tokens()
        settings = usual | read_object(self.folder / _CONFIG)
        files = {_CONFIG: settings | {"tokenizer_class": "PreTrainedTokenizerFast"}}
        if self._is_rebuilt:
            files["tokenizer.json"] = json.loads(self.load().to_str())
        return files
