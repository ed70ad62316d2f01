"""Gemma 4: a thought channel, and calls whose results follow inside the model's own turn.

A call is `call:NAME{key:VALUE,...}`. Values are as in JSON, but that keys are bare, and strings
stand between two QUOTE tokens with no escapes.
"""

import hashlib
import json
import re
from functools import lru_cache
from typing import Any

from headrace.errors import InputError
from headrace.text import schemas
from headrace.text.answer import Functions, Reasoning
from headrace.text.forms.form import Chat, Form, Read
from headrace.text.rules import Rules, literal
from headrace.text.template import ChatTemplate, Message
from headrace.text.tool_calls import check_call_count, json_at, make_call, with_short_ids

QUOTE = '<|"|>'
_NO_THOUGHT = "<|channel>thought\n<channel|>"
# Private-use characters that carry text past the template, to where it would not put it.
_EMPTY, _BEFORE, _AFTER = "\U0010fff5", "\U0010fff6", "\U0010fff7"
_HEAD = re.compile(r"(?:call)?:([^{(<\n]+)(?=\{)")
# A key may have colons of its own, so it ends at the one that a value follows.
_KEY = re.compile(r'([^{}\[\],":]+(?::[A-Za-z][\w.-]*)*?):(?=\s*(?:[<{\["]|[\w.+-]+\s*[,}]))')
_BARE = r'[^\s:,{}\[\]<"]+'
_SPACE = re.compile(r"\s*")


