"""A model in the engine, with its tokenizer."""

import hashlib
import itertools
import json
import os
import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace import _engine
from headrace.adapters import check_is_whole
from headrace.engine_options import serving_options
from headrace.errors import Error, InputError
from headrace.hub import SIDE_FILES, ModelSource
from headrace.infer.draft import find_draft
from headrace.infer.prompts import Prompt, Prompts
from headrace.infer.reply import Completion, Reply
from headrace.infer.settings import Settings, read_defaults
from headrace.media.processor import KEPT_BYTES
from headrace.options.common import Chats
from headrace.options.declaring import PathLike
from headrace.options.inference import Engine
from headrace.options.serving import ServeOptions
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport
from headrace.text.codec import NAMED_TEMPLATES
from headrace.text.pieces import Pieces

if TYPE_CHECKING:
    from headrace.text.grammar import Guide

USUAL_MEDIA_BYTES = 256 * 2**20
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


def text_files(source: ModelSource) -> dict[str, bytes]:
    """By its name, a hash of each file that may lie between text and token ids."""
    named = sorted(source.text_folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))
    paths = filter(Path.is_file, [*map(source.file, SIDE_FILES), *named])
    return {path.name: hashlib.blake2b(path.read_bytes()).digest() for path in paths}


class ModelText:
    """All that lies between text and token ids. Any thread may use it."""

    def __init__(self, source: ModelSource, options: Engine, serves: bool, guides: bool) -> None:
        """With `guides`, what grammars need is loaded now, so that the plan counts it."""
        # The tokenizer's own threads would compete with the engine's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        chats = options if isinstance(options, Chats) else Chats()
        self.source, self.vocabulary = source, source.shape.vocabulary
        self.codec = source.codec(chats.chat_template)
        self.codec.processor.is_text_only = isinstance(options, ServeOptions) and options.text_only
        self.pieces = Pieces(self.codec)
        self.defaults, end_ids = read_defaults(source, int(serves), options.no_generation_config)
        self.prompts = Prompts(self.codec, self.vocabulary, end_ids, chats.system)
        self.prompts.folder = None if serves else Path()
        if guides:
            with suppress(Error):  # A request that needs them gets the cause.
                self.prompts.grammars  # noqa: B018


class Variant(NamedTuple):
    """The model alone, or with one of its adapters."""

    text: ModelText
    adapter: int | None


def load_texts(
    source: ModelSource, options: Engine, serves: bool, guides: bool
) -> tuple[dict[str | None, Variant], list[Path]]:
    """By the adapter's name, with None for MODEL as it was named. Also the adapters' folders."""
    sources: dict[str | None, ModelSource] = {None: source}
    sources |= {name: source.with_adapter(at) for name, at in (options.adapter or {}).items()}
    if options.adapter and not serves:
        check_is_whole(source)
        sources[None] = list(sources.values())[1] if len(sources) == 2 else source
    folders = list(dict.fromkeys(own.adapter for own in sources.values() if own.adapter))
    shared: dict[str, ModelText] = {}  # Most adapters only copy their model's files.
    variants = {}
    for name, own in sources.items():
        check_written_paths(own, options)
        files = text_files(own) if len(sources) > 1 else {}
        files.pop("generation_config.json", None)  # Each save rewrites it. What it says counts.
        key = repr((read_defaults(own, 0, options.no_generation_config), files))
        if key not in shared:
            shared[key] = ModelText(own, options, serves, guides)
        variants[name] = Variant(shared[key], folders.index(own.adapter) if own.adapter else None)
    return variants, folders


def grammar_bytes(variants: dict[str | None, Variant]) -> int:
    return sum(text.prompts.grammar_bytes for text in {own.text for own in variants.values()})


