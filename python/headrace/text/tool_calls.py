"""The ways in which models write tool calls."""

import itertools
import json
import re
import secrets
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from headrace.errors import InputError
from headrace.text import harmony
from headrace.text.template import ChatTemplate, Message


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class CallForm:
    """Calls are JSON objects with a name. They follow the opener, or start the answer if bare."""

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    in_a_list: bool = False
    bare: bool = False

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, "[ARGS]") if marker]


QWEN = CallForm("<tool_call>", "</tool_call>")
LLAMA = CallForm("<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = CallForm("[TOOL_CALLS]", in_a_list=True)
HARMONY = CallForm(harmony.CHANNEL, harmony.CALL)  # The name is in the message's header.


def form_of(template: str) -> CallForm:
    if harmony.is_harmony(template):
        return HARMONY
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA if "ipython" in template and QWEN.opener not in template else QWEN


@lru_cache(maxsize=4)
def knows_tools(template: ChatTemplate) -> bool:
    """Whether it shows the model both the tools and its own earlier calls."""
    tool = {"name": "offered_probe", "description": "", "parameters": {"properties": {}}}
    call = {"id": "call00001", "function": {"name": "called_probe", "arguments": {}}}
    turns: list[Message] = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "R", "tool_call_id": "call00001"},
    ]
    try:
        text = template.render(turns, [{"type": "function", "function": tool}])
    except InputError:
        return False
    return "offered_probe" in text and "called_probe" in text


def _call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (value["name"] + arguments).encode()  # Half of a surrogate pair is no text.
    # Mistral's template takes back only ids of nine letters and digits.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(call_id, value["name"], arguments)


def call_from_json(name: str, arguments: str) -> ToolCall | None:
    try:
        return _call({"name": name, "arguments": json.loads(arguments, strict=False)})
    except (ValueError, RecursionError):
        return None


def parse_calls(text: str, form: CallForm, names: Collection[str]) -> tuple[list[ToolCall], str]:
    """The whole calls at the start of `text`, and what is left of it."""
    between = re.compile(rf"(?:[\s;]|{re.escape(form.opener)})*(?:([\w.-]+)\[ARGS\])?")
    after = re.compile(rf"\s*(?:{re.escape(form.closer)})?\s*")
    calls: list[ToolCall] = []
    while start := between.match(text):
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start.end())
            if start[1]:
                value = {"name": start[1], "arguments": value}
            found = [_call(item) for item in (value if isinstance(value, list) else [value])]
        except (ValueError, RecursionError):
            break
        # With no marker, only the name tells a call from an answer in JSON.
        if not found or (form.bare and any(call.name not in names for call in found)):
            break
        calls += found
        text = after.sub("", text[end:], count=1)
    return calls, text


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template that knows no tools: the same conversation in plain turns, in Qwen's form."""
    plain: list[Message] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls", []):
            function = {key: call["function"][key] for key in ("name", "arguments")}
            parts.append(
                f"{QWEN.opener}\n{json.dumps(function, ensure_ascii=False)}\n{QWEN.closer}"
            )
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{parts[0]}\n</tool_response>"]
            if plain and plain[-1]["role"] == "user":
                parts.insert(0, plain.pop()["content"])
        kept: Message = {
            k: v for k, v in message.items() if k in ("reasoning_content", "thinking", "weight")
        }
        plain.append({"role": role, "content": "\n".join(filter(None, parts)), **kept})
    if tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        guide = (
            f"You can call these functions:\n{listing}\nTo call one, write:\n"
            f'{QWEN.opener}\n{{"name": NAME, "arguments": OBJECT}}\n{QWEN.closer}'
        )
        plain[0]["content"] = f"{guide}\n\n{plain[0]['content']}"
    return plain


def _with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine letters and digits. Results come in order."""
    numbers = itertools.count(1)
    waiting: list[tuple[Any, str]] = []
    fitted = []

    def short(given: Any) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", str(given))
        return str(given) if fits else f"call{next(numbers):05}"

    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), short(call.get("id"))) for call in calls]
            calls = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            given = message.get("tool_call_id")
            at = next((i for i, (old, _) in enumerate(waiting) if old == given), 0)
            message = message | {"tool_call_id": waiting.pop(at)[1]}
        fitted.append(message)
    return fitted


def fit_tools(
    template: ChatTemplate, messages: list[Message], tools: list[Any] | None
) -> tuple[list[Message], list[Any] | None]:
    """The chat as this template can render it, for training and serving alike."""
    if form_of(template.source) is HARMONY:
        return harmony.fit_chat(messages, tools)
    if not tools and not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
        return messages, None
    if not knows_tools(template):
        return spell_out_tools(messages, tools or []), None
    return _with_short_ids(messages) if form_of(template.source) is MISTRAL else messages, tools
