"""The one path from text or messages to token ids and labels."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.data.messages import clean_messages, clean_tools, with_system
from headrace.errors import InputError
from headrace.files import is_unicode, read_model_config, read_object, read_text
from headrace.text.forms import Form, channels, form_of, harmony
from headrace.text.template import DEFAULT_TEMPLATE, ChatTemplate, Message
from headrace.text.turns import RenderedChat, TurnFinder

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

IGNORED = -100
# Well above what real text has.
CHARACTERS_PER_TOKEN = 16
_COUNTED_CHARACTERS = 16384
_OVERLAP_CHARACTERS = 512
EARLIER_REASONING = "the reasoning of earlier turns"


@dataclass
class Example:
    """As in Transformers, labels are not shifted."""

    ids: list[int]
    labels: list[int]
    left_out: str = ""  # What the chat template did not render.


def _reasoning(message: Message, form: Form) -> str:
    inline = message["content"].rpartition(form.end_think)[0]
    inline = inline.replace(form.think + form.think_label, "", 1)
    return str(message.get("reasoning_content", inline)).strip()


def _left_out(
    template: ChatTemplate, chat: RenderedChat, messages: list[Message], tools: list[Any]
) -> str:
    if chat.omits_message:
        return "a message"
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    names = [function.get("name") for function in functions if isinstance(function, dict)]
    if any(isinstance(name, str) and name not in chat.text for name in names):
        return "the tools"
    form = form_of(template.source)
    for index, (start, end) in chat.turns.items():
        if (reasoning := _reasoning(messages[index], form)) not in chat.text[start:end]:
            kept_if_last = reasoning in template.render(messages[: index + 1], tools or None)
            return EARLIER_REASONING if kept_if_last else "reasoning"
    return ""


def _span(encoding: "Encoding", token: int) -> tuple[int, int]:
    """Asking for a few is far quicker than listing all offsets."""
    return encoding.token_to_chars(token) or (0, 0)


def _token_from(encoding: "Encoding", character: int) -> int:
    """The first token that starts there or later."""
    return bisect_left(range(len(encoding)), character, key=lambda i: _span(encoding, i)[0])


def _check_characters(text: str) -> None:
    if not is_unicode(text):
        raise InputError("the text has half of a surrogate pair, which is no character")


class Codec:
    """A model's tokenizer and chat template. Each loads at first use: token rows need neither."""

    def __init__(
        self, folder: Path, template_file: Path | None = None, processor_file: Path | None = None
    ) -> None:
        """`processor_file` stands in for the folder's chat_template.json."""
        self._folder = folder
        self._processor_file = processor_file or folder / "chat_template.json"
        self._own_template = template_file and (read_text(template_file), str(template_file))
        if self._own_template:
            # Even unused, it goes into the export.
            ChatTemplate(*self._own_template, {})
        self._templates: dict[tuple[bool, bool], ChatTemplate] = {}
        self._finders: dict[ChatTemplate, TurnFinder] = {}
        self._framing: tuple[list[int], list[int]] = ([], [])
        self.now = datetime.now()  # What templates date all examples with.
        self.used_end_ids: set[int] = set()
        self.uses_default_template = False

    @property
    def has_tokenizer(self) -> bool:
        return (self._folder / "tokenizer.json").exists()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer, normalizers

        path = self._folder / "tokenizer.json"
        if not self.has_tokenizer:
            raise InputError(
                f"text needs a tokenizer, but {self._folder} has no tokenizer.json\n"
                "  Transformers writes it: "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(MODEL)"
            )
        try:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises plain Exceptions.
            raise InputError(f"{path}: cannot be read: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # The post-processor frames plain text, but it also trims the offsets that masks rely on.
        probe = tokenizer.encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._framing = (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else ([], [])
        tokenizer.post_processor = None
        if tokenizer.token_to_id(channels.CHANNEL) is not None:
            # Special tokens are found before the text is normalised.
            steps = [normalizers.Replace(harmony.PLAIN, ""), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        return tokenizer

    @cached_property
    def _settings(self) -> dict[str, Any]:
        stated = read_object(self._folder / "tokenizer_config.json")
        return read_object(self._folder / "special_tokens_map.json") | stated

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and so on. Older folders give them only as ids in config.json."""
        tokens = {}
        config = read_object(self._folder / "generation_config.json")  # An adapter has no other.
        config |= read_model_config(self._folder / "config.json")
        for name in ("bos_token", "eos_token"):
            ids = config.get(f"{name}_id")
            first = ids[0] if isinstance(ids, list) and ids else ids
            if name not in self._settings and isinstance(first, int) and 0 <= first < 2**31:
                tokens[name] = self.tokenizer.id_to_token(first)
        for name, value in self._settings.items():
            if name.endswith("_token"):
                tokens[name] = value.get("content") if isinstance(value, dict) else value
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    def named_id(self, name: str) -> int | None:
        """Of bos_token, eos_token and so on."""
        number: int | None = self.tokenizer.token_to_id(self._named_tokens.get(name, ""))
        return number

    def _template_source(self, with_tools: bool) -> tuple[str, str]:
        if self._own_template:
            return self._own_template
        if (path := self._folder / "chat_template.jinja").exists():
            return read_text(path), str(path)
        stated = self._settings.get("chat_template")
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

    def template(self, with_tools: bool, thinks: bool = False) -> ChatTemplate:
        """With `thinks`, enable_thinking is on whatever the template's default."""
        if (with_tools, thinks) not in self._templates:
            source, origin = self._template_source(with_tools)
            known: dict[str, Any] = self._named_tokens | (
                {"enable_thinking": True} if thinks else {}
            )
            known |= {"strftime_now": lambda form: self.now.strftime(form)}
            template = ChatTemplate(source, origin, known, form_of(source).mend)
            self._templates[with_tools, thinks] = template
        return self._templates[with_tools, thinks]

    def render_prompt(
        self,
        messages: list[Any],
        tools: list[Any],
        system: str | None,
        opens_answer: bool,
        variables: Callable[[str], dict[str, Any]],
    ) -> tuple[str, str]:
        """Of a client's messages and tools: the text, and the source of the template.

        `variables` gives the template's own, from its source.
        """
        messages = with_system(clean_messages(messages, "messages"), system)
        template = self.template(bool(tools))
        messages, fitted = form_of(template.source).fit(template, messages, clean_tools(tools))
        extra = variables(template.source)
        return template.render(messages, fitted, prompt=opens_answer, extra=extra), template.source

    def turn_end_ids(self) -> list[int]:
        """The tokens that end an answer: the one that training labels, and the tokenizer's own."""
        with suppress(InputError):
            self._finder(self.template(False))
        named = self.named_id("eos_token")
        return sorted(self.used_end_ids) + ([] if named is None else [named])

    def _finder(self, template: ChatTemplate) -> TurnFinder:
        if template not in self._finders:
            tokens = self.tokenizer.get_added_tokens_decoder()
            added = {token.content: number for number, token in tokens.items()}
            finder = TurnFinder(template, [token for token in added if token.strip()])
            # A token that only closes earlier turns, or parts of one, must not stop generation.
            ends = (finder.end_tokens[0], form_of(template.source).call_end)
            self.used_end_ids.update(added[end] for end in ends if end in added)
            self._finders[template] = finder
        return self._finders[template]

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

    def _text_frame(self) -> tuple[list[int], list[int]]:
        """A start token if the tokenizer adds one, and an end token."""
        eos = self._encode(self._named_tokens.get("eos_token", ""), 0).ids
        return self._framing[0], self._framing[1] or eos

    def encode_text(self, text: str, max_tokens: int, ended: bool = True) -> Example:
        """One start token if the tokenizer adds it, the text, and one end token."""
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
    ) -> Example:
        """Labels the turns of the assistant's messages whose indices are in `trained`."""
        form = form_of((usual := self.template(bool(tools))).source)
        messages, thinks = form.for_training(usual, messages)
        finder = self._finder(self.template(bool(tools), thinks))
        # Fitting may join messages or part them, so each carries its own weight.
        weighted = [m | {"weight": i in trained} for i, m in enumerate(messages)]
        messages, tools = form.fit(finder.template, weighted, tools)
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m["weight"]]
        chat = finder.find(messages, tools, min(trained, default=0))
        chat = replace(chat, turns={index: chat.turns[index] for index in trained})
        for index, (start, end) in chat.turns.items():
            calls = messages[index].get("tool_calls", [])
            names = [call["function"]["name"] for call in calls if call.get("type") != "text"]
            if any(name not in chat.text[start:end] for name in names):
                raise InputError(
                    f"the chat template leaves out a tool call of message {index + 1}\n"
                    "  Give --chat-template a template that knows tools."
                )
        encoding = self._encode(chat.text, max_tokens)
        ids, labels = encoding.ids, [IGNORED] * len(encoding)
        for start, end in chat.turns.values():
            first = bisect_right(range(len(ids)), start, key=lambda i: _span(encoding, i)[1])
            last = _token_from(encoding, end)
            labels[first:last] = ids[first:last]
        return Example(ids, labels, _left_out(finder.template, chat, messages, tools or []))
