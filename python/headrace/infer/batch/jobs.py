"""One line of the input, as the engine is asked for it and as OUT answers it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from headrace.errors import InputError
from headrace.infer.batch.labels import SCORING, Labels
from headrace.infer.llm import USUAL_TOKENS
from headrace.infer.loaded import LoadedModel
from headrace.infer.prompts import Prompt
from headrace.infer.reply import Completion
from headrace.infer.settings import Settings
from headrace.options.inference import BatchOptions
from headrace.server.errors import ApiError
from headrace.server.requests import Order, Served, read_order
from headrace.server.responses import Responses

# Where nothing sets `max_tokens`. A fixed limit keeps answers from depending on the memory at hand.
_CHAT_TOKENS, _COMPLETION_TOKENS = 4096, 16


class Line(NamedTuple):
    key: str
    custom_id: str | None
    place: str
    is_request: bool  # In OpenAI's format.
    is_chat: bool
    body: bytes


def describe(error: InputError | ApiError, place: str = "") -> dict[str, str]:
    stated = (error if isinstance(error, ApiError) else ApiError.of(error)).body["error"]
    return {"code": stated["code"] or "invalid_request", "message": place + stated["message"]}


@dataclass
class Job:
    order: Order
    prompts: list[Prompt]
    settings: Settings
    labels: Labels | None

    @property
    def size_bytes(self) -> int:
        """About what it and its record take while it is open."""
        own, watched = self.settings, self.labels.watched if self.labels else ()
        scores = 0 if own.logprobs is None else 600 * (1 + own.logprobs) + 100 * len(watched)
        size, biases = 0, len(own.logit_bias) + len(own.suppress_tokens or ())
        for prompt in self.prompts:
            echoed = len(prompt.ids) - prompt.first_echoed if own.echo else 0
            size += 8192 + 6 * len(prompt.ids)
            size += ((own.max_tokens or 0) + echoed) * (64 + scores) + 48 * biases
        guide = self.prompts[0].guide
        grammar = guide.bytes_for(len(self.prompts) * own.n) if guide else 0
        return size * own.n + grammar + self.prompts[0].media_bytes

    def body(self, answers: list[Completion]) -> dict[str, Any]:
        responses = Responses(self.order)
        if self.labels is None:
            return responses.whole(answers)
        shares, first = self.labels.probabilities(answers), answers[0]
        label = Completion(text=max(shares, key=shares.__getitem__), finish_reason="stop")
        label.prompt_tokens = first.prompt_tokens - (self.labels.rows - 1)
        label.cached_tokens = first.cached_tokens
        body = responses.whole([label])
        body["choices"][0]["probabilities"] = shares
        return body


class Jobs:
    def __init__(self, model: LoadedModel, options: BatchOptions) -> None:
        self._model = model
        name = model.name.encode(errors="replace").decode()
        self._served: Served = {name: (name, model.variant())}
        self._served |= {own: (own, model.variant(own)) for own in options.adapter or {}}
        self._labels = {
            (text, after_a_word): Labels(options.choices, text, after_a_word)
            for text, _ in model.variants.values()
            for after_a_word in (False, True)
            if options.choices
        }
        self.label_rows = max((labels.rows for labels in self._labels.values()), default=0)

    @cached_property
    def media_fingerprint(self) -> str:
        """Of the model with its encoders, on which only the lines with media depend."""
        return self._model.take_fingerprint(takes_media=True)

    def of(self, line: Line) -> Job:
        """Raises InputError or ApiError."""
        order = read_order(self._served, line.is_chat, line.body, only_scores=bool(self._labels))
        text, prompts, settings = order.variant.text, order.prompts, order.settings
        order.prompts = []
        if not all(prompt.ids for prompt in prompts):
            raise InputError("the prompt is empty")
        if self._labels:
            if len(prompts) > 1:
                raise InputError("prompt: --choices takes one for each request")
            end = text.pieces.bytes_of(prompts[0].ids[-1])
            labels = self._labels[text, not (line.is_chat or end[-1:].isspace())]
            scoring = SCORING.model_copy(update={"cache_salt": settings.cache_salt})
            return Job(
                replace(order, settings=Settings()), labels.prompts(prompts[0]), scoring, labels
            )
        plain = _COMPLETION_TOKENS if line.is_request else USUAL_TOKENS
        usual = _CHAT_TOKENS if line.is_chat else plain
        limit = next(
            n for n in (settings.max_tokens, text.defaults.max_tokens, usual) if n is not None
        )
        limit = min(limit, text.prompts.context - min(len(prompt.ids) for prompt in prompts))
        return Job(order, prompts, settings.model_copy(update={"max_tokens": limit}), None)
