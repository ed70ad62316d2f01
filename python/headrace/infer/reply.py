"""One answer, from the engine's tokens to text. Streaming or not, it takes the same path."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from headrace import _engine
from headrace.infer.prompts import Prompt
from headrace.infer.settings import Settings
from headrace.text.answer import split_at
from headrace.text.pieces import Pieces, TextStream
from headrace.text.tool_calls import ToolCall


@dataclass(slots=True)
class Scored:
    """A token with its log-probability, which the first token of a prompt lacks."""

    id: int
    logprob: float | None
    top: list[tuple[int, float]]
    width: int = field(default=0, repr=False, compare=False)  # The characters that it adds.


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
    # Guesses that were checked, and those that held. They vary with the load, unlike the answer.
    draft_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)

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
        self.draft_tokens += more.draft_tokens
        self.accepted_tokens += more.accepted_tokens


def gather(deltas: Iterable[Completion], count: int) -> list[Completion]:
    whole = [Completion(index) for index in range(count)]
    for delta in deltas:
        whole[delta.index].extend(delta)
    return whole


class Reply:
    """Stop strings end the content. One that is a single added token ends the answer anywhere."""

    def __init__(self, index: int, prompt: Prompt, settings: Settings, pieces: Pieces) -> None:
        self._index = index
        self._prompt_tokens = len(prompt.ids)
        self._stops = settings.stops
        self._stop_ids = pieces.ids_of(self._stops)
        self._scores = settings.logprobs is not None
        self._goes_on = settings.ignore_eos
        self._splitter, markers = prompt.conventions.form.splitter(prompt.conventions)
        shown = pieces.special_names
        # These are shown for as long as they may be part of a stop string.
        self._hidden: list[str] = []
        if settings.skip_special_tokens:
            shown = self._hidden = [name for stop in self._stops for name in shown if name in stop]
        kept = {name: name for name in (*shown, *markers)}
        kept |= markers if isinstance(markers, Mapping) else {}
        self._stream = TextStream(pieces, kept, prompt.is_chat)
        self._skipped = " " * prompt.skips_space
        self._held = ""  # It might grow into a stop string.
        self._is_stopped = False
        first = prompt.first_echoed
        self._echo = pieces.text_of(prompt.ids) if settings.echo and not first else ""
        scored = prompt.ids[first:] if settings.echo and self._scores else []
        widths = iter(pieces.widths_of(scored) if self._echo else [0] * len(scored))
        self._first = [Scored(token, None, [], next(widths)) for token in scored[: not first]]
        self._prompt_widths = deque(widths)  # Of its tokens whose scores are still to come.

    def add(self, output: _engine.Output) -> Completion:
        delta = Completion(self._index, self._echo, logprobs=self._first, error=output.error)
        delta.prompt_tokens, delta.cached_tokens = self._prompt_tokens, output.cached_tokens
        delta.draft_tokens, delta.accepted_tokens = output.draft_tokens, output.accepted_tokens
        self._echo, self._first = "", []
        ended, tokens = output.finish == _engine.Finish.end_token, output.tokens
        for token in tokens:
            if self._scores:
                delta.logprobs.append(Scored(token.id, token.logprob, token.likeliest))
            if self._prompt_widths:
                delta.logprobs[-1].width = self._prompt_widths.popleft()
                continue
            delta.token_ids.append(token.id)
            if (ended and token is tokens[-1]) or token.id in self._stop_ids:
                ended = True
                break
            self._split(self._stream.add(token.id), False, delta)
            if self._scores:
                delta.logprobs[-1].width = self._stream.width
            if self._is_stopped or (self._splitter.is_over and not self._goes_on):
                ended = True
                break
        if (ended or output.finish != _engine.Finish.not_yet) and not self._is_stopped:
            self._split(self._stream.end(), True, delta)
        if ended or self._is_stopped:
            delta.finish_reason = "tool_calls" if delta.tool_calls else "stop"
        elif output.finish == _engine.Finish.length:
            delta.finish_reason = "length"
        return delta

    def _split(self, text: str, final: bool, delta: Completion) -> None:
        if text:
            text, self._skipped = text.removeprefix(self._skipped), ""
        parts = self._splitter.add(text, final)
        content, stop, self._held = split_at(self._held + parts.content, self._stops)
        self._is_stopped = stop is not None
        if final and not self._is_stopped:
            content += self._held
        for name in self._hidden:
            content, parts.reasoning = content.replace(name, ""), parts.reasoning.replace(name, "")
        delta.text += content
        delta.reasoning += parts.reasoning
        delta.tool_calls += parts.tool_calls
