"""From text or messages to a prompt's token ids, with what its answer must follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace import _engine
from headrace.errors import InputError, SettingError
from headrace.infer.settings import AllowedChoice, ChatFields, NamedChoice, Settings
from headrace.media.files import MediaFile
from headrace.media.processor import Placed, Processor, memory_of
from headrace.text.codec import Codec
from headrace.text.fitting import abilities_of
from headrace.text.forms import FORMS, Conventions, Form, form_of
from headrace.text.messages import bind_media, clean_messages, media_of, show, with_system

if TYPE_CHECKING:
    from headrace.text.grammar import Grammars, Guide


_PLAIN = Conventions(Form())


@dataclass
class Prompt:
    ids: list[int]
    end_ids: list[int]
    is_chat: bool = False
    conventions: Conventions = _PLAIN
    guide: "Guide | None" = None
    first_echoed: int = 0  # With `echo`, scores start here. The text is echoed only whole.
    make_guide: "Callable[[], Guide] | None" = None  # Until `compile_grammar`.
    skips_space: bool = False  # The answer's first space is the template's, and not its own.
    placed: list[Placed] = field(default_factory=list)
    processor: Processor | None = None

    @property
    def media(self) -> list[_engine.Medium]:
        """With their content, which is decoded at the first use."""
        return self.processor.fill(self.placed) if self.processor else []

    @property
    def media_bytes(self) -> int:
        """What `media` and their files hold."""
        return memory_of(self.placed)[0]

    @property
    def decoding_bytes(self) -> int:
        """What making `media` takes beside that."""
        return memory_of(self.placed)[1]

    @property
    def cache_ids(self) -> list[int]:
        """For planners: those of two prompts are alike as far as their keys and values are."""
        ids = list(self.ids) if self.placed else self.ids
        for each in self.placed:
            at, own = each.medium.first_token, int.from_bytes(each.digest[:4], "big") >> 1
            ids[at : at + each.tokens] = [own] * each.tokens
        return ids


def compile_grammar(prompts: list[Prompt]) -> list[Prompt]:
    """Of one request. They share one grammar, and its limits."""
    if prompts and (make := prompts[0].make_guide):
        guide = make()
        for prompt in prompts:
            prompt.guide, prompt.make_guide = guide, None
    return prompts


def _functions_of(tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    functions = {}
    for tool in tools:
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise SettingError(f"tools: a tool needs a function name, but is {show(tool)}", "tools")
        if function.get("strict") not in (None, False, True):
            raise SettingError("tools: strict must be true or false", "tools")
        functions[function["name"]] = function
    return functions


def _callable(chat: ChatFields, functions: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The functions that tool_choice lets the model call, and whether it must."""
    choice, names = chat.tool_choice, list(functions)
    if isinstance(choice, NamedChoice):
        mode, names = "required", [choice.function.name]
    elif isinstance(choice, AllowedChoice):
        mode, names = choice.allowed_tools.mode, list(_functions_of(choice.allowed_tools.tools))
    else:
        mode = choice
    for name in (name for name in names if name not in functions):
        raise SettingError(f"tool_choice: {show(name)} is not in tools", "tool_choice")
    if mode == "required" and not names:
        raise SettingError('tool_choice: "required" needs tools', "tool_choice")
    return {name: functions[name] for name in names if mode != "none"}, mode == "required"


