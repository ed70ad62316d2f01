"""What a chat template can show, and a chat rearranged to that. Nothing of it is left out."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from headrace.errors import InputError
from headrace.text.template import ChatTemplate, Message

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"


def turn(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calling(*names: str, arguments: Any) -> Message:
    """The id of each call has its name in it."""
    functions = [{"name": name, "arguments": arguments} for name in names]
    calls = [
        {"id": f"id{f['name'][-3:]}0000", "type": "function", "function": f} for f in functions
    ]
    return turn("assistant", "", tool_calls=calls)


QUESTION, ANSWER = turn("user", "QUESTION"), turn("assistant", "ANSWER")


class Abilities:
    """Each is found by rendering a small chat, at its first use."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self.source = template, template.source
        self.takes = lru_cache(self._takes)

    def _shows(self, words: str, *chat: Message, tools: list[Any] | None = None) -> bool:
        try:
            text = self._template.render([*chat], tools, prompt=chat[-1]["role"] != "assistant")
        except InputError:
            return False
        return all(word in text for word in words.split())

    def _takes(self, *roles: str) -> bool:
        """Whether it shows messages of these roles, in this order."""
        chat = [turn(role, f"MESSAGE{index}") for index, role in enumerate(roles)]
        return self._shows(" ".join(message["content"] for message in chat), *chat)

    @cached_property
    def _tools(self) -> list[Any]:
        function = {"name": "OFFERED", "description": "", "parameters": {"properties": {}}}
        return [{"type": "function", "function": function}]

    @cached_property
    def lists_tools(self) -> bool:
        return self._shows("OFFERED", QUESTION, tools=self._tools)

    @cached_property
    def writes_calls(self) -> bool:
        result = turn("tool", "RESULT", tool_call_id="idONE0000")
        chat = [QUESTION, calling("CALLED_ONE", arguments={}), result]
        return self._shows("CALLED_ONE", *chat, tools=self._tools)

    @cached_property
    def writes_several_calls(self) -> bool:
        both = calling("CALLED_ONE", "CALLED_TWO", arguments={})
        return self._shows("CALLED_ONE CALLED_TWO", QUESTION, both, tools=self._tools)

    @cached_property
    def spaces_answers(self) -> bool:
        """Whether it puts a space before each answer, which its prompt leaves to the model."""
        try:
            prompt = self._template.render([QUESTION], prompt=True)
            return self._template.render([QUESTION, ANSWER]).startswith(f"{prompt} ANSWER")
        except InputError:
            return False

    @cached_property
    def wants_thought_as_part(self) -> bool:
        beside = ANSWER | {"reasoning_content": "THOUGHT", "thinking": "THOUGHT"}
        within = with_thought_as_part(beside)
        shows = [self._shows("THOUGHT ANSWER", QUESTION, each) for each in (beside, within)]
        is_dumped = any(self._shows(f"{q}thinking{q}", QUESTION, within) for q in "'\"")
        return shows == [False, True] and not is_dumped


abilities_of = lru_cache(maxsize=8)(Abilities)


def with_thought_as_part(message: Message) -> Message:
    parts = [{"type": "thinking", "thinking": message["reasoning_content"]}]
    parts += [{"type": "text", "text": message["content"]}] if message["content"] else []
    kept = {k: v for k, v in message.items() if k not in ("reasoning_content", "thinking")}
    return kept | {"content": parts}


def _joined(first: Message, second: Message) -> Message:
    joined = first | second | {"content": "\n\n".join(m["content"] for m in (first, second))}
    for key in first.keys() & second.keys() & {"reasoning_content", "thinking", "untrained"}:
        joined[key] = first[key] + second[key]
    return joined


def arrange_roles(can: Abilities, messages: Sequence[Message]) -> list[Message]:
    """For templates that want at most one system message, and then two who take turns."""
    arranged: list[Message] = []
    for message in messages:
        role, before = message["role"], arranged[-1]["role"] if arranged else None
        if role == "system":
            opening = [each["role"] for each in arranged[:1] if each["role"] == "system"]
            is_first = len(arranged) == len(opening)
            roles = [role, "user"] if is_first else [*opening, "user", "assistant", role, "user"]
            if not can.takes(*roles):
                role, message = "user", message | {"role": "user"}
        elif role == "assistant" and before in (None, "system") and not can.takes(role, "user"):
            arranged.append(turn("user", "", weight=False))
        if role == before and role != "tool" and "tool_calls" not in arranged[-1]:
            twice = {"user": [role] * 2, "assistant": ["user", role, role, "user"]}
            is_alike = arranged[-1].get("weight") == message.get("weight") or role != "assistant"
            if is_alike and not can.takes(*twice.get(role, [role, role, "user"])):
                message = _joined(arranged.pop(), message)
        arranged.append(message)
    asked = [index for index, message in enumerate(arranged) if message["role"] == "user"]
    is_waiting = asked and (arranged[0]["role"], arranged[-1]["role"]) == ("system", "tool")
    if is_waiting and not can.takes("system", "user", "assistant"):
        # Mistral's put it into the user's latest message, but only if that ends the chat.
        arranged[asked[-1]] = _joined(arranged[0], arranged[asked[-1]])
        del arranged[0]
    return arranged


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    """For templates that show a message's first call only. Each is followed by its own result."""
    fitted: list[Message] = []
    left = list(messages[::-1])
    while left:
        if not (calls := (message := left.pop()).get("tool_calls")):
            fitted.append(message)
            continue
        results = []
        while left and left[-1]["role"] == "tool":
            results.append(left.pop())
        ids = {str(call.get("id")) for call in calls}
        for call in calls:
            named = [r for r in results if r.get("tool_call_id") == call.get("id")]
            own = (named or [r for r in results if str(r.get("tool_call_id")) not in ids])[:1]
            results = [result for result in results if not own or result is not own[0]]
            fitted += [message | {"tool_calls": [call]}, *own]
            said = {"content": "", "thinking": "", "reasoning_content": "", "untrained": []}
            message = message | said
        fitted += results
    return fitted


def spell_out_calls(messages: Sequence[Message], keeps_results: bool = False) -> list[Message]:
    """For a template that cannot write calls: the same chat in plain turns, in Qwen's form."""
    plain: list[Message] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls", []):
            function = {key: call["function"][key] for key in ("name", "arguments")}
            parts.append(f"{_OPENER}\n{json.dumps(function, ensure_ascii=False)}\n{_CLOSER}")
        if role == "tool" and not keeps_results:
            role, parts = "user", [f"<tool_response>\n{parts[0]}\n</tool_response>"]
            if plain and plain[-1]["role"] == "user":
                parts.insert(0, plain.pop()["content"])
        own = ("reasoning_content", "thinking", "weight", "untrained")
        kept = {key: value for key, value in message.items() if key in own}
        plain.append(turn(role, "\n".join(filter(None, parts)), **kept))
    return plain


def spell_out_tools(messages: list[Message], tools: Sequence[Any], says_how: bool) -> list[Message]:
    """For a template that cannot list the tools. They go before the first message."""
    lines = ["You can call these functions:", *(json.dumps(t, ensure_ascii=False) for t in tools)]
    if says_how:
        lines += ["To call one, write:", _OPENER, '{"name": NAME, "arguments": OBJECT}', _CLOSER]
    guide = "\n".join(lines)
    if messages[0]["role"] == "assistant":  # Else it would be trained.
        return [turn("user", guide), *messages]
    return [messages[0] | {"content": f"{guide}\n\n{messages[0]['content']}"}, *messages[1:]]
