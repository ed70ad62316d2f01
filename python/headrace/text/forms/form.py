"""What every form can do, as Qwen2.5 and Qwen3 do it. The others say where they differ."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.text import fitting
from headrace.text.answer import AnswerSplitter, Functions, Reasoning, Splitter
from headrace.text.rules import Rules, literal
from headrace.text.template import ChatTemplate, Message
from headrace.text.tool_calls import ToolCall, call_of, check_call_count, json_at

Chat = tuple[list[Message], list[Any] | None]  # Messages and tools.
Read = tuple[list[ToolCall], int]  # Calls, and where they end.


@dataclass(frozen=True)
class Conventions:
    """What to look for in an answer."""

    form: "Form"
    reasoning: Reasoning = "none"
    functions: Functions = field(default_factory=dict)  # With none, there are no calls.


class Form:
    """`<think>`, and then calls, each an object with a name inside `<tool_call>`."""

    name = "Qwen"
    think, think_label, end_think = "<think>", "", "</think>"
    after_thought = ""  # What the model expects next, where a grammar would not allow it.
    opener, closer, gap = "<tool_call>", "</tool_call>", "\n"
    arguments_key = "arguments"
    is_bare = False  # A call may start the answer with no opener.
    unclosed_call = ""  # How a call starts, if the model may write one without ending its thought.
    needs_ruling_out = False  # Only a grammar keeps the model from calling.
    tokens: tuple[str, ...] = ()  # Markers that the tokenizer must have.
    more_markers: tuple[str, ...] = ()  # Those that it may have, and that no template writes.
    call_end = ""  # A token that ends an answer with calls, in place of the turn's own.
    inner_end = ""  # A token that ends no answer, even if the model lists it.

    def is_in(self, template: str) -> bool:
        return Form.opener in template

    @property
    def call_markers(self) -> list[str]:
        return [self.opener, self.closer]

    @property
    def inline_markers(self) -> list[str]:
        """Tokens that the model's and the system's messages may spell, as `think` is."""
        return self.call_markers

    # From messages to a prompt.

    def fit(self, template: ChatTemplate, messages: list[Message], tools: list[Any] | None) -> Chat:
        """The chat as this template can render it, for training and serving alike."""
        can = fitting.abilities_of(template)
        if tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            if writes_calls := self.writes_calls(can):
                messages = self.fit_calls(can, messages)
            else:
                keeps_results = can.lists_tools and can.takes("user", "assistant", "tool")
                messages = fitting.spell_out_calls(messages, keeps_results)
            if tools and not can.lists_tools:
                messages, tools = fitting.spell_out_tools(messages, tools, not writes_calls), None
        return [
            fitting.with_thought_as_part(message)
            if message.get("reasoning_content") and can.wants_thought_as_part
            else message
            for message in fitting.arrange_roles(can, messages)
        ], tools or None

    def writes_calls(self, can: fitting.Abilities) -> bool:
        """Whether the template does. If not, they are spelled out in the answer's text."""
        return can.writes_calls and (can.lists_tools or self.is_in(can.source))

    def fit_calls(self, can: fitting.Abilities, messages: list[Message]) -> list[Message]:
        has_several = any(len(message.get("tool_calls", ())) > 1 for message in messages)
        if has_several and not can.writes_several_calls:
            check_call_count(messages)
            return fitting.one_call_each(messages)
        return messages

    def for_training(
        self, template: ChatTemplate, messages: list[Message]
    ) -> tuple[list[Message], bool]:
        """Comes before `fit`. Also says whether the template must be told to enable thinking."""
        return messages, False

    def mend(self, text: str) -> str:
        """Finishes in the rendered text what `fit` and `for_training` began."""
        return text

    def begin(
        self, prompt: str, template: str, thinks: bool, calls: bool, is_guided: bool
    ) -> tuple[str, Reasoning]:
        """The whole prompt, and where that leaves the reasoning."""
        if self.end_think not in template or prompt.rstrip().endswith(self.end_think):
            return prompt, "none"
        return prompt, "begun" if prompt.rstrip().endswith(self.think) else "may"

    # From an answer to its parts.

    def splitter(self, conventions: Conventions) -> tuple[Splitter, Collection[str]]:
        """Also the special tokens that it must be shown."""
        thinking = [self.think, self.end_think] if conventions.reasoning != "none" else []
        calling = self.call_markers if conventions.functions else []
        splitter = AnswerSplitter(self, conventions.reasoning, conventions.functions)
        return splitter, thinking + calling

    def parse_calls(self, text: str, functions: Functions) -> tuple[list[ToolCall], str]:
        """The whole calls at the start of `text`, and what is left of it."""
        between = re.compile(rf"(?:[\s;]|{re.escape(self.opener)})*")
        after = re.compile(rf"\s*(?:{re.escape(self.closer)})?\s*")
        calls: list[ToolCall] = []
        at = 0
        while start := between.match(text, at):
            try:
                found, end = self.read(text, start.end(), functions)
            except (ValueError, RecursionError):
                break
            calls += found
            at = rest.end() if (rest := after.match(text, end)) else end
        return calls, text[at:]

    def read(self, text: str, at: int, functions: Functions) -> Read:
        """What follows an opener. Raises ValueError if that is no call."""
        value, end = json_at(text, at)
        return [
            call_of(item) for item in (value if value and type(value) is list else [value])
        ], end

    # Grammars, in Lark.

    def call_rule(self, rules: Rules, name: str, schema: dict[str, Any]) -> str:
        """What `read` reads."""
        start = json.dumps({"name": name})[:-1] + f', "{self.arguments_key}": '
        return f'{literal(start)} {rules.json(schema)} "}}"'

    def calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        """A whole answer."""
        gap = f" {literal(self.gap)}? " if self.gap else " "
        one = gap.join([rules.marker(self.opener), call, rules.marker(self.closer)])
        return f"{one} ({gap}{one})*" if several else one

    @property
    def thought_tokens(self) -> Sequence[str]:
        """Between these a grammar holds off. With none, `enclose` makes room for reasoning."""
        return self.think, self.end_think

    def enclose(self, rules: Rules, grammar: str, conventions: Conventions) -> str:
        """The grammar of the whole answer, from that of its content or its calls."""
        return grammar
