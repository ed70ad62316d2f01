"""From text or messages to a prompt's token ids, with what its answer must follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from headrace.data.messages import show
from headrace.errors import InputError
from headrace.inference.settings import ChatFields, NamedChoice, SettingError, Settings
from headrace.text.answer import Conventions
from headrace.text.codec import Codec
from headrace.text.forms import FORMS, Form, form_of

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


def _functions_of(tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    functions = {}
    for tool in tools:
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise SettingError(f"tools: a tool needs a function name, but is {show(tool)}", "tools")
        functions[function["name"]] = function
    return functions


class Prompts:
    """Any thread may use it."""

    def __init__(
        self, codec: Codec, vocabulary: int, end_ids: Sequence[int], system: str | None = None
    ) -> None:
        self._codec, self._system = codec, system
        self._vocabulary = vocabulary
        self._end_ids = [token for token in end_ids if 0 <= token < vocabulary]
        self.context = 0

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

    def plain(self, prompt: str | Sequence[int], settings: Settings) -> Prompt:
        ids = self._encode(prompt, True) if isinstance(prompt, str) else list(prompt)
        return self._finish(Prompt(ids, self._end_ids), settings, settings.constraint)

    def chat(self, chat: ChatFields, settings: Settings) -> Prompt:
        functions = _functions_of(chat.tools)
        text, source = self.render(chat)
        form, constraint = form_of(source), settings.constraint
        if lacking := self._lacking(form):
            raise InputError(f"the chat template is {form.name}'s, but {lacking[0]} is not a token")
        forced = self._forced_functions(chat, functions)
        calls = bool(forced or (functions and chat.tool_choice == "auto" and not constraint))
        if forced:
            several = chat.parallel_tool_calls and chat.tool_choice == "required"
            constraint = ("lark", self.grammars.calls_in_lark(form, forced, several))
        is_off = chat.template_kwargs(source).get("enable_thinking") is False
        thinks = not (is_off and chat.add_generation_prompt)
        text, reasoning = form.begin(text, source, thinks, calls, constraint is not None)
        can_wait = None not in map(self._codec.tokenizer.token_to_id, form.thought_tokens)
        if constraint and not can_wait:
            reasoning = "none"  # The grammar could not tell where it ends, and applies at once.
        elif functions and not calls and not constraint and form.needs_ruling_out and can_wait:
            constraint = ("regex", "(?s:.*)")  # It allows no special token.
        conventions = Conventions(form, reasoning, functions if calls else {})
        prompt = Prompt(self._encode(text, False), self._chat_end_ids, True, conventions)
        return self._finish(prompt, settings, constraint)

    def render(self, chat: ChatFields) -> tuple[str, str]:
        """The prompt's text, and the source of the template."""
        opens = chat.add_generation_prompt
        return self._codec.render_prompt(
            chat.messages, list(chat.tools), self._system, opens, chat.template_kwargs
        )

    @staticmethod
    def _forced_functions(chat: ChatFields, functions: dict[str, Any]) -> dict[str, Any]:
        if isinstance(chat.tool_choice, NamedChoice):
            name = chat.tool_choice.function.name
            if name not in functions:
                raise SettingError(f"tool_choice: {show(name)} is not in tools", "tool_choice")
            return {name: functions[name]}
        if chat.tool_choice == "required" and not functions:
            raise SettingError('tool_choice: "required" needs tools', "tool_choice")
        return functions if chat.tool_choice == "required" else {}

    def _encode(self, text: str, framed: bool) -> list[int]:
        ids = self._codec.encode_prompt(text, self.context, framed)
        if ids is None:
            raise self._too_long("the prompt has more tokens than that")
        return ids

    def _too_long(self, cause: str) -> SettingError:
        message = f"the maximum context length is {self.context} tokens, but {cause}"
        return SettingError(message, None, "context_length_exceeded")

    def _finish(
        self, prompt: Prompt, settings: Settings, constraint: tuple[str, Any] | None
    ) -> Prompt:
        wanted = 1 if settings.max_tokens is None else settings.max_tokens
        if len(prompt.ids) + wanted > self.context:
            raise self._too_long(f"the prompt has {len(prompt.ids)} and the answer needs {wanted}")
        if constraint:
            prompt.guide = self.grammars.guide(*constraint, prompt.conventions)
            # A grammar ends with one of these, whatever the settings.
            prompt.end_ids = self._chat_end_ids
        elif settings.ignore_eos:
            prompt.end_ids = []
        prompt.end_ids = prompt.end_ids + settings.stop_token_ids
        return prompt
