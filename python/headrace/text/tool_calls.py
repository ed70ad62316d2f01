"""Tool calls, and what several forms do with a chat that has them."""

import itertools
import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.errors import InputError
from headrace.text.template import Message

_MAX_CALLS = 1000


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


def json_at(text: str, at: int) -> tuple[Any, int]:
    """The value that starts there, and its end. Models write line breaks into strings."""
    return json.JSONDecoder(strict=False).raw_decode(text, at)


def make_call(name: str, arguments: Any) -> ToolCall:
    """Raises ValueError for what JSON cannot hold."""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + arguments).encode()  # Half of a surrogate pair is no text.
    # Mistral's template takes back only ids of nine letters and digits.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(call_id, name, arguments)


def call_of(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    return make_call(value["name"], value.get("arguments", value.get("parameters", {})))


def check_call_count(messages: Sequence[Message]) -> None:
    """For templates that look through all later messages for each call."""
    if (count := sum(len(message.get("tool_calls", ())) for message in messages)) > _MAX_CALLS:
        raise InputError(f"{count:,} tool calls are over the limit of {_MAX_CALLS:,}")


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Ids of nine letters and digits. A result finds its call by id, by name, or in order."""
    numbers = itertools.count(1)
    waiting: list[tuple[dict[str, Any], str]] = []
    fitted = []

    def short(given: Any) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", str(given))
        return str(given) if fits else f"call{next(numbers):05}"

    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(call, short(call.get("id"))) for call in calls]
            message = message | {"tool_calls": [call | {"id": new} for call, new in waiting]}
        elif message["role"] == "tool" and waiting:
            given, name = message.get("tool_call_id", ""), message.get("name")
            fits = [(c.get("id") == given, c["function"]["name"] == name) for c, _ in waiting]
            message = message | {"tool_call_id": waiting.pop(fits.index(max(fits)))[1]}
        fitted.append(message)
    return fitted
