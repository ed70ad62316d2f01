"""From a tokenizer to the one of llama.cpp's that gives the same ids."""

import json
import re
from contextlib import suppress
from typing import Any

from gguf import GGUFWriter, TokenType

from headrace.convert.gguf.layout import CONVERTER
from headrace.errors import InputError
from headrace.text import markers
from headrace.text.codec import Codec

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A name stands for how text is split, and for whether a word that is a token skips the merges.
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "dbrx",
    ((_TEKKEN, "bytes"), True): "tekken",
}
# When SentencePiece's steps put a space before a text: also after added tokens, or not at all.
_SPACES = {("prepend", "spaces"): "each", ("spaces",): "never"}
_SPACES |= {(scheme,): scheme for scheme in ("always", "first", "never")}
# llama.cpp calls a file faulty unless these are control tokens.
_INFILL = re.compile(r"<\|(fim_\w+|repo_name|file_sep)\|>")


def _steps(step: dict[str, Any] | None) -> tuple[str, ...]:
    """A short name for each step of a normaliser or a pre-tokenizer."""
    match step:
        case None | {"type": "Replace", "pattern": {"String": markers.PLAIN}}:
            return ()
        case {"normalizers": steps} | {"pretokenizers": steps}:
            return tuple(name for inner in steps for name in _steps(inner))
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ("words" if step["use_regex"] else "bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"type": "Prepend", "prepend": "▁"}:
            return ("prepend",)
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ("spaces",)
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return (step["prepend_scheme"],)
    return (step["type"],)


def _chat_opening(codec: Codec) -> int | None:
    """The first token of a chat. Where chats and plain text need other flags, chats win."""
    with suppress(InputError, IndexError):
        if codec.has_template:
            text = codec.template(False).render([{"role": "user", "content": "a"}])
            return int(codec.tokenizer.encode(text).ids[0])
    return None


def add_vocabulary(
    writer: GGUFWriter, codec: Codec, size: int, origin: str, warnings: list[str]
) -> str:
    """`size` is the embedding's. Returns the text of the start token, if llama.cpp adds that."""
    stated = json.loads(codec.tokenizer.to_str())
    model, added = stated["model"], stated["added_tokens"]
    steps = _steps(stated["normalizer"]) + _steps(stated["pre_tokenizer"])
    composes = steps[:1] == (
        "NFC",
    )  # llama.cpp leaves this out, and most text is composed already.
    pre = _PRE_TOKENIZERS.get((steps[composes:], model.get("ignore_merges")))
    spaces = _SPACES.get(steps) if model.get("byte_fallback") else None
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if not model.get("merges") or affixed or not (pre or spaces):
        raise InputError(
            f"{origin}: --gguf knows no tokenizer of llama.cpp that splits text as this one does\n"
            f"  It knows SentencePiece's BPE, {', '.join(_PRE_TOKENIZERS.values())}.\n  {CONVERTER}"
        )
    ids = model["vocab"] | {token["content"]: token["id"] for token in added}
    if (last := max(ids.values())) >= size:
        raise InputError(
            f"{origin}: it has a token {last:,}, but the model's vocab_size is {size:,}"
        )

    # Rows without a token pad the embedding.
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    for text, number in ids.items():
        is_byte = spaces and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[number], kinds[number] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token in added:
        is_control = token["special"] or _INFILL.fullmatch(token["content"])
        kinds[token["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    loose = ["lstrip", "rstrip", "single_word", *["normalized"] * (spaces == "each")]
    if odd := [token["content"] for token in added if any(map(token.get, loose))]:
        warnings.append(f"llama.cpp treats spaces otherwise around {', '.join(odd[:3])}")

    opening = _chat_opening(codec)
    if pre:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_bool("tokenizer.ggml.clean_spaces", False)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    else:
        # It merges the pair whose token has the best score, so a score is minus a merge's rank.
        scores = [-1e9] * size
        for rank, pair in reversed(list(enumerate(model["merges"]))):
            scores[ids["".join(pair)]] = -float(rank)
        if (unknown := ids.get(model["unk_token"])) is not None:
            kinds[unknown] = TokenType.UNKNOWN
            writer.add_unk_token_id(unknown)
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(scores)
        unspaced = spaces == "first" and any(token["id"] == opening for token in added)
        writer.add_add_space_prefix(spaces != "never" and not unspaced)
        if unspaced:
            warnings.append(
                "chats get the same ids in llama.cpp, and plain text if a space leads it"
            )
        elif spaces in ("first", "always"):
            warnings.append("after an added token, llama.cpp may put a space that this model lacks")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    start = codec.encode_prompt("", 1, framed=True) or []
    adds_start = len(start) == 1 and opening in (None, start[0])
    if start and not adds_start:
        warnings.append(f"llama.cpp starts no plain text with {tokens[start[0]]}, as chats lack it")
    writer.add_add_bos_token(adds_start)
    writer.add_add_eos_token(False)
    if (bos := start[0] if adds_start else codec.named_id("bos_token")) is not None:
        writer.add_bos_token_id(bos)
    if (pad := codec.named_id("pad_token")) is not None:
        writer.add_pad_token_id(pad)
    return tokens[start[0]] if adds_start else ""


def add_chat(writer: GGUFWriter, codec: Codec, end_ids: list[int], size: int) -> list[str]:
    """The templates and the end tokens. Returns the text of those."""
    if codec.has_template:
        end_ids = codec.turn_end_ids() + end_ids
        plain, with_tools = (codec.template(tools).source for tools in (False, True))
        writer.add_chat_template(plain)
        if with_tools != plain:
            writer.add_string("tokenizer.chat_template.tool_use", with_tools)
    # The tokenizer's own comes first, as llama.cpp hands it to the template.
    listed = [codec.named_id("eos_token"), *end_ids]
    ends = [i for i in dict.fromkeys(listed) if i is not None and 0 <= i < size]
    for kind, number in zip(("eos", "eot", "eom"), ends, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{kind}_token_id", number)
    writer.add_array("tokenizer.ggml.eos_token_ids", ends)
    added = codec.tokenizer.get_added_tokens_decoder()
    return [added[number].content for number in ends if number in added]
