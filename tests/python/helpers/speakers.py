"""The text side of a model, with given tokens in place of the engine's."""

import json
import random
import re
from types import SimpleNamespace

from headrace._engine import Finish
from headrace.infer.prompts import Prompts
from headrace.infer.reply import Reply, gather
from headrace.infer.settings import ChatFields, Settings, checked
from headrace.text.codec import IGNORED, Codec
from headrace.text.messages import clean_messages
from headrace.text.pieces import Pieces
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

PLAIN_MARKERS = [f"<{end}{name}>" for name in ("think", "tool_call") for end in ("", "/")]
MARKER = r'<\|[\w"]+\|?>|<\w+\|>|<｜[^｜]+｜>|</s>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]'  # noqa: RUF001
NO_TROUBLE = {"error": "", "cached_tokens": 0, "draft_tokens": 0, "accepted_tokens": 0}


class Speaker:
    """The text side of a model with this template, with a token for each byte and marker."""

    def __init__(self, template, folder):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        inner = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        inner.add_special_tokens(sorted({*re.findall(MARKER, template), "<halt>"}))
        inner.add_tokens(PLAIN_MARKERS)
        named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, **named)
        self.tokenizer.save_pretrained(folder)
        self.codec = Codec(folder)
        self.pieces = Pieces(self.codec)
        self.prompts = Prompts(self.codec, len(self.tokenizer), [])
        self.prompts.context = 10**6

    def train(self, messages, tools=None, trained=None):
        messages = clean_messages(messages, "messages")
        trained = range(len(messages)) if trained is None else trained
        return self.codec.encode_chat(messages, tools, trained, 10**6)

    def ask(self, messages, **fields):
        return self.prompts.chat(checked(ChatFields, {"messages": messages, **fields}), Settings())

    def read(self, prompt, ids, **settings):
        """As if the engine gave these tokens one by one, and stopped at an end token."""
        reply, deltas = Reply(0, prompt, Settings(**settings), self.pieces), []
        for count, token in enumerate(ids, 1):
            finish = Finish.length if count == len(ids) else Finish.not_yet
            finish = Finish.end_token if token in prompt.end_ids else finish
            scored = SimpleNamespace(id=token, logprob=0, likeliest=[])
            output = SimpleNamespace(tokens=[scored], finish=finish, **NO_TROUBLE)
            deltas.append(reply.add(output))
            if deltas[-1].is_last:
                break
        return gather(deltas, 1)[0]

    def learned(self, example):
        return self.tokenizer.decode([label for label in example.labels if label != IGNORED])


def read(base, ids, seed, settings=None, prompt=None, **fields):
    """As if the engine gave these tokens a few at a time, until the limit."""
    draw, prompt = random.Random(seed), prompt or base.ask(**fields)
    reply, deltas = Reply(0, prompt, settings or Settings(), Pieces(base.codec)), []
    while not (deltas and deltas[-1].is_last):
        size = draw.choice([1, 1, 3, 1000])
        tokens, ids = [SimpleNamespace(id=token) for token in ids[:size]], ids[size:]
        finish = Finish.not_yet if ids else Finish.length
        deltas.append(reply.add(SimpleNamespace(tokens=tokens, finish=finish, **NO_TROUBLE)))
    [whole] = gather(deltas, 1)
    calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
    return whole.reasoning, whole.text, calls
