"""Checks chat messages, and brings them into the form that chat templates expect."""

import json
from typing import Any

from headrace.errors import InputError
from headrace.text.template import Message

MAX_MESSAGES = 2000

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
    "function": "tool",
}


def show(value: Any) -> str:
    """A value from the user's file, short enough for a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    parts: list[Any] = value if isinstance(value, list) else [None]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError(f'"content" must be text, but is {show(value)}')
    return "".join(part["text"] for part in parts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a function name, but is {show(call)}")
    # OpenAI's files hold the arguments as JSON text, which templates would quote a second time.
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            raise InputError(f"a tool call's arguments are not JSON: {show(arguments)}") from None
    outer = call if function is not call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _message(raw: Any) -> Message:
    if not isinstance(raw, dict) or "role" not in raw:
        raise InputError(f'a message needs "role" and "content", but is {show(raw)}')
    role = _ROLES.get(str(raw["role"]).strip().lower())
    if role is None:
        raise InputError(
            f"unknown role {show(raw['role'])}\n"
            "  Known roles: system (developer), user (human), assistant (gpt), tool."
        )
    # Tables write null for every field that only other rows have.
    message = {key: value for key, value in raw.items() if value is not None}
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = [
            _tool_call(call) for call in (calls if isinstance(calls, list) else [calls])
        ]
    elif "content" not in message:
        raise InputError(f'a message of the {role} has no "content"')
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f'"weight" must be 0 or 1, but is {show(message["weight"])}')
    # Templates look for reasoning under one name or the other.
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:
            message = {"thinking": message[key], **message, "reasoning_content": message[key]}
            break
    return message | {"role": role, "content": _content(message.get("content", ""))}


def clean_messages(raw: Any, key: str) -> list[Message]:
    if not isinstance(raw, list):
        raise InputError(f'"{key}" must be a list of messages, but is {show(raw)}')
    if len(raw) > MAX_MESSAGES:
        raise InputError(f"{len(raw):,} messages are over the limit of {MAX_MESSAGES:,}")
    return [_message(message) for message in raw]


def clean_tools(raw: Any) -> list[Any] | None:
    if isinstance(raw, str):
        try:
            raw = json.loads(raw or "null")
        except ValueError:
            raise InputError(f'"tools" is not JSON: {show(raw)}') from None
    if not isinstance(raw, list | None):
        raise InputError(f'"tools" must be a list, but is {show(raw)}')
    return raw or None
