"""The Harmony format of gpt-oss.

An answer is a row of messages, each `<|start|>HEADER<|message|>TEXT<|end|>`. The header names a
channel, and for a call the function. The prompt has written the first `<|start|>assistant`.
"""

import copy
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from headrace.text.answer import Reasoning, Splitter
from headrace.text.fitting import one_call_each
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
from headrace.text.forms.form import Chat, Conventions, Form
from headrace.text.markers import PLAIN as PLAIN
from headrace.text.rules import Rules, literal
from headrace.text.template import ChatTemplate, Message
from headrace.text.tool_calls import check_call_count

NEXT = f"{END}{START}assistant"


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


def _with_preamble(message: Message) -> Message:
    """Beside a call the templates take reasoning or content, so this goes behind that."""
    if not (message.get("tool_calls") and message["content"] and message.get("thinking")):
        return message
    both = f"{message['thinking']}{NEXT}{CHANNEL}commentary{MESSAGE}{message['content']}"
    return message | {"content": "", "thinking": both}


def _spelled(rules: Rules, text: str) -> str:
    return " ".join(map(rules.marker, filter(None, re.split(r"(<\|\w+\|>)", text))))


def _is_in_final(conventions: Conventions) -> bool:
    """With no reasoning or call to come, the prompt opens the final message itself."""
    return conventions.reasoning == "none" and not conventions.functions


class Harmony(Form):
    name = "Harmony"
    needs_ruling_out = True
    tokens = (START, CHANNEL, MESSAGE, END, RETURN, CALL)
    more_markers = (CONSTRAIN,)
    call_end, inner_end = CALL, END

    def is_in(self, template: str) -> bool:
        return CHANNEL in template and MESSAGE in template

    @property
    def inline_markers(self) -> list[str]:
        return []

    def fit(self, template: ChatTemplate, messages: list[Message], tools: list[Any] | None) -> Chat:
        check_call_count(messages)
        tools = copy.deepcopy(tools)
        for tool in tools or []:
            _complete(tool.get("function"))
        # The templates drop every system message but one that comes first.
        orders = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
        first = [{"role": "system", "content": orders}] if orders else []
        rest = one_call_each([_with_preamble(m) for m in messages if m["role"] != "system"])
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
