"""Tiny models with the chat templates of Qwen3.5 and Gemma, and tokenizers of their kinds."""

import json
import random
import re
from functools import cache
from importlib.resources import files

from headrace.infer.prompts import Prompts
from headrace.infer.settings import ChatFields, Settings, checked
from headrace.text.codec import Codec
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

QUESTION = [{"role": "user", "content": "Rain?"}]
CONTEXT = 2**15


def template_of(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def call(name, number="1", **arguments):
    return {"id": number, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, parameters):
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _learn(tokenizer, text, **options):
    trainer = trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    tokenizer.train_from_iterator([text.replace("\\n", "\n")], trainer)


@cache
def qwen_tokenizer():
    """Bytes, and markers of reasoning and calls that are not special."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    text = template_of("qwen3_5_think") + "\n\n<think>" * 9
    _learn(inner, text, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    inner.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    pairs = [
        f"<{end}{name}>" for name in ("tool_call", "tool_response", "think") for end in ("", "/")
    ]
    inner.add_tokens(pairs)
    return inner.to_str(), {"eos_token": "<|im_end|>"}


@cache
def gemma_tokenizer():
    """SentencePiece's marks for spaces, with bytes for the rest, and a start token.

    Its added tokens are in the vocabulary too, and include white space and HTML's tags.
    """
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="never"), pre_tokenizers.Punctuation()]
    )
    text = template_of("gemma4_v10")
    _learn(learner, " ".join(text.encode("ascii", "ignore").decode().split()))
    learned = json.loads(learner.to_str())["model"]
    special = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
    special += sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>', text)))
    added = ["\n", "\n\n", "▁▁", "<b>", "</b>"]
    pieces = [*special, *added, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    merges = [("▁", "▁"), *map(tuple, learned["merges"])]
    inner = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    inner.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps)
    inner.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    inner.add_special_tokens(special)
    inner.add_tokens([AddedToken(piece, normalized=False) for piece in added])
    return inner.to_str(), {"bos_token": "<bos>", "eos_token": "<eos>"}


class Talker:
    """The text side alone of a model with one of TRL's templates."""

    def __init__(self, name, folder):
        source, named = gemma_tokenizer() if "gemma" in name else qwen_tokenizer()
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(source), chat_template=template_of(name), **named
        )
        self.tokenizer.save_pretrained(folder)
        self.folder, self.codec = folder, Codec(folder)
        self.prompts = Prompts(self.codec, len(self.tokenizer), [])
        self.prompts.context = CONTEXT

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def ask(self, messages=QUESTION, settings=None, **fields):
        chat = checked(ChatFields, {"messages": messages, **fields})
        return self.prompts.chat(chat, settings or Settings())

    def shown(self, messages, **fields):
        return self.tokenizer.decode(self.ask(messages, **fields).ids)

    def walk(self, prompt, seed):
        """A random answer that the prompt's grammar allows. Many of its draws tend to an end."""
        draw, guide, ids = random.Random(seed), prompt.guide.fork(), []
        endings = ["</think>", "<channel|>", '<|"|>', "\n</parameter>\n", "</function>", *'"]}']
        endings = [self.encode(text) for text in endings] + [[end] for end in prompt.end_ids]
        exponents = [*map(self.tokenizer.convert_tokens_to_ids, ["e", "E", "<0x65>", "<0x45>"])]
        exponents, wish = sum(1 << token for token in exponents if token), []
        while not ids or ids[-1] not in prompt.end_ids:
            forced, mask, error = guide.advance(ids[-1] if ids else None)
            assert error == ""
            bits = int.from_bytes(mask, "little")
            if self.tokenizer.decode((ids + forced)[-1:])[-1:].isdigit():
                bits &= ~exponents  # Most would overflow.
            if forced or not wish or not bits >> wish[0] & 1:
                allowed = [at for at, bit in enumerate(f"{bits:b}"[::-1]) if bit == "1"]
                ready = [ending for ending in endings if bits >> ending[0] & 1]
                wish = (
                    draw.choice(ready) if ready and draw.random() < 0.3 else [draw.choice(allowed)]
                )
            ids, wish = [*ids, *forced, wish[0]], wish[1:]
            assert len(ids) < CONTEXT
        return ids[:-1]

    def allows(self, prompt, text):
        """Whether the prompt's grammar lets the model write this and end."""
        guide, left, sampled = prompt.guide.fork(), [*self.encode(text), prompt.end_ids[0]], None
        while left:
            forced, mask, _ = guide.advance(sampled)
            if left[: len(forced)] != forced:
                return False
            sampled, *left = left[len(forced) :]
            if not mask[sampled // 8] >> sampled % 8 & 1:
                return False
        return True
