"""Whisper's cases, which its transcriber answers."""

import itertools
from collections.abc import Iterator
from contextlib import closing

from headrace.errors import InputError
from headrace.evaluation.cases import Case
from headrace.evaluation.window import Outcome
from headrace.options.declaring import PathLike
from headrace.options.inference import Asking, Engine, EvalOptions
from headrace.options.speech import Hearing
from headrace.speech.running import transcripts
from headrace.speech.transcriber import Transcriber

_FOR_CHATS = " ".join(sorted(Asking.declared.keys() - Engine.declared.keys() - {*Hearing.declared}))


class Listening:
    """As a Window. Like any other output, a transcript is the first attempt, with no timestamps."""

    def __init__(self, model: PathLike, options: EvalOptions) -> None:
        options.only_with(False, "a model that chats", f"{_FOR_CHATS} raw", is_shared=True)
        self._hearing = Hearing(
            seed=options.seed, temperature=options.temperature, no_fallback=True, no_timestamps=True
        )
        self.model = Transcriber(model, options, self._hearing)
        self.close = self.model.close

    def steps(self, cases: Iterator[Case]) -> Iterator[list[tuple[Case, list[Outcome]]]]:
        for language, group in itertools.groupby(cases, lambda case: case.language):
            own, ahead = itertools.tee(group)
            files = (case.audio for case in ahead if case.audio)
            hearing = self._hearing.but(language=language)
            with closing(transcripts(self.model, files, hearing)) as results:
                for result, case in zip(results, own, strict=True):
                    if isinstance(result, InputError):
                        raise InputError(f"{case.place}: {result}")
                    tokens = sum(len(segment.tokens) for segment in result.segments)
                    yield [(case, [Outcome(iter(()), 0, tokens, text=result.text)])]
