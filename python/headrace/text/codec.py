"""The one path from text or messages to token ids and labels."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.errors import InputError
from headrace.files import is_unicode, read_model_config, read_object, read_text
from headrace.media.files import Kind, MediaFile
from headrace.media.layouts import Siglip
from headrace.media.processor import Placed, Processor
from headrace.text.chats import Chats
from headrace.text.forms import form_of
from headrace.text.markers import PLAIN, check_unreserved
from headrace.text.messages import clean_tools, media_of
from headrace.text.placing import Placing
from headrace.text.template import DEFAULT_TEMPLATE, ChatTemplate, Message
from headrace.text.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    from tokenizers import AddedToken, Encoding, Tokenizer

IGNORED = -100
# Well above what real text has.
CHARACTERS_PER_TOKEN = 16
_COUNTED_CHARACTERS = 16384
_OVERLAP_CHARACTERS = 512
NAMED_TEMPLATES = "additional_chat_templates"


@dataclass
class Example:
    """As in Transformers, labels are not shifted."""

    ids: list[int]
    labels: list[int]
    left_out: str = ""  # What the chat template did not render.
    mark: bool = False  # For KTO, whether its answer is a good one.
    media: list[Placed] = field(default_factory=list)


def _span(encoding: "Encoding", token: int) -> tuple[int, int]:
    """Asking for a few is far quicker than listing all offsets."""
    return encoding.token_to_chars(token) or (0, 0)


def _token_from(encoding: "Encoding", character: int) -> int:
    """The first token that starts there or later."""
    return bisect_left(range(len(encoding)), character, key=lambda i: _span(encoding, i)[0])


def _unnormalised(token: "AddedToken") -> "AddedToken":
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return type(token)(token.content, **flags, normalized=False)


def _check_characters(text: str) -> None:
    if not is_unicode(text):
        raise InputError("the text has half of a surrogate pair, which is no character")


class Codec:
    """A model's tokenizer and chat template. Each loads at first use: token rows need neither."""

    def __init__(
        self,
        folder: Path,
        template_file: Path | None = None,
        processor_file: Path | None = None,
        processor: Processor | None = None,
    ) -> None:
        """`processor_file` stands in for the folder's chat_template.json."""
        self._folder, self.files = folder, TokenizerFiles(folder)
        self._processor = processor
        self._processor_file = processor_file or folder / "chat_template.json"
        self._own_template = template_file and (read_text(template_file), str(template_file))
        if self._own_template:
            # Even unused, it goes into the export.
            ChatTemplate(*self._own_template, {})
        self._templates: dict[str, ChatTemplate] = {}  # By their source.
        self._sources: dict[bool, tuple[str, str]] = {}
        self._chats: dict[ChatTemplate, Chats] = {}
        self._framing: tuple[list[int], list[int]] = ([], [])
        self.now = datetime.now()  # What templates date all examples with.
        self.used_end_ids: set[int] = set()
        self.uses_default_template = False

    @property
    def modalities(self) -> set[str]:
        """That the model has an encoder for."""
        return self._processor.modalities if self._processor else set()

    @property
    def processor(self) -> Processor:
        if self._processor is None:
            raise InputError("this model takes only text")
        return self._processor

    @property
    def _images(self) -> type[Siglip]:
        return self._processor.family if self._processor else Siglip

    @property
    def has_tokenizer(self) -> bool:
        return self.files.path.exists()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from tokenizers import normalizers

        tokenizer = self.files.load()
        # The post-processor frames plain text, but it also trims the offsets that masks rely on.
        probe = tokenizer.encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._framing = (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else ([], [])
        tokenizer.post_processor = None
        # Added tokens are looked for before the text is normalised, unless they ask for after.
        own_steps = tokenizer.normalizer
        tokenizer.add_tokens(
            [
                _unnormalised(token)
                for token in tokenizer.get_added_tokens_decoder().values()
                if token.normalized
                and (own_steps is None or own_steps.normalize_str(token.content) == token.content)
            ]
        )
        steps = [normalizers.Replace(PLAIN, ""), *([own_steps] if own_steps is not None else [])]
        tokenizer.normalizer = normalizers.Sequence(steps)
        return tokenizer

    @cached_property
    def _end_ids(self) -> dict[str, list[int]]:
        """Those that the configs give for bos_token and eos_token."""
        # An adapter has only the second.
        configs = [
            read_model_config(self._folder / n) for n in ("config.json", "generation_config.json")
        ]
        found: dict[str, list[int]] = {"bos_token": [], "eos_token": []}
        for (name, ids), config in itertools.product(found.items(), configs):
            stated = config.get(f"{name}_id")
            listed = stated if isinstance(stated, list) else [stated]
            ids += [number for number in listed if type(number) is int and 0 <= number < 2**31]
        return found

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and so on. Older folders give them only as ids in config.json."""
        lacking = {k: ids for k, ids in self._end_ids.items() if k not in self.files.settings}
        tokens = {k: self.tokenizer.id_to_token(ids[0]) for k, ids in lacking.items() if ids}
        return {k: token for k, token in tokens.items() if token} | self.files.named_tokens

    def named_id(self, name: str) -> int | None:
        """Of bos_token, eos_token and so on."""
        number: int | None = self.tokenizer.token_to_id(self.named_tokens.get(name, ""))
        return number

    def _template_source(self, with_tools: bool) -> tuple[str, str]:
        if self._own_template:
            return self._own_template
        names = ["chat_template.jinja", f"{NAMED_TEMPLATES}/default.jinja"]
        for name in [f"{NAMED_TEMPLATES}/tool_use.jinja"] * with_tools + names:
            if (path := self._folder / name).exists():
                return read_text(path), str(path)
        stated = self.files.settings.get("chat_template")
        if isinstance(stated, list):
            named = {
                item.get("name"): item.get("template") for item in stated if isinstance(item, dict)
            }
            stated = (with_tools and named.get("tool_use")) or named.get("default")
        if stated and isinstance(stated, str):
            return stated, str(self._folder / "tokenizer_config.json")
        stated = read_object(self._processor_file).get("chat_template")
        if stated and isinstance(stated, str):
            return stated, str(self._processor_file)
        self.uses_default_template = True
        return DEFAULT_TEMPLATE, str(self._folder)

    def template_to_save(self) -> str | None:
        """The template that an export needs and that its source lacks."""
        if self._own_template:
            return self._own_template[0]
        return DEFAULT_TEMPLATE if self.uses_default_template else None

    @property
    def has_template(self) -> bool:
        return (
            self._template_source(False)[0] != DEFAULT_TEMPLATE
            or (self._folder / "chat_template.jinja").exists()
        )

    def template(self, with_tools: bool) -> ChatTemplate:
        if with_tools not in self._sources:
            self._sources[with_tools] = self._template_source(with_tools)
        source, origin = self._sources[with_tools]
        if source not in self._templates:
            known = self.named_tokens | {"strftime_now": lambda form: self.now.strftime(form)}
            template = ChatTemplate(source, origin, known)
            template.mend, template.image_text = form_of(source).mend, self._images.written
            self._templates[source] = template
        return self._templates[source]

    def _chats_of(self, with_tools: bool) -> Chats:
        if (template := self.template(with_tools)) not in self._chats:
            added = self.tokenizer.get_added_tokens_decoder()
            ends = [added[i].content for ids in self._end_ids.values() for i in ids if i in added]
            ends += [self.named_tokens.get(name, "") for name in self._end_ids]
            special = {token.content: token.special for token in added.values()}
            self._chats[template] = Chats(template, special, [*ends, *self._images.tokens])
        return self._chats[template]

    def render_prompt(
        self,
        messages: list[Message],
        tools: list[Any],
        opens_answer: bool,
        variables: Callable[[str], dict[str, Any]],
    ) -> tuple[str, str]:
        """Of clean messages and a client's tools: the text, and the source of the template.

        `variables` gives the template's own, from its source.
        """
        chats = self._chats_of(bool(tools))
        source = chats.template.source
        dated = {"strftime_now": datetime.now().strftime} | variables(source)
        return chats.prompt(messages, clean_tools(tools), dated, opens_answer), source

    def turn_end_ids(self) -> list[int]:
        """The tokens that end an answer: the one that training labels, and the tokenizer's own."""
        with suppress(InputError):
            self._note_ends(self._chats_of(False))
        named = self.named_id("eos_token")
        return sorted(self.used_end_ids) + ([] if named is None else [named])

    def _note_ends(self, chats: Chats) -> None:
        """A token that only closes earlier turns, or parts of one, must not stop generation."""
        for end in filter(None, (chats.finder.end_tokens[0], chats.form.call_end)):
            if (number := self.tokenizer.token_to_id(end)) is not None:
                self.used_end_ids.add(number)

    def _encode(self, text: str, max_tokens: int) -> "Encoding":
        """Somewhat more than `max_tokens`, without the memory that a whole huge text takes."""
        _check_characters(text)
        characters = CHARACTERS_PER_TOKEN * (max_tokens + 64)
        while True:
            encoding = self.tokenizer.encode(text[:characters], add_special_tokens=False)
            if characters >= len(text) or len(encoding) > max_tokens + 64:
                return encoding
            characters *= 4

    def encode_prompt(self, text: str, max_tokens: int, framed: bool) -> list[int] | None:
        """With `framed`, one start token if the tokenizer adds it. None if it is far too long."""
        _check_characters(text)

        def encode(part: str) -> list[int]:
            # The batch form lets other threads run.
            return list(self.tokenizer.encode_batch_fast([part], add_special_tokens=False)[0].ids)

        # Counting in parts refuses a huge text without the memory that it would take whole.
        counted = 0
        for at in range(0, len(text) if len(text) > max_tokens else 0, _COUNTED_CHARACTERS):
            ids = encode(text[at : at + _COUNTED_CHARACTERS])
            counted += len(ids) - CHARACTERS_PER_TOKEN
            if counted > max_tokens:
                return None
        if not max_tokens < len(text) <= _COUNTED_CHARACTERS:
            ids = encode(text)
        start = self._framing[0] if framed else []
        return ids if ids[: len(start)] == start else start + ids

    def _placeholder(self, modality: Kind) -> str:
        """A composed model has none of its own. Any token will do that no text merges with."""
        own = self._images.tokens if modality == "image" else ()
        for token in (token for token in own if self.tokenizer.token_to_id(token) is None):
            raise InputError(f"{self.files.path}: images need the token {token}, which it lacks")
        named = (self.named_tokens.get(name) for name in ("pad_token", "eos_token"))
        if (found := next(filter(None, [*own, *named]), None)) is None:
            raise InputError(f"{self.files.path}: media need a pad_token or an eos_token")
        return found

    def _placing(self, text: str, files: list[MediaFile], checks: bool, max_tokens: int) -> Placing:
        return Placing(
            text,
            files,
            lambda file: self.processor.place(file, checks),
            self._placeholder,
            max_tokens,
        )

    def encode_media_prompt(
        self, text: str, files: list[MediaFile], max_tokens: int
    ) -> tuple[list[int] | None, list[Placed]]:
        """As `encode_prompt`, of what `render_prompt` gave. No image is decoded yet."""
        # Each is read once, so that its digest and its content cannot differ.
        placing = self._placing(
            text, [replace(f, content=f.read()) for f in files], False, max_tokens
        )
        ids = self.encode_prompt(placing.text, max_tokens, False)
        if ids is None or not files:
            return ids, []
        return ids, placing.lengthen(self._encode(placing.text, len(ids)), ids)

    def _text_frame(self) -> tuple[list[int], list[int]]:
        """A start token if the tokenizer adds one, and an end token."""
        eos = self._encode(self.named_tokens.get("eos_token", ""), 0).ids
        return self._framing[0], self._framing[1] or eos

    def encode_text(self, text: str, max_tokens: int, ended: bool = True) -> Example:
        """One start token if the tokenizer adds it, the text, and one end token."""
        check_unreserved(text)
        ids = self._encode(text, max_tokens).ids
        start, end = self._text_frame()
        if ids[: len(start)] != start:
            ids = start + ids
        if ended and ids[-len(end) :] != end:
            ids = ids + end
        return Example(ids, list(ids))

    def _encode_parts(self, parts: Iterable[str]) -> Iterator[list[int]]:
        """The ids of the joined parts. Stretches overlap, so that no cut changes a token."""
        text, done = "", 0
        for part in parts:
            _check_characters(part)
            check_unreserved(part)
            for at in range(0, len(part), _COUNTED_CHARACTERS):
                if len(text) >= _COUNTED_CHARACTERS:
                    encoding = self.tokenizer.encode(text, add_special_tokens=False)
                    cut = len(text) - _OVERLAP_CHARACTERS
                    yield encoding.ids[_token_from(encoding, done) : _token_from(encoding, cut)]
                    first = max(_token_from(encoding, cut - _OVERLAP_CHARACTERS) - 1, 0)
                    kept = _span(encoding, first)[0]
                    text, done = text[kept:], cut - kept
                text += part[at : at + _COUNTED_CHARACTERS]
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        yield encoding.ids[_token_from(encoding, done) :]

    def encode_windows(self, parts: Iterable[str], length: int) -> Iterator[Example]:
        """One text of any size, as examples of at most `length` that predict each token once.

        Nothing predicts a window's first token, so that is the start token, or else the last one
        of the window before.
        """
        stretches = self._encode_parts(parts)
        ids = next(stretches)
        start, end = self._text_frame()
        ids = ids if ids[: len(start)] == start else start + ids
        for more in itertools.chain(stretches, [None]):
            ids += more if more is not None else end if ids[-len(end) :] != end else []
            while len(ids) > length:
                yield Example(ids[:length], ids[:length])
                ids[:length] = start[:1] or ids[length - 1 : length]
        yield Example(ids, list(ids))

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        trained: Collection[int],
        max_tokens: int,
        variables: Mapping[str, Any] | None = None,
    ) -> Example:
        """Labels the turns of the assistant's messages whose indices are in `trained`."""
        self._note_ends(chats := self._chats_of(bool(tools)))
        chat = chats.label(messages, tools, variables or {}, set(trained))
        placing = self._placing(chat.text, media_of(messages), True, max_tokens)
        encoding = self._encode(placing.text, max_tokens)
        ids, labels = encoding.ids, [IGNORED] * len(encoding)
        for spans, source in ((chat.trained, ids), (chat.untrained, labels.copy())):
            for start, end in (map(placing.moved, span) for span in spans):
                first = bisect_right(range(len(ids)), start, key=lambda i: _span(encoding, i)[1])
                last = _token_from(encoding, end)
                labels[first:last] = source[first:last]
        return Example(ids, labels, chat.left_out, media=placing.lengthen(encoding, ids, labels))
