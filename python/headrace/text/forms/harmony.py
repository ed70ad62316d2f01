"""The Harmony format of gpt-oss.

An answer is a row of messages, each `<|start|>HEADER<|message|>TEXT<|end|>`. The header names a
channel, and for a call the function. The prompt has written the first `<|start|>assistant`.
"""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from headrace.errors import InputError
from headrace.text.answer import Conventions, Reasoning, Splitter
from headrace.text.forms.channels import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RETURN,
    STAND_INS,
    START,
    ChannelSplitter,
)
from headrace.text.forms.form import Chat, Form
from headrace.text.rules import Rules, literal
from headrace.text.template import ChatTemplate, Message
from headrace.text.tool_calls import check_call_count

NEXT = f"{END}{START}assistant"
# A private-use character that keeps text from being read as a marker. The tokenizer then drops it.
PLAIN = "\U0010fff4"


def _as_plain(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"<(?=\|\w+\|>)", "<" + PLAIN, value)
    if isinstance(value, dict):
        return {_as_plain(key): _as_plain(item) for key, item in value.items()}
    return [_as_plain(item) for item in value] if isinstance(value, list) else value


def _complete(function: Any) -> None:
    """The templates fail without a description, and on some defaults that are not strings."""
    if isinstance(function, dict):
        function["description"] = function.get("description") or ""
        schema = function.get("parameters")
        fields = schema.get("properties") if isinstance(schema, dict) else None
        for field in fields.values() if isinstance(fields, dict) else ():
            is_choice = isinstance(field, dict) and (field.get("enum") or field.get("oneOf"))
            if is_choice and not isinstance(field.get("default", ""), str):
                field["default"] = json.dumps(field["default"], default=str)


def _one_call_each(messages: Sequence[Message]) -> list[Message]:
    """The templates show a message's first call only, and give a result to the call before it."""
    fitted: list[Message] = []
    left = list(messages)
    while left:
        message = left.pop(0)
        if not (calls := message.get("tool_calls")):
            fitted.append(message)
            continue
        if message["content"] and message.get("thinking"):
            # They take only one of the two, so the preamble goes behind the reasoning.
            both = f"{message['thinking']}{NEXT}{CHANNEL}commentary{MESSAGE}{message['content']}"
            message = message | {"content": "", "thinking": both}
        results = []
        while left and left[0]["role"] == "tool":
            results.append(left.pop(0))
        ids = {str(call.get("id")) for call in calls}
        for call in calls:
            named = [r for r in results if r.get("tool_call_id") == call.get("id")]
            own = (named or [r for r in results if str(r.get("tool_call_id")) not in ids])[:1]
            results = [result for result in results if not own or result is not own[0]]
            fitted += [message | {"tool_calls": [call]}, *own]
            message = message | {"content": "", "thinking": "", "reasoning_content": ""}
        fitted += results
    return fitted


def _spelled(rules: Rules, text: str) -> str:
    return " ".join(map(rules.marker, filter(None, re.split(r"(<\|\w+\|>)", text))))


def _is_in_final(conventions: Conventions) -> bool:
    """With no reasoning or call to come, the prompt opens the final message itself."""
    return conventions.reasoning == "none" and not conventions.functions


class Harmony(Form):
    name = "Harmony"
    needs_ruling_out = True
    tokens = (START, CHANNEL, MESSAGE, END, RETURN, CALL)
    call_end, inner_end = CALL, END

    def is_in(self, template: str) -> bool:
        return CHANNEL in template and MESSAGE in template

    def fit(self, template: ChatTemplate, messages: list[Message], tools: list[Any] | None) -> Chat:
        check_call_count(messages)
        try:
            messages, tools = _as_plain([messages, tools])  # These are copies.
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None
        for tool in tools or []:
            _complete(tool.get("function"))
        # The templates drop every system message but one that comes first.
        orders = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
        first = [{"role": "system", "content": orders}] if orders else []
        rest = _one_call_each([message for message in messages if message["role"] != "system"])
        return first + rest or messages, tools or None

    def begin(
        self, prompt: str, template: str, thinks: bool, calls: bool, is_guided: bool
    ) -> tuple[str, Reasoning]:
        """The templates cannot switch reasoning off, so the prompt itself goes past it."""
        if thinks:
            return prompt, "may"
        return prompt + CHANNEL + (
            f"analysis{MESSAGE}{NEXT}" if calls else f"final{MESSAGE}"
        ), "none"

    def splitter(self, conventions: Conventions) -> tuple[Splitter, Collection[str]]:
        return ChannelSplitter(bool(conventions.functions), _is_in_final(conventions)), STAND_INS

    def call_rule(self, rules: Rules, name: str, schema: dict[str, Any]) -> str:
        header = _spelled(rules, f"{CHANNEL}commentary to=functions.")
        kind = _spelled(rules, f" {CONSTRAIN}json{MESSAGE}")
        return f"{header} {literal(name)} {kind} {rules.json(schema)}"

    def calls_rule(self, rules: Rules, call: str, several: bool) -> str:
        return call

    @property
    def thought_tokens(self) -> Sequence[str]:
        return ()

    def enclose(self, rules: Rules, grammar: str, conventions: Conventions) -> str:
        """Free reasoning, and then `grammar` in the final message, or as the whole of a call."""
        thought = _spelled(rules, f"{CHANNEL}analysis{MESSAGE}")
        start = f"({thought} /(?s:.*)/ {_spelled(rules, NEXT)})? "
        start = start if conventions.reasoning == "may" else ""
        if not (conventions.functions or _is_in_final(conventions)):
            start += _spelled(rules, f"{CHANNEL}final{MESSAGE}")
        is_lark = not grammar.lstrip().startswith("{")
        own, *more = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
        own = {"name": "answer"} | own
        outer = {"lark_grammar": f"start: {start} @{own['name']}"}
        return json.dumps({"grammars": [outer, own, *more]})