def _skip(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _key_at(text: str, at: int) -> tuple[str, int]:
    """It ends after the colon."""
    if bare := _KEY.match(text, at):
        return bare[1].strip(), bare.end()
    key, at = _value_at(text, at)
    if not isinstance(key, str) or not text.startswith(":", at):
        raise ValueError("not a key")
    return key, at + 1


def _value_at(text: str, at: int) -> tuple[Any, int]:
    """Plain JSON is read too. White space around the value is passed over."""
    at = _skip(text, at)
    value: Any
    if text.startswith(QUOTE, at):
        end = text.index(QUOTE, at + len(QUOTE))
        value, at = text[at + len(QUOTE) : end], end + len(QUOTE)
    elif closer := {"{": "}", "[": "]"}.get(text[at : at + 1]):
        items, at = [], _skip(text, at + 1)
        while not text.startswith(closer, at):
            key, at = _key_at(text, at) if closer == "}" else ("", at)
            item, at = _value_at(text, at)
            items.append((key, item))
            if not text.startswith((",", closer), at):
                raise ValueError("no comma")
            at = _skip(text, at + (text[at] == ","))
        value, at = dict(items) if closer == "}" else [item for _, item in items], at + 1
    elif text.startswith("None", at):  # As the first templates write null.
        value, at = None, at + len("None")
    else:
        value, at = json_at(text, at)
    return value, _skip(text, at)


class _Values:
    """Rules for the values of one function. What they cannot hold is written as plain JSON."""

    def __init__(self, rules: Rules, root: schemas.Schema) -> None:
        self._rules, self._root = rules, root
        self._quote = rules.marker(QUOTE)
        self._names: dict[bytes, str] = {}

    def rule(self, schema: Any) -> str:
        if (key := hashlib.sha256(json.dumps(schema).encode()).digest()) not in self._names:
            self._names[key] = name = self._rules.reserve()  # First, as a schema may hold itself.
            options = schemas.options(schema, self._root)
            self._rules.define(name, " | ".join(map(self._option, options)) or self._json(schema))
        return self._names[key]

    def _json(self, schema: Any) -> str:
        return self._rules.json(schemas.alone(schema, self._root))

    def _quoted(self, text: str) -> str:
        if QUOTE in text:
            raise InputError(f"tools: this model cannot write {QUOTE} in a string")
        return f"{self._quote} {literal(text)} {self._quote}"

    def _option(self, one: schemas.Schema) -> str:
        kind = one.get("type") if schemas.is_plain(one) else "other"
        if "const" in one:
            value = one["const"]
            return self._quoted(value) if isinstance(value, str) else literal(json.dumps(value))
        if kind is None:
            return self.rule(
                one | {"type": ["string", "number", "boolean", "null", "array", "object"]}
            )
        if kind == "string":
            text = self._rules.lexeme(self._rules.text(one, r'<\|"\|>'))
            return f"{self._quote} {text}{'' if one.get('minLength') else '?'} {self._quote}"
        if kind == "array" and (most := one.get("maxItems", "")) != 0:
            item, least = self.rule(one.get("items", {})), one.get("minItems", 0)
            more = f'("," {item}){{{max(least - 1, 0)},{most and most - 1}}}' if most != 1 else ""
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._object(one) if kind == "object" else self._json(one)

    def _object(self, one: schemas.Schema) -> str:
        if (free := schemas.free_values(one)) is not None:
            key = self._rules.lexeme(f"/{_BARE}( {_BARE})*:/")
            return f'"{{" ({key} {self.rule(free)} ("," {key} {self.rule(free)})*)? "}}"'
        # The rules for a field and those after it: if it is the first to be written, and if not.
        first = later = '"}"'
        # The templates sort them, so that is the order which the model knows.
        for key, own, is_needed in sorted(schemas.fields(one), key=lambda f: f[0].lower())[::-1]:
            is_bare = re.fullmatch(f"{_BARE}( {_BARE})*", key)
            start = literal(f"{key}:") if is_bare else f'{self._quoted(key)} ":"'
            rest = f"{start} {self.rule(own)} {later}"
            first = self._rules.add(rest if is_needed else f"{rest} | {first}")
            later = self._rules.add(f'"," {rest}' if is_needed else f'"," {rest} | {later}')
        return f'"{{" {first}'


@lru_cache(maxsize=4)
def _forgets_empty_thought(template: ChatTemplate) -> bool:
    """The larger models' prompts end with one, which their finished turns lack."""
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    prompt = template.render(chat[:1], prompt=True)
    return prompt.endswith(_NO_THOUGHT) and _NO_THOUGHT not in template.render(chat)


class Gemma(Form):
    name = "Gemma 4"
    think, think_label, end_think = "<|channel>", "thought\n", "<channel|>"
    opener, closer, gap = "<|tool_call>", "<tool_call|>", ""
    unclosed_call = "<|tool_call>call:"
    needs_ruling_out = True
    call_end = "<|tool_response>"
    tokens = (think, end_think, opener, closer, QUOTE, call_end)

    def is_in(self, template: str) -> bool:
        return self.opener in template and QUOTE in template

    @property
    def call_markers(self) -> list[str]:
        return [self.opener, self.closer, QUOTE]

    @property
    def inline_markers(self) -> list[str]:
        return [*self.call_markers, "<|think|>"]

    def fit(self, template: ChatTemplate, messages: list[Message], tools: list[Any] | None) -> Chat:
        check_call_count(messages)
        fitted, has_called = [], False
        # The templates name a result by its call's id.
        for number, message in enumerate(with_short_ids(messages), 1):
            calls = message.get("tool_calls", [])
            has_called = bool(calls) or (has_called and message["role"] == "tool")
            if message["role"] == "tool" and not has_called:
                raise InputError(f"message {number} is a tool's result, but follows no call")
            if not all(isinstance(call["function"]["arguments"], dict) for call in calls):
                raise InputError(f"the arguments of a call in message {number} are no JSON object")
            if calls and (said := message["content"].strip()) and "tool_responses" not in message:
                # They would put it after the results, and end the turn there.
                function = {"name": _BEFORE + said + _AFTER, "arguments": {}}
                preamble = {"type": "text", "id": "", "function": function}
                message = message | {"content": "", "tool_calls": [preamble, *calls]}
            fitted.append(message)
        return fitted, tools or None

    def for_training(
        self, template: ChatTemplate, messages: list[Message]
    ) -> tuple[list[Message], bool]:
        """The last turn comes after the prompt that would ask for it, with a thought or without."""
        if any("tool_responses" in message for message in messages):
            raise InputError(
                '"tool_responses" would be trained as the model\'s own words\n'
                '  Give each result as a message with the role "tool".'
            )
        at = max((i + 1 for i, m in enumerate(messages) if m["role"] == "user"), default=0)
        if any(message.get("reasoning_content") for message in messages[at:]):
            text = template.render(self.fit(template, messages, None)[0])
            if self.think in text.replace(_NO_THOUGHT, ""):
                return messages, True
        if (
            messages[at:]
            and messages[at]["role"] == "assistant"
            and _forgets_empty_thought(template)
        ):
            first = messages[at] | {"content": _EMPTY + messages[at]["content"].lstrip()}
            return [*messages[:at], first, *messages[at + 1 :]], False
        return messages, False

    def mend(self, text: str) -> str:
        text = text.replace(f"{self.unclosed_call}{_BEFORE}", "").replace(_EMPTY, _NO_THOUGHT)
        return text.replace(f"{_AFTER}{{}}{self.closer}", "")

    def begin(
        self, prompt: str, template: str, thinks: bool, calls: bool, is_guided: bool
    ) -> tuple[str, Reasoning]:
        if prompt.endswith(self.think + self.think_label):
            return prompt, "begun"
        # With thinking off, the model still opens an empty thought where nothing stops it.
        return prompt, "none" if is_guided and "<|think|>" not in prompt else "may"

    def read(self, text: str, at: int, functions: Functions) -> Read:
        if not (head := _HEAD.match(text, at)):
            raise ValueError("not a call")
        arguments, end = _value_at(text, head.end())
        return [make_call(head[1].strip(), arguments)], end

    def call_rule(self, rules: Rules, name: str, schema: schemas.Schema) -> str:
        return f"{literal(f'call:{name}')} {_Values(rules, schema).rule(schema)}"
