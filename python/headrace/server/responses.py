"""Answers in OpenAI's shapes."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from headrace.infer.reply import Completion, Scored
from headrace.server.requests import Order

Json = dict[str, Any]
# JSON has no minus infinity.
_LEAST_LOGPROB = -9999.0


class Responses:
    """For one request. It is shown each part of each answer once."""

    def __init__(self, order: Order) -> None:
        self._is_chat, self._returns_ids = order.is_chat, order.returns_ids
        self._scores, self._n = order.settings.logprobs is not None, order.settings.n
        self._pieces = order.variant.text.pieces
        kind = "chat.completion.chunk" if order.streams else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if order.is_chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if order.is_chat else "text_completion",
            "created": int(time.time()),
            "model": order.name,
        }
        self._offsets: dict[int, int] = {}  # Of the answers that have begun.
        self._prompt_tokens = self._cached_tokens = self._output_tokens = 0

    def whole(self, answers: Sequence[Completion]) -> Json:
        choices = [self._choice(answer, streams=False) for answer in answers]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunk(self, delta: Completion) -> Json | None:
        """None if there is nothing to say yet."""
        is_first = delta.index not in self._offsets
        choice = self._choice(delta, streams=True)
        says = delta.text or delta.reasoning or delta.is_last or self._scores or self._returns_ids
        return self._head | {"choices": [choice]} if says or is_first else None

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _choice(self, answer: Completion, streams: bool) -> Json:
        is_first = answer.index not in self._offsets
        self._offsets.setdefault(answer.index, 0)
        self._output_tokens += len(answer.token_ids)
        if is_first and answer.index % self._n == 0:
            self._prompt_tokens += answer.prompt_tokens
            self._cached_tokens += answer.cached_tokens
        choice: Json = {"index": answer.index}
        if not self._is_chat:
            choice["text"] = answer.text
        elif streams:
            role = {"role": "assistant", "content": ""} if is_first else {}
            choice["delta"] = role | self._message(answer, streams)
        else:
            blank = {"role": "assistant", "content": None if answer.tool_calls else ""}
            choice["message"] = blank | {"refusal": None} | self._message(answer, streams)
        scored = self._chat_logprobs if self._is_chat else self._text_logprobs
        choice["logprobs"] = scored(answer) if self._scores else None
        choice["finish_reason"] = answer.finish_reason
        return choice | ({"token_ids": answer.token_ids} if self._returns_ids else {})

    @staticmethod
    def _message(answer: Completion, streams: bool) -> Json:
        calls = [
            ({"index": index} if streams else {})
            | {"id": call.id, "type": "function"}
            | {"function": {"name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(answer.tool_calls)
        ]
        parts = {"content": answer.text, "reasoning_content": answer.reasoning, "tool_calls": calls}
        return {key: value for key, value in parts.items() if value}

    def _chat_logprobs(self, answer: Completion) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self._pieces.name_of(token),
                "logprob": max(logprob, _LEAST_LOGPROB),
                "bytes": tuple(self._pieces.bytes_of(token)),
            }

        content = [
            entry(token.id, token.logprob or 0) | {"top_logprobs": [entry(*e) for e in token.top]}
            for token in answer.logprobs
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, answer: Completion) -> Json:
        def likeliest(token: Scored) -> Json | None:
            if token.logprob is None:
                return None
            pairs = [*token.top, (token.id, token.logprob)]
            return {self._pieces.name_of(i): max(value, _LEAST_LOGPROB) for i, value in pairs}

        offsets = []
        for token in answer.logprobs:
            offsets.append(self._offsets[answer.index])
            self._offsets[answer.index] += token.width
        return {
            "tokens": [self._pieces.name_of(token.id) for token in answer.logprobs],
            "token_logprobs": [
                t.logprob and max(t.logprob, _LEAST_LOGPROB) for t in answer.logprobs
            ],
            "top_logprobs": [likeliest(token) for token in answer.logprobs],
            "text_offset": offsets,
        }
