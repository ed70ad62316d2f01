"""Checks chat messages, and brings them into the form that chat templates expect."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from headrace.errors import InputError
from headrace.text.template import Message

MAX_MESSAGES = 2000

_ALIASES = {
    "system": "developer",
    "user": "human",
    "assistant": "gpt chatgpt bing bard model function_call tool_call",
    "tool": "function observation function_response tool_response ipython",
}
_ROLES = {name: role for role, names in _ALIASES.items() for name in [role, *names.split()]}
# ShareGPT's keys, and the ways to say that a turn is not trained.
_KEYS = {"from": "role", "value": "content", "train": "weight", "training": "weight"}
_MEDIA = re.compile("image|audio|video")


def show(value: Any) -> str:
    """A value from the user's file, short enough for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def parse_cell(value: Any) -> Any:
    """A table holds a list or an object as text: in JSON, or from pandas as Python prints it."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # Python's parser takes hundreds of bytes a character.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value))) if len(value) < 2**18 else value
    return value


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    parts: list[Any] = value if isinstance(value, list) else [None]
    for part in parts:
        names = [part.get("type"), *filter(part.get, part)] if isinstance(part, dict) else []
        if medium := _MEDIA.search(" ".join(name for name in names if isinstance(name, str))):
            raise InputError(
                f'"content" must be text, but has a part of the type {show(medium[0])}'
            )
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
        except (ValueError, RecursionError):
            raise InputError(f"a tool call's arguments are not JSON: {show(arguments)}") from None
    outer = call if function is not call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _message(raw: Any) -> Message:
    # Tables write null for every field that only other rows have.
    items = raw.items() if isinstance(raw, dict) else ()
    message = {str(key).lower(): value for key, value in items if value is not None}
    for theirs in _KEYS.keys() & message.keys():
        message.setdefault(_KEYS[theirs], message.pop(theirs))
    if "role" not in message:
        raise InputError(f'a message needs "role" and "content", but is {show(raw)}')
    speaker = str(message["role"]).strip().lower()
    role = _ROLES.get(speaker)
    if role is None:
        raise InputError(
            f"unknown role {show(message['role'])}\n"
            "  Known roles: system (developer), user (human), assistant (gpt), tool (observation)."
        )
    if speaker.endswith("_call") and "content" in message:
        message["tool_calls"] = parse_cell(message.pop("content"))
    elif role == "tool" and isinstance(message.get("content"), dict):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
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
    """Each in OpenAI's wrapping, which templates expect."""
    tools = parse_cell(raw) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f'"tools" must be a list of objects, but is {show(raw)}')
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """For clean messages. A chat's own system message wins over the flag's."""
    if not system or (messages and messages[0]["role"] in ("system", "developer")):
        return messages
    return [{"role": "system", "content": system}, *messages]
