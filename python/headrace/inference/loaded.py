"""A model in the engine, with its tokenizer."""

import itertools
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from headrace import _engine
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.inference.prompts import Prompt, Prompts
from headrace.inference.reply import Completion, Reply
from headrace.inference.settings import Settings, read_defaults
from headrace.options import Options, PathLike
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport
from headrace.text.codec import Codec
from headrace.text.pieces import Pieces

if TYPE_CHECKING:
    from headrace.text.grammar import Guide

Listener = Callable[[Completion], None]


def _consulting(guides: dict[int, "Guide"]) -> Callable[[list[_engine.GuideQuery]], list[Any]]:
    """For the engine's thread."""

    def answer(query: _engine.GuideQuery) -> _engine.GuideAnswer:
        guide = guides.get(query.id)
        if guide is None:
            return _engine.GuideAnswer([], b"", "it was cancelled")
        try:
            return _engine.GuideAnswer(*guide.advance(query.sampled))
        except Exception as error:  # Whatever it is, it must stay with its request.
            return _engine.GuideAnswer([], b"", f"the grammar failed: {error!r}")

    return lambda queries: [answer(query) for query in queries]


class ModelText:
    """All that lies between text and token ids. Any thread may use it."""

    def __init__(self, source: ModelSource, options: Options, serves: bool, guides: bool) -> None:
        """With `guides`, what grammars need is loaded now, so that the plan counts it."""
        # The tokenizer's own threads would compete with the engine's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.name = source.name
        self.vocabulary = source.shape.vocabulary
        self.codec = Codec(source.folder, options.chat_template)
        self.pieces = Pieces(self.codec)
        self._defaults, end_ids = read_defaults(source.folder, 1 if serves else 0)
        self.prompts = Prompts(self.codec, self.vocabulary, end_ids)
        if guides:
            with suppress(InputError):  # A request that needs them gets the cause.
                self.prompts.grammars  # noqa: B018


class LoadedModel(ModelText):
    """What it adds is for one thread."""

    def __init__(self, model: PathLike, options: Options, *, serves: bool, guides: bool) -> None:
        source = ModelSource(model)
        check_written_paths(source.folder, options)
        engine_options = options.for_serving(source.shape, serves)
        engine_options.model = source.folder
        super().__init__(source, options, serves, guides)
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Reply, Listener]] = {}
        self._guides: dict[int, Guide] = {}
        source.fetch_weights()
        with ProgressReport() as report:
            self._service = _engine.Service(
                engine_options, _consulting(self._guides), lambda done: report.show("loading", done)
            )
            self.plan: dict[str, Any] = json.loads(self._service.plan())
            for warning in self.plan["warnings"]:
                report.line("warning", warning)
        self.prompts.context = self.plan["context_tokens"]

    @property
    def open_count(self) -> int:
        return len(self._open)

    def fileno(self) -> int:
        """It is readable when `deliver` has something to do."""
        return self._service.fileno()

    def statistics(self) -> dict[str, Any]:
        figures: dict[str, Any] = json.loads(self._service.statistics())
        return figures

    def start(
        self, prompts: Sequence[Prompt], settings: Settings, usual_tokens: int, listener: Listener
    ) -> list[int]:
        """Starts `n` answers to each prompt, or none. Returns their numbers, for `cancel`.

        Where nothing sets `max_tokens`, a chat may fill the context, and others get `usual_tokens`.
        """
        requests, replies, guides = [], {}, {}
        for index, (prompt, choice) in enumerate(itertools.product(prompts, range(settings.n))):
            number, request = next(self._numbers), _engine.Request()
            request.prompt, request.end_ids = prompt.ids, prompt.end_ids
            usual = self.prompts.context if prompt.is_chat else usual_tokens
            limits = (settings.max_tokens, self._defaults.max_tokens, usual)
            request.max_tokens = next(limit for limit in limits if limit is not None)
            request.logprobs, request.scores_prompt = settings.logprobs, settings.echo
            request.cache_salt = settings.cache_salt
            request.is_guided = prompt.guide is not None
            settings.fill(request.sampling, self._defaults, choice)
            requests.append((number, request))
            replies[number] = (Reply(index, prompt, settings, self.pieces), listener)
            if prompt.guide is not None:
                guides[number] = prompt.guide.fork()
        self._open |= replies
        self._guides |= guides
        try:
            self._service.submit(requests)
        except BaseException:
            self.cancel(list(replies))
            raise
        return list(replies)

    def cancel(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if self._open.pop(number, None):
                self._service.cancel(number)
                self._guides.pop(number, None)

    def deliver(self) -> None:
        """Hands new tokens to their listeners. Raises Error if the engine has failed."""
        for output in self._service.take():
            if output.id in self._open:
                reply, listener = self._open[output.id]
                delta = reply.add(output)
                if delta.is_last:
                    self.cancel([output.id])
                listener(delta)

    def close(self) -> None:
        self._open.clear()
        self._service.close()
