"""Splits an assistant's text, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from headrace.text.pieces import split_at
from headrace.text.tool_calls import CallForm, ToolCall, parse_calls

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Conventions:
    """What to look for in an answer."""

    reasoning: Literal["none", "may", "begun"] = "none"
    calls: CallForm | None = None
    tool_names: Collection[str] = ()
    has_channels: bool = False  # The Harmony format.

    @property
    def is_in_final(self) -> bool:
        """With no reasoning or call to come, a Harmony prompt opens the final message itself."""
        return self.reasoning == "none" and self.calls is None

    @property
    def markers(self) -> list[str]:
        thinking = [THINK, END_THINK] if self.reasoning != "none" else []
        return thinking + (self.calls.markers if self.calls else [])


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class AnswerSplitter:
    """The parts do not depend on how the text is cut. White space around a marker is dropped."""

    is_in_header = is_over = False  # Only an answer with channels has these states.

    def __init__(self, conventions: Conventions) -> None:
        self._conventions = conventions
        self._state = {"none": "answer", "may": "start", "begun": "reasoning"}[
            conventions.reasoning
        ]
        self._held = ""
        self._strips = conventions.reasoning == "begun"
        self._has_content = False

    def add(self, text: str, final: bool) -> Parts:
        self._held += text
        parts = Parts()
        if self._state == "start":
            self._start(final)
        if self._state == "reasoning":
            parts.reasoning, found = self._until(END_THINK, final)
            if found:
                self._state, self._strips = "answer", True
        if self._state == "answer":
            parts.content = self._answer(final)
        if self._state == "calls" and final and (form := self._conventions.calls):
            parts.tool_calls, rest = parse_calls(self._held, form, self._conventions.tool_names)
            parts.content += rest
        return parts

    def _start(self, final: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._state, self._held, self._strips = "reasoning", start[len(THINK) :], True
        elif final or not THINK.startswith(start):
            self._state = "answer"

    def _strip(self) -> None:
        if self._strips:
            self._held = self._held.lstrip()
            self._strips = not self._held

    def _until(self, marker: str, final: bool) -> tuple[str, str]:
        """The text that is safe to give out, and the marker with the space before it, if found."""
        self._strip()
        before, found, rest = split_at(self._held, [marker])
        if not found and final:
            before, self._held = self._held, ""
            return before, ""
        safe = before.rstrip()
        space = before[len(safe) :]
        self._held = rest if found else space + rest
        return safe, space + marker if found else ""

    def _answer(self, final: bool) -> str:
        self._strip()
        form = self._conventions.calls
        if form is None:
            content, self._held = self._held, ""
        elif form.bare and not self._has_content and self._held.lstrip().startswith("{"):
            content, self._state = "", "calls"
        else:
            content, found = self._until(form.opener, final)
            if found:
                self._state, self._held = "calls", found + self._held
        self._has_content |= bool(content)
        return content
