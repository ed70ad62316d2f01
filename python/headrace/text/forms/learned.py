"""Calls in a form that is learned from the chat template, as newer Mistral's and DeepSeek's are.

It can be any in which fixed text surrounds each function's name and its arguments in JSON.
"""

import json
import re
from contextlib import suppress
from typing import Any

from headrace.errors import InputError
from headrace.text.answer import Functions
from headrace.text.fitting import ANSWER, QUESTION, Abilities, calling
from headrace.text.forms.form import Form
from headrace.text.rules import Rules, literal
from headrace.text.template import ChatTemplate, Message
from headrace.text.tool_calls import ToolCall, json_at, make_call, with_short_ids
from headrace.text.turns import shared_length

_ID = "idONE0000"
_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_CALL = r'CALLED_(?:ONE|TWO)(.*?)\{\s*"KEY":\s*1\s*\}'


def _calls_alone(template: ChatTemplate, message: Message) -> str:
    """What a turn with calls has in place of an answer. Nothing, unless it ends as that does."""
    start, _, end = template.render([QUESTION, ANSWER]).partition(ANSWER["content"])
    text = template.render([QUESTION, message]).replace("idTWO0000", _ID)
    # By whole markers, so that none is cut where two begin alike.
    own, opening = (re.findall(f"{_MARKER}|.", each, re.DOTALL) for each in (text, start))
    calls = "".join(own[shared_length(own, opening) :])
    return calls.removesuffix(end) if end and calls.find(end) == len(calls) - len(end) else ""


def _pattern(text: str) -> str:
    """White space and ids are free."""
    return r"\s*".join(["", *map(re.escape, text.split()), ""]).replace(_ID, r"[\w-]*")


class Learned(Form):
    """HEAD name MIDDLE arguments, then any number of BETWEEN name MIDDLE arguments, and TAIL."""

    name = "its own"

    def __init__(self, head: str, middle: str, between: str, tail: str, takes_text: bool) -> None:
        self._head, self._middle, self._between, self._tail = head, middle, between, tail
        self._takes_text = takes_text
        self.opener, self.closer = re.findall(rf"{_MARKER}|\S+", head)[0], ""

    @classmethod
    def of(cls, source: str) -> "Learned | None":
        template = ChatTemplate(source, "", {"bos_token": "", "eos_token": "</s>"})
        for arguments in ({"KEY": 1}, '{"KEY": 1}'):
            with suppress(InputError):
                text = _calls_alone(
                    template, calling("CALLED_ONE", "CALLED_TWO", arguments=arguments)
                )
                found = re.fullmatch(f"(.*?){_CALL}(.*?){_CALL}(.*)", text, re.DOTALL)
                if found and found[1].strip() and found[2] == found[4] and "CALLED" not in found[2]:
                    return cls(found[1], found[2], found[3], found[5], isinstance(arguments, str))
                if repr(arguments) not in text:
                    break  # It takes an object, and writes that in some other way.
        return None

    @property
    def call_markers(self) -> list[str]:
        return re.findall(_MARKER, self._head + self._middle + self._between + self._tail)

    def writes_calls(self, can: Abilities) -> bool:
        return True

    def fit_calls(self, can: Abilities, messages: list[Message]) -> list[Message]:
        def as_text(call: dict[str, Any]) -> dict[str, Any]:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            return call | {"function": call["function"] | {"arguments": arguments}}

        return [
            m | {"tool_calls": list(map(as_text, m["tool_calls"]))}
            if self._takes_text and "tool_calls" in m
            else m
            for m in with_short_ids(messages)
        ]

    def parse_calls(self, text: str, functions: Functions) -> tuple[list[ToolCall], str]:
        calls: list[ToolCall] = []
        at, before = 0, self._head
        with suppress(ValueError, RecursionError):
            while start := re.compile(
                rf"{_pattern(before)}([\w.-]{{1,256}}?){_pattern(self._middle)}(?=\{{)"
            ).match(text, at):
                arguments, end = json_at(text, start.end())
                calls.append(make_call(start[1], arguments))
                at, before = end, self._between
        tail = re.compile(_pattern(self._tail)).match(text, at) if calls else None
        return calls, text[tail.end() if tail else at :]

    def _spelled(self, rules: Rules, text: str) -> str:
        pieces = filter(None, re.split(f"({_MARKER}|{_ID})", text))
        return " ".join("/[A-Za-z0-9]{9}/" if p == _ID else rules.marker(p) for p in pieces)

    def call_rule(self, rules: Rules, name: str, schema: dict[str, Any]) -> str:
        return f"{literal(name)} {self._spelled(rules, self._middle)} {rules.json(schema)}"

    def calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        head, between, tail = (
            self._spelled(rules, text) for text in (self._head.lstrip(), self._between, self._tail)
        )
        return f"{head} {call} {f'({between} {call})*' if several else ''} {tail}"