class LoadedModel:
    """For one thread, but for its variants."""

    task = "generate"

    def __init__(
        self, model: PathLike, options: Engine, *, guides: bool, loads: bool = True
    ) -> None:
        """Without `loads`, only its text can be used until `load`."""
        self.source = source = ModelSource(model, options)
        source.need(self.task)
        self.name, self.max_positions = source.name, source.shape.max_positions
        server = options if isinstance(options, ServeOptions) else None
        self.engine_options, serves = serving_options(options, source.shape, server), bool(server)
        self.engine_options.model = source.folder
        self.variants, self.engine_options.adapters = load_texts(source, options, serves, guides)
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Reply, Listener]] = {}
        self._guides: dict[int, Guide] = {}
        self.plan: dict[str, Any] = {}
        self.media_room_bytes = 0
        self.engine_options.draft = find_draft(source, options)
        source.fetch_weights()
        if loads:
            self.load()
            self.set_context(self.plan["context_tokens"])

    def load(self, workload: _engine.Workload | None = None) -> None:
        guide = _consulting(self._guides)
        self.engine_options.front_bytes += grammar_bytes(self.variants)
        with ProgressReport() as report:
            self._service = _engine.Service(
                self.engine_options, guide, lambda done: report.show("loading", done), workload
            )
            self.plan = json.loads(self._service.plan())
            if "fingerprints" in self.plan:
                self.plan["fingerprint"] = self._fingerprint_of(self.plan.pop("fingerprints"))
            for warning in [*self.plan["warnings"], *self.troubles().values()]:
                report.line("warning", warning)

    def load_with_media(self, size_bytes: int | None) -> None:
        """With room for the encoders, and for media that take this much. With 0, for neither.

        None is for media that may come, which get room if the budget has it.
        """
        options, before = self.engine_options, self.engine_options.front_bytes
        is_usual = size_bytes is None and bool(self.source.shape.encoders)
        size_bytes = USUAL_MEDIA_BYTES if is_usual else size_bytes or 0
        options.job.takes_media = None if is_usual else size_bytes > 0
        options.front_bytes += size_bytes and size_bytes + KEPT_BYTES
        try:
            self.load()
        except InputError as error:
            if not (is_usual and "smallest budget" in str(error)):
                raise
            options.front_bytes = before
            return self.load_with_media(0)
        self.media_room_bytes = size_bytes
        return self.set_context(self.plan["context_tokens"])

    def check_room(self, prompt: Prompt) -> None:
        """Refuses media for which `load_with_media` has made no room."""
        if (size_bytes := prompt.media_bytes + prompt.decoding_bytes) > self.media_room_bytes:
            raise InputError(
                "the plan has no room for the media of this chat\n"
                f"  Give --media-ram {(size_bytes >> 20) + 1}MiB, or more."
            )

    def take_fingerprint(self, takes_media: bool | None = None) -> str:
        """What the plan will have, before `load`."""
        self.engine_options.job.takes_media = takes_media
        self.engine_options.takes_fingerprint = True
        with ProgressReport() as report:
            show = partial(report.show, "hashing the weights")
            return self._fingerprint_of(_engine.take_fingerprints(self.engine_options, show))

    def _fingerprint_of(self, each: list[str]) -> str:
        """Of the full content that each name stands for. The engine lists the model's first."""
        named = {
            name or "": each[0 if own.adapter is None else own.adapter + 1]
            for name, own in self.variants.items()
        }
        return hashlib.blake2b(ascii(sorted(named.items())).encode(), digest_size=8).hexdigest()

    def set_context(self, tokens: int) -> None:
        for variant in self.variants.values():
            variant.text.prompts.context = tokens

    def variant(self, adapter: str | None = None) -> Variant:
        if adapter not in self.variants:
            known = ", ".join(name for name in self.variants if name) or "none"
            raise InputError(f"there is no adapter named {adapter}\n  Loaded: {known}.")
        return self.variants[adapter]

    @property
    def open_count(self) -> int:
        return len(self._open)

    def fileno(self) -> int:
        """It is readable when `deliver` has something to do."""
        return self._service.fileno()

    def statistics(self) -> dict[str, Any]:
        figures: dict[str, Any] = json.loads(self._service.statistics())
        return figures

    def troubles(self) -> dict[str, str]:
        """By the name of the tier that cannot keep blocks."""
        tiers = self.statistics()["cache"]["tiers"]
        return {name: tier["trouble"] for name, tier in tiers.items() if tier["trouble"]}

    def start(
        self,
        variant: Variant,
        prompts: Sequence[Prompt],
        settings: Settings,
        usual_tokens: int,
        listener: Listener,
        kept_tokens: int | None = None,
        watched: Sequence[int] = (),
    ) -> list[int]:
        """Starts `n` answers to each prompt, or none. Returns their numbers, for `cancel`.

        Where nothing sets `max_tokens`, a chat may fill the context, and others get `usual_tokens`.
        In a planned batch, `kept_tokens` are those that the next call starts with too.
        """
        text = variant.text
        requests, replies, guides = [], {}, {}
        for index, (prompt, choice) in enumerate(itertools.product(prompts, range(settings.n))):
            number, request = next(self._numbers), _engine.Request()
            request.prompt, request.end_ids = prompt.ids, prompt.end_ids
            usual = text.prompts.context if prompt.is_chat else usual_tokens
            limits = (settings.max_tokens, text.defaults.max_tokens, usual)
            request.max_tokens = next(limit for limit in limits if limit is not None)
            request.logprobs, request.adapter = settings.logprobs, variant.adapter
            request.first_scored = max(prompt.first_echoed, 1) if settings.echo else None
            if prompt.placed:
                request.media = prompt.media
            request.cache_salt = settings.cache_salt
            request.watched = list(watched)
            if kept_tokens is not None:
                is_last = index + 1 == len(prompts) * settings.n
                after = [] if is_last else prompts[(index + 1) // settings.n].cache_ids
                pairs = zip(prompt.cache_ids, after, strict=False)
                common = sum(1 for _ in itertools.takewhile(lambda ids: ids[0] == ids[1], pairs))
                request.kept_tokens = max(kept_tokens, common)
            request.is_guided = prompt.guide is not None
            settings.fill(request.sampling, text.defaults, choice)
            requests.append((number, request))
            replies[number] = (Reply(index, prompt, settings, text.pieces), listener)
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

    @contextmanager
    def holding(self) -> Iterator[None]:
        """What is started within reaches the engine as one, and can share its first pass."""
        self._service.hold(True)
        try:
            yield
        finally:
            self._service.hold(False)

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

    def wait_and_deliver(self, most_milliseconds: int | None = None) -> None:
        waiter = select.poll()
        waiter.register(self, select.POLLIN)
        waiter.poll(most_milliseconds)
        self.deliver()

    def close(self) -> None:
        self._open.clear()
        if self.plan:
            self._service.close()
        for variant in self.variants.values():
            variant.text.prompts.close()
