"""`headrace.LLM`"""

import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from headrace.errors import Error, InputError
from headrace.infer.flags import chat_of, settings_of
from headrace.infer.loaded import LoadedModel, Variant
from headrace.infer.prompts import Prompt, compile_grammar
from headrace.infer.reply import Completion, gather
from headrace.infer.settings import Fields, Settings, TokenId, checked
from headrace.options.declaring import method_takes
from headrace.options.inference import LlmOptions
from headrace.text.template import Message

# A model that was not tuned for chat may never end by itself.
USUAL_TOKENS = 1024


class _Prompts(Fields):
    prompts: list[str | list[TokenId]]


def stream(
    model: LoadedModel, variant: Variant, prompts: Sequence[Prompt], settings: Settings
) -> Generator[Completion, None, None]:
    """What each step adds to each answer. Closing it cancels them."""
    arrived: deque[Completion] = deque()
    settings = settings.over(variant.text.defaults)
    numbers = model.start(variant, prompts, settings, USUAL_TOKENS, arrived.append)
    try:
        unfinished = len(numbers)
        while unfinished:
            while not arrived:
                model.wait_and_deliver()
            delta = arrived.popleft()
            if delta.error:
                raise Error(delta.error)
            yield delta
            if delta.is_last:
                unfinished -= 1
    finally:
        model.cancel(numbers)


def _as_lists(value: Any) -> Any:
    """Of arrays and tensors."""
    return value.tolist() if hasattr(value, "tolist") else value


class LLM:
    """A model that generates, with the flags of `headrace chat` as its options.

    The keyword arguments of its methods are the settings of docs/generating.md. Bad input raises
    InputError. Calls from several threads take turns. Of several adapters, a call names one
    as `adapter`.
    """

    @method_takes(LlmOptions)
    def __init__(self, options: LlmOptions) -> None:
        self._options = options
        self._model = LoadedModel(options.need("model"), options, guides=True, loads=False)
        self._model.load_with_media(options.media_ram)
        self._turn = threading.Lock()
        # Also at exit, so that the lasting cache gets its last blocks.
        self._close = weakref.finalize(self, self._model.close)

    @property
    def plan(self) -> dict[str, Any]:
        return self._model.plan

    def statistics(self) -> dict[str, Any]:
        return self._model.statistics()

    def generate(
        self, prompts: Any, *, adapter: str | None = None, **settings: Any
    ) -> list[Completion]:
        """Continues a prompt, which is text or token ids, or each of a list of them at once.

        Returns `n` answers for each prompt, in order.
        """
        own = settings_of(self._options, settings)
        prompts = _as_lists(prompts)
        if isinstance(prompts, list | tuple):
            prompts = [_as_lists(prompt) for prompt in prompts]
        is_one = isinstance(prompts, str) or (
            isinstance(prompts, Sequence) and bool(prompts) and isinstance(prompts[0], int)
        )
        listed = checked(_Prompts, {"prompts": [prompts] if is_one else prompts}).prompts
        variant = self._model.variant(adapter)
        drafts = variant.text.prompts.draft_plain(listed, own)
        return self._complete(variant, compile_grammar(drafts), own)

    def chat(self, messages: Sequence[Message], **settings: Any) -> Completion:
        """Answers one conversation."""
        if settings.get("n") not in (None, 1):
            raise InputError("n: `chat` gives one answer\n  Use `chat_many`.")
        return self.chat_many([messages], **settings)[0]

    def chat_many(
        self,
        conversations: Sequence[Sequence[Message]],
        *,
        adapter: str | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Answers each of these at once. Returns `n` answers for each, in order."""
        own = settings_of(self._options, settings, is_chat=True)
        chats = [chat_of(self._options, each, settings) for each in conversations]
        variant = self._model.variant(adapter)
        answers: list[Completion] = []
        for prompts in self._groups(variant.text.prompts.chat(chat, own) for chat in chats):
            answers += self._complete(variant, prompts, own)
            prompts.clear()
        return [replace(answer, index=index) for index, answer in enumerate(answers)]

    def _groups(self, prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
        """As many at a time as there is room for the media of."""
        group: list[Prompt] = []
        held_bytes = decoding_bytes = 0
        for prompt in prompts:
            self._model.check_room(prompt)
            held_bytes += prompt.media_bytes
            decoding_bytes = max(decoding_bytes, prompt.decoding_bytes)
            if held_bytes + decoding_bytes > self._model.media_room_bytes:
                yield group
                group, held_bytes, decoding_bytes = [], prompt.media_bytes, prompt.decoding_bytes
            group.append(prompt)
        yield group

    def _complete(
        self, variant: Variant, prompts: Sequence[Prompt], settings: Settings
    ) -> list[Completion]:
        with self._turn, closing(stream(self._model, variant, prompts, settings)) as deltas:
            return gather(deltas, len(prompts) * settings.n)

    def close(self) -> None:
        """Frees its memory, and the lock on its `kv_dir`."""
        with self._turn:
            self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
