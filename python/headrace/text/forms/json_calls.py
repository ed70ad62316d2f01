"""Llama 3's and Mistral's calls, which are JSON as Qwen's are."""

from headrace.text.answer import Functions
from headrace.text.fitting import Abilities
from headrace.text.forms.form import Form, Read
from headrace.text.rules import Rules
from headrace.text.template import Message
from headrace.text.tool_calls import with_short_ids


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
    """A list of objects. Newer models write `NAME[ARGS]OBJECT`, which is learned."""

    name = "Mistral"
    opener, closer = "[TOOL_CALLS]", ""

    def is_in(self, template: str) -> bool:
        return self.opener in template and "[ARGS]" not in template

    def fit_calls(self, can: Abilities, messages: list[Message]) -> list[Message]:
        return super().fit_calls(can, with_short_ids(messages))

    def calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'{rules.marker(self.opener)} "[" {call} {more} "]"'
