"""The Harmony format of gpt-oss: its markers, and chats in the form that its templates render.

An answer is a row of messages, each `<|start|>HEADER<|message|>TEXT<|end|>`. The header names a
channel, and for a call the function. The prompt has written the first `<|start|>assistant`.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from headrace.errors import InputError
from headrace.text.template import Message

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)
NEXT = f"{END}{START}assistant"
# A private-use character that keeps text from being read as a marker. The tokenizer then drops it.
PLAIN = "\U0010fff4"
_MAX_CALLS = 1000  # For each, the templates look through all later messages.


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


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


def fit_chat(messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], Any]:
    if (count := sum(len(message.get("tool_calls", ())) for message in messages)) > _MAX_CALLS:
        raise InputError(f"{count:,} tool calls are over the limit of {_MAX_CALLS:,}")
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
