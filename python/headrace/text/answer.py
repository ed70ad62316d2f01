"""Splits an assistant's text, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from headrace.text.tool_calls import ToolCall

Reasoning = Literal["none", "may", "begun"]
Functions = Mapping[str, Mapping[str, Any]]  # By name.


def split_at(text: str, markers: Collection[str]) -> tuple[str, str | None, str]:
    """The text before the first marker, that marker, and the rest.

    With no marker, the rest is an ending that might grow into one.
    """
    found = [(at, len(marker), marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        at, length, marker = min(found)
        return text[:at], marker, text[at + length :]
    for at in range(max(len(text) - max(map(len, markers), default=0), 0), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return text[:at], None, text[at:]
    return text, None, ""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Splitter(Protocol):
    """The parts do not depend on how the text is cut."""

    is_over: bool  # The model has gone on to speak as someone else.

    def add(self, text: str, final: bool) -> Parts: ...


class Markup(Protocol):
    """How a model marks its reasoning and its calls. `forms.Form` describes each of these."""

    think: str
    think_label: str
    end_think: str
    opener: str
    unclosed_call: str
    is_bare: bool

    def parse_calls(self, text: str, functions: Functions) -> tuple[list[ToolCall], str]: ...


class AnswerSplitter:
    """For reasoning, content and calls, in that order. White space around a marker is dropped."""

    is_over = False

    def __init__(self, form: Markup, reasoning: Reasoning, functions: Functions) -> None:
        self._form, self._functions = form, functions
        self._state = {"none": "answer", "may": "start", "begun": "reasoning"}[reasoning]
        self._held = ""
        self._strips = reasoning == "begun"
        self._has_content = False

    def add(self, text: str, final: bool) -> Parts:
        self._held += text
        parts = Parts()
        if self._state == "start":
            self._start(final)
        if self._state in ("reasoning", "unclosed"):
            self._reason(parts, final)
        if self._state == "answer":
            parts.content = self._answer(final)
        if self._state == "calls" and final:
            parts.tool_calls, rest = self._form.parse_calls(self._held, self._functions)
            parts.content += rest
        return parts

    def _start(self, final: bool) -> None:
        start, think = self._held.lstrip(), self._form.think
        head = think + self._form.think_label
        if not final and start != head and head.startswith(start):
            return
        self._state = "answer"
        if start.startswith(think):
            self._held = start[len(head if head.startswith(start[: len(head)]) else think) :]
            self._state, self._strips = "reasoning", True

    def _reason(self, parts: Parts, final: bool) -> None:
        """Calls that end the answer count, even if the thought was never closed. Drafts do not."""
        end, call = self._form.end_think, self._form.unclosed_call
        if self._state == "reasoning":
            markers = [end, call] if call and self._functions else [end]
            parts.reasoning, found = self._until(markers, final)
            if found.endswith(end):
                self._state, self._strips = "answer", True
            elif found:
                self._state, self._held = "unclosed", found + self._held
        if self._state == "unclosed" and end in self._held:
            parts.reasoning += self._until([end], final)[0]
            self._state, self._strips = "answer", True
        elif self._state == "unclosed" and final:
            calls, rest = self._form.parse_calls(self._held, self._functions)
            parts.reasoning += self._held if rest else ""
            parts.tool_calls = [] if rest else calls

    def _strip(self) -> None:
        if self._strips:
            self._held = self._held.lstrip()
            self._strips = not self._held

    def _until(self, markers: list[str], final: bool) -> tuple[str, str]:
        """The text that is safe to give out, and the marker with the space before it, if found."""
        self._strip()
        before, found, rest = split_at(self._held, markers)
        if not found and final:
            before, self._held = self._held, ""
            return before, ""
        safe = before.rstrip()
        space = before[len(safe) :]
        self._held = rest if found else space + rest
        return safe, space + found if found else ""

    def _answer(self, final: bool) -> str:
        self._strip()
        if not self._functions:
            content, self._held = self._held, ""
        elif self._form.is_bare and not self._has_content and self._held.lstrip().startswith("{"):
            content, self._state = "", "calls"
        else:
            content, found = self._until([self._form.opener], final)
            if found:
                self._state, self._held = "calls", found + self._held
        self._has_content |= bool(content)
        return content
