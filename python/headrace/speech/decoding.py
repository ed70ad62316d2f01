"""Whisper's decoding of one file's windows: language, timestamps, fallback and silence."""

import hashlib
import math
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

from headrace import _engine
from headrace.errors import InputError
from headrace.infer.loaded import Variant
from headrace.infer.settings import Fields, Settings, TokenId, checked
from headrace.media.audio import SAMPLE_RATE, Samples
from headrace.options.speech import Hearing
from headrace.speech.tokens import SpeechTokens
from headrace.speech.transcript import Segment
from headrace.speech.windows import spans_of

Ask = Callable[[_engine.Request], Awaitable[list[_engine.Token]]]

_TEMPERATURE_STEP = 0.2
_HOTTEST_CONTEXT = 0.5  # Text that was drawn hotter than this guides no later window.
_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")


class _Rules(Fields):
    """What generation_config.json may say beyond the settings of every model."""

    suppress_tokens: tuple[TokenId, ...] = ()
    begin_suppress_tokens: tuple[TokenId, ...] = ()
    max_initial_timestamp_index: TokenId = 50
    compression_ratio_threshold: float = 2.4
    logprob_threshold: float = -1
    no_speech_threshold: float = 0.6
    condition_on_prev_tokens: bool = True
    stop_strings: None = None


class Decoding:
    """Refuses a `hearing` that the model cannot follow."""

    def __init__(
        self, variant: Variant, tokens: SpeechTokens, hearing: Hearing, has_rules: bool, ask: Ask
    ) -> None:
        self._variant, self._tokens, self._hearing, self._ask = variant, tokens, hearing, ask
        try:
            self._rules = checked(_Rules, tokens.stated if has_rules else {})
        except InputError as error:
            raise InputError(f"{tokens.path}: {error}") from None
        self.language = tokens.language(hearing.language)
        self.segments: list[Segment] = []
        self.cut_seconds: list[float] = []  # The starts of windows whose text had no room to end.
        prompt = (hearing.prompt or "").strip()
        self.prompt = tokens.encode(f" {prompt}"[-16384:]) if prompt else []
        self._attempt_request([], 0)

    def _request(self, ids: list[int]) -> _engine.Request:
        request = _engine.Request()
        request.prompt, request.end_ids = ids, [self._tokens.end]
        request.adapter, request.logprobs = self._variant.adapter, 0
        return request

    async def _detect_language(self, medium: _engine.Medium) -> str:
        codes = {number: code for code, number in self._tokens.languages.items()}
        request = self._request([self._tokens.start])
        request.media, request.max_tokens, request.watched = [medium], 1, list(codes)
        [token] = await self._ask(request)
        return codes[max(token.likeliest, key=lambda pair: pair[1])[0]]

    def _attempt_request(self, before: list[int], temperature: float) -> _engine.Request:
        tokens, hearing, rules, text = self._tokens, self._hearing, self._rules, self._variant.text
        start = tokens.start_ids(self.language, hearing.task)
        start += [tokens.no_timestamps] * hearing.no_timestamps
        before = [tokens.previous, *before] if before else []
        request = self._request(before + start)
        # In place of what follows the start token, the model may say that there is no speech.
        request.first_scored = len(before) + 1 if len(start) > 1 else None
        request.watched, request.scores_allowed = [tokens.no_speech], True
        request.max_tokens = text.defaults.max_tokens or request.max_tokens
        settings = Settings(
            temperature=temperature,
            seed=(hearing.seed or 0) + round(100 * temperature),
            neutral=["begin_suppress_tokens"],
        )
        suppressed = [each for each in rules.suppress_tokens if each < text.vocabulary]
        defaults = text.defaults.model_copy(update={"suppress_tokens": suppressed})
        settings.over(defaults).fill(sampling := request.sampling, defaults, 0)
        sampling.first_suppressed = [t for t in rules.begin_suppress_tokens if t < text.vocabulary]
        if not hearing.no_timestamps:
            latest = rules.max_initial_timestamp_index
            sampling.timestamps = _engine.Timestamps(tokens.first_timestamp, tokens.end, latest)
        return request

    async def _attempt(
        self, medium: _engine.Medium, before: list[int], temperature: float
    ) -> Segment:
        """The whole window, as one segment that has no times or text yet. It has the end token."""
        request = self._attempt_request(before, temperature)
        request.media, prompt_tokens = [medium], len(request.prompt)
        scored = await self._ask(request)
        answer = scored[prompt_tokens - (request.first_scored or prompt_tokens) :]
        ids = [token.id for token in answer]
        text = self._tokens.decode(ids).strip().encode()
        mean = sum(token.logprob for token in answer) / len(answer)
        ratio, silence = len(text) / len(zlib.compress(text)), math.exp(scored[0].likeliest[0][1])
        return Segment(0, 0, 0, "", ids, temperature, mean, ratio, silence)

    async def _hear(self, window: Samples, before: list[int]) -> Segment | None:
        """The first attempt that neither repeats itself nor is unsure. None for no speech."""
        rules, temperature = self._rules, self._hearing.temperature
        digest = hashlib.blake2b(window.data, digest_size=16).digest()
        medium = _engine.Medium(_engine.Modality.audio, 1, len(window), digest)
        medium.content = window.tobytes()
        self.language = self.language or await self._detect_language(medium)
        while True:
            heard = await self._attempt(medium, before, temperature)
            is_unsure = heard.avg_logprob < rules.logprob_threshold
            if is_unsure and heard.no_speech_prob > rules.no_speech_threshold:
                return None
            has_failed = is_unsure or heard.compression_ratio > rules.compression_ratio_threshold
            temperature = round(temperature + _TEMPERATURE_STEP, 6)
            if not has_failed or temperature > 1 or self._hearing.no_fallback:
                return heard

    async def take(self, window: Samples, first: int, before: list[int]) -> int:
        """Adds the segments of a window that starts at the sample `first`.

        `before` holds the tokens that lead up to it, and then those that lead up to the next.
        Returns the samples that are done with.
        """
        del before[: max(len(before) - (self._variant.text.prompts.context // 2 - 1), 0)]
        if (heard := await self._hear(window, before)) is None:
            return len(window)
        said = [token for token in heard.tokens if token != self._tokens.end]
        spans, taken = [(0, len(window), said)], len(window)
        if not self._hearing.no_timestamps:
            spans, taken = spans_of(said, self._tokens.first_timestamp, len(window))
        if said == heard.tokens and taken == len(window):
            self.cut_seconds.append(first / SAMPLE_RATE)
        for start, end, ids in spans:
            if (text := self._tokens.decode(ids)).strip():
                # A tuned model starts as its transcripts did, with no space.
                if first and ids is spans[0][2] and self.language not in _WITHOUT_SPACES:
                    text = " " + text.removeprefix(" ")
                segment = replace(heard, seek=first * 100 // SAMPLE_RATE, text=text, tokens=ids)
                segment.start, segment.end = ((first + at) / SAMPLE_RATE for at in (start, end))
                self.segments.append(segment)
                before += ids
        if heard.temperature > _HOTTEST_CONTEXT or not self._rules.condition_on_prev_tokens:
            before.clear()
        return taken
