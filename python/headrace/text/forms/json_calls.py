"""Llama 3's and Mistral's calls, which are JSON as Qwen's are."""

import re
from typing import Any

from headrace.text.answer import Functions
from headrace.text.forms.form import Chat, Form, Read
from headrace.text.rules import Rules
from headrace.text.template import ChatTemplate, Message
from headrace.text.tool_calls import json_at, make_call, with_short_ids

_NAMED = re.compile(r"([\w.-]+)\[ARGS\]")


class Llama(Form):
    """One object, bare or after the opener."""

    name = "Llama"
    opener, closer = "<|python_tag|>", ""
    arguments_key = "parameters"
    is_bare = True

    def is_in(self, template: str) -> bool:
        return "ipython" in template and Form.opener not in template

    def read(self, text: str, at: int, functions: Functions) -> Read:
        calls, end = super().read(text, at, functions)
        # With no marker, only the name tells a call from an answer in JSON.
        if any(call.name not in functions for call in calls):
            raise ValueError("not a call")
        return calls, end

    def calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        return call


class Mistral(Form):
    """A list of objects, or in newer models `NAME[ARGS]OBJECT`."""

    name = "Mistral"
    opener, closer = "[TOOL_CALLS]", ""

    def is_in(self, template: str) -> bool:
        return self.opener in template

    @property
    def call_markers(self) -> list[str]:
        return [self.opener, "[ARGS]"]

    def fit(self, template: ChatTemplate, messages: list[Message], tools: list[Any] | None) -> Chat:
        return super().fit(template, with_short_ids(messages), tools)

    def read(self, text: str, at: int, functions: Functions) -> Read:
        if not (named := _NAMED.match(text, at)):
            return super().read(text, at, functions)
        arguments, end = json_at(text, named.end())
        return [make_call(named[1], arguments)], end

    def calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'{rules.marker(self.opener)} "[" {call} {more} "]"'