class Prompts:
    """Any thread may use it."""

    def __init__(
        self, codec: Codec, vocabulary: int, end_ids: Sequence[int], system: str | None = None
    ) -> None:
        self._codec, self._system = codec, system
        self._vocabulary = vocabulary
        self._end_ids = [token for token in end_ids if 0 <= token < vocabulary]
        self.context = 0
        self.folder: Path | None = None  # Where the paths of media start. With none, none is read.

    @cached_property
    def _chat_end_ids(self) -> list[int]:
        more = [token for token in self._codec.turn_end_ids() if token < self._vocabulary]
        id_of = self._codec.tokenizer.token_to_id
        inner = [id_of(f.inner_end) for f in FORMS if f.inner_end and not self._lacking(f)]
        return [token for token in dict.fromkeys(self._end_ids + more) if token not in inner]

    def _lacking(self, form: Form) -> list[str]:
        return [text for text in form.tokens if self._codec.tokenizer.token_to_id(text) is None]

    @cached_property
    def grammars(self) -> "Grammars":
        from headrace.text.grammar import Grammars

        return Grammars(self._codec, self._vocabulary, self._chat_end_ids)

    @property
    def grammar_bytes(self) -> int:
        """What the processes for grammars may take, once they have been asked for."""
        return self.grammars.size_bytes if "grammars" in vars(self) else 0

    def close(self) -> None:
        if self.grammar_bytes:
            self.grammars.close()

    def plain(self, prompt: str | Sequence[int], settings: Settings) -> Prompt:
        return compile_grammar(self.draft_plain([prompt], settings))[0]

    def chat(self, chat: ChatFields, settings: Settings) -> Prompt:
        """Its images are not decoded yet, so damage shows only at the use of its `media`."""
        return compile_grammar([self.draft_chat(chat, settings)])[0]

    def draft_plain(self, given: Sequence[str | Sequence[int]], settings: Settings) -> list[Prompt]:
        """A draft's grammar is still to be compiled, which may take long."""
        framed = settings.add_special_tokens is not False
        listed = [self._encode(one, framed) if isinstance(one, str) else list(one) for one in given]
        self._check_room(max(map(len, listed), default=0), settings)
        content = settings.constraint
        make = partial(self.grammars.guide, content, (), _PLAIN) if content else None
        ends = self._ends(self._end_ids, settings, make is not None)
        return [Prompt(ids, ends, make_guide=make) for ids in listed]

    def draft_chat(self, chat: ChatFields, settings: Settings) -> Prompt:
        if settings.add_special_tokens:
            name = "add_special_tokens"
            raise SettingError(f"{name}: a chat has only those of its template", name)
        offered = _functions_of(chat.tools)
        functions, is_forced = _callable(chat, offered)
        text, source, files = self.render(chat)
        form, content = form_of(source), None if is_forced else settings.constraint
        if lacking := self._lacking(form):
            raise InputError(f"the chat template is {form.name}'s, but {lacking[0]} is not a token")
        is_off = chat.template_kwargs(source).get("enable_thinking") is False
        thinks = not (is_off and chat.add_generation_prompt)
        is_held = bool(content or is_forced)
        text, reasoning = form.begin(text, source, thinks, bool(functions), is_held)
        can_wait = None not in map(self._codec.tokenizer.token_to_id, form.thought_tokens)
        if is_held and not can_wait:
            reasoning = "none"  # The grammar could not tell where it ends, and applies at once.
        conventions = Conventions(form, reasoning, functions)
        ids, placed = self._codec.encode_media_prompt(text, files, self.context)
        self._check_room(len(ids := self._whole(ids)), settings, placed)
        several = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedChoice)
        is_strict = any(function.get("strict") for function in functions.values())
        holds_calls = functions and (is_held or is_strict or not several or functions != offered)
        if offered and not (functions or content) and form.needs_ruling_out and can_wait:
            content = ("regex", "(?s:.*)")  # It allows no special token.

        def make() -> "Guide":
            grammars = self.grammars
            if not holds_calls:
                return grammars.guide(content, (), conventions)
            calls = grammars.calls(form, functions, several, is_forced, not is_held)
            own = content if is_held else grammars.free_text(form, offered)
            return grammars.guide(own, calls, conventions)

        is_guided = bool(content or holds_calls)
        ends = self._ends(self._chat_end_ids, settings, is_guided)
        prompt = Prompt(ids, ends, True, conventions, make_guide=make if is_guided else None)
        prompt.placed, prompt.processor = placed, self._codec.processor if placed else None
        can = abilities_of(self._codec.template(bool(chat.tools)))
        prompt.skips_space = can.spaces_answers and chat.add_generation_prompt and not content
        return prompt

    def render(self, chat: ChatFields) -> tuple[str, str, list[MediaFile]]:
        """The prompt's text, the source of the template, and the files that the text marks."""
        messages = clean_messages(chat.messages, "messages", is_history=True)
        messages = with_system(bind_media(messages, self.folder), self._system)
        opens, variables = chat.add_generation_prompt, chat.template_kwargs
        text, source = self._codec.render_prompt(messages, list(chat.tools), opens, variables)
        return text, source, media_of(messages)

    def _encode(self, text: str, framed: bool) -> list[int]:
        return self._whole(self._codec.encode_prompt(text, self.context, framed))

    def _whole(self, ids: list[int] | None) -> list[int]:
        if ids is None:
            raise self._too_long("the prompt has more tokens than that")
        return ids

    def _too_long(self, cause: str) -> SettingError:
        message = f"the maximum context length is {self.context} tokens, but {cause}"
        return SettingError(message, None, "context_length_exceeded")

    def _check_room(self, tokens: int, settings: Settings, media: Sequence[Placed] = ()) -> None:
        wanted = 1 if settings.max_tokens is None else settings.max_tokens
        if tokens + wanted > self.context:
            share = f", {sum(each.tokens for each in media)} of them for media," * bool(media)
            raise self._too_long(f"the prompt has {tokens}{share} and the answer needs {wanted}")

    def _ends(self, usual: list[int], settings: Settings, is_guided: bool) -> list[int]:
        """A grammar ends with a chat's end tokens, whatever the settings."""
        own = self._chat_end_ids if is_guided else [] if settings.ignore_eos else usual
        return own + settings.stop_token_ids
