"""The requests that are open: enough to fill the engine's batches, and few enough for --ram."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from headrace.data.counts import Counts
from headrace.errors import Error, InputError
from headrace.evaluation.cases import GENERATED, TOO_LONG, Case
from headrace.infer.flags import chat_of, settings_of
from headrace.infer.loaded import LoadedModel
from headrace.infer.prompts import Prompt
from headrace.infer.reply import Completion
from headrace.infer.settings import Settings
from headrace.options.declaring import PathLike
from headrace.options.inference import EvalOptions
from headrace.text.codec import IGNORED

# Prompt tokens, with 32 more for each request. Cases that wait for earlier ones count too.
_HELD = 32768
_HELD_MEDIA_BYTES = 128 * 2**20
_SCORING = Settings(echo=True, logprobs=0, max_tokens=0)
_USUAL = {"max_tokens": 512, "seed": 0}


@dataclass
class Outcome:
    labels: Iterator[int]  # Of the tokens whose scores are still to come.
    prompt_tokens: int
    tokens: int = 0  # Those scored, or those generated.
    logprob: float = 0
    text: str = ""
    finish_reason: str | None = None

    def add(self, delta: Completion) -> None:
        if delta.error:
            raise Error(delta.error)
        labelled = zip(delta.logprobs, self.labels, strict=False)
        scores = [token.logprob or 0 for token, label in labelled if label != IGNORED]
        self.logprob = sum(scores, self.logprob)
        self.tokens += len(scores) + len(delta.token_ids)
        self.text, self.finish_reason = self.text + delta.text, delta.finish_reason


@dataclass
class MediaSizes:
    """Of all cases."""

    all_bytes: int = 0
    largest_bytes: int = 0
    decoding_bytes: int = 0


class Window:
    def __init__(
        self, model: PathLike, options: EvalOptions, counts: Counts, media: MediaSizes
    ) -> None:
        usual = {name: getattr(options, name) or value for name, value in _USUAL.items()}
        self._settings, self._options, self._counts = settings_of(options, usual), options, counts
        if self._settings.temperature is None and not self._settings.asks_for_a_draw:
            self._settings.temperature = 0
        guides = self._settings.constraint is not None
        self.model = LoadedModel(model, options, guides=guides, loads=False)
        held_bytes = min(media.all_bytes, _HELD_MEDIA_BYTES + media.largest_bytes)
        self.model.load_with_media(held_bytes + media.decoding_bytes)
        self.close = self.model.close
        self._variant = self.model.variant()
        self._prompts = self._variant.text.prompts

    def _start(self, case: Case) -> list[Outcome]:
        """For each example, and then for the output."""
        model, asked, outcomes = self.model, case.prompt, []
        if case.metrics & GENERATED:
            # The context's end may cut an output, so a prompt needs room for one token only.
            any_length = self._settings.model_copy(update={"max_tokens": None})
            if isinstance(asked, str):
                prompt = self._prompts.plain(asked, any_length)
            else:
                own = {"tools": asked.tools, "chat_template_kwargs": asked.variables}
                chat = chat_of(self._options, asked.messages, own)
                prompt = self._prompts.chat(chat, any_length)
            outcomes.append(Outcome(iter(()), len(prompt.ids)))
            settings = self._settings.over(self._variant.text.defaults)
            model.start(self._variant, [prompt], settings, 0, outcomes[0].add)
        for index, example in enumerate(case.examples):
            first = next(i for i, label in enumerate(example.labels) if i and label != IGNORED)
            outcomes.insert(index, Outcome(iter(example.labels[first:]), len(example.ids)))
            scored = Prompt(example.ids, [], first_echoed=first, placed=example.media)
            scored.processor = self._variant.text.codec.processor
            model.start(self._variant, [scored], _SCORING, 0, outcomes[index].add)
        return outcomes

    def steps(self, cases: Iterator[Case]) -> Iterator[list[tuple[Case, list[Outcome]]]]:
        """After each step, the cases that are whole. They keep their order, and so do all sums."""
        waiting: deque[tuple[Case, list[Outcome]]] = deque()
        held, held_media, most = 0, 0, 2 * self.model.plan["sequences"]
        while True:
            while self.model.open_count < most and held < _HELD:
                if held_media > _HELD_MEDIA_BYTES or not (case := next(cases, None)):
                    break
                self._counts.place = case.place
                try:
                    waiting.append((case, self._start(case)))
                    held += sum(outcome.prompt_tokens + 32 for outcome in waiting[-1][1])
                    held_media += case.media_bytes
                except InputError as error:
                    if getattr(error, "code", None) != "context_length_exceeded":
                        raise InputError(f"{case.place}: {error}") from None
                    self._counts.record(TOO_LONG.format(self._prompts.context))
            if not waiting:
                return
            self.model.wait_and_deliver()
            whole = []
            while waiting and all(outcome.finish_reason for outcome in waiting[0][1]):
                whole.append(waiting.popleft())
                held -= sum(outcome.prompt_tokens + 32 for outcome in whole[-1][1])
                held_media -= whole[-1][0].media_bytes
                if whole[-1][0].metrics & GENERATED and whole[-1][1][-1].finish_reason == "length":
                    self._counts.place = whole[-1][0].place
                    self._counts.record("output cut by --max-tokens or --max-length")
            yield whole
