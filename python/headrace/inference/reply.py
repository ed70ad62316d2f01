"""One answer, from the engine's tokens to text. Streaming or not, it takes the same path."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from headrace import _engine
from headrace.inference.prompts import Prompt
from headrace.inference.settings import Settings
from headrace.text.pieces import Pieces, TextStream, split_at
from headrace.text.tool_calls import ToolCall


@dataclass(slots=True)
class Scored:
    """A token with its log-probability, which the first token of a prompt lacks."""

    id: int
    logprob: float | None
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Completion:
    """An answer, or what one step adds to it."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # With the end token, if there was one.
    logprobs: list[Scored] = field(default_factory=list)  # With `echo`, from the prompt on.
    finish_reason: str | None = None  # stop, length or tool_calls
    prompt_tokens: int = 0
    cached_tokens: int = 0
    error: str = ""

    def __str__(self) -> str:
        return self.text

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)

    def extend(self, more: "Completion") -> None:
        self.text += more.text
        self.reasoning += more.reasoning
        self.tool_calls += more.tool_calls
        self.token_ids += more.token_ids
        self.logprobs += more.logprobs
        self.finish_reason, self.error = more.finish_reason, more.error
        self.prompt_tokens, self.cached_tokens = more.prompt_tokens, more.cached_tokens


def gather(deltas: Iterable[Completion], count: int) -> list[Completion]:
    whole = [Completion(index) for index in range(count)]
    for delta in deltas:
        whole[delta.index].extend(delta)
    return whole


class Reply:
    def __init__(self, index: int, prompt: Prompt, settings: Settings, pieces: Pieces) -> None:
        self._index = index
        self._prompt_tokens = len(prompt.ids)
        self._stops = settings.stops
        self._scores = settings.logprobs is not None
        self._goes_on = settings.ignore_eos
        self._splitter, markers = prompt.conventions.form.splitter(prompt.conventions)
        self._stream = TextStream(pieces, markers, prompt.is_chat)
        self._held = ""  # It might grow into a stop string.
        first = prompt.first_echoed
        self._echo = pieces.text_of(prompt.ids) if settings.echo and not first else ""
        scores_prompt = settings.echo and self._scores
        self._first = [Scored(token, None, []) for token in prompt.ids[first:1] if scores_prompt]
        self._prompt_scores_left = len(prompt.ids) - max(first, 1) if scores_prompt else 0

    def add(self, output: _engine.Output) -> Completion:
        delta = Completion(self._index, self._echo, logprobs=self._first, error=output.error)
        delta.prompt_tokens, delta.cached_tokens = self._prompt_tokens, output.cached_tokens
        self._echo, self._first = "", []
        ended = output.finish == _engine.Finish.end_token
        stopped, tokens = False, output.tokens
        for token in tokens:
            if self._scores:
                delta.logprobs.append(Scored(token.id, token.logprob, token.likeliest))
            if self._prompt_scores_left:
                self._prompt_scores_left -= 1
                continue
            delta.token_ids.append(token.id)
            if ended and token is tokens[-1]:
                break
            stops = () if self._splitter.is_in_header else self._stops
            safe, stop, self._held = split_at(self._held + self._stream.add(token.id), stops)
            self._split(safe, False, delta)
            if stopped := stop is not None or (self._splitter.is_over and not self._goes_on):
                break
        if stopped or output.finish != _engine.Finish.not_yet:
            self._split("" if stopped else self._held + self._stream.end(), True, delta)
        if stopped or ended:
            delta.finish_reason = "tool_calls" if delta.tool_calls else "stop"
        elif output.finish == _engine.Finish.length:
            delta.finish_reason = "length"
        return delta

    def _split(self, text: str, final: bool, delta: Completion) -> None:
        parts = self._splitter.add(text, final)
        delta.text += parts.content
        delta.reasoning += parts.reasoning
        delta.tool_calls += parts.tool_calls
