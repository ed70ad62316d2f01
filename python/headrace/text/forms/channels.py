"""Splits an answer in the Harmony format, as it arrives, by the channels of its messages."""

import json
import re

from headrace.text.answer import Parts
from headrace.text.tool_calls import ToolCall, make_call

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)
# Decoding never gives half of a surrogate pair, so no text can pass for one of these.
STAND_INS = {marker: chr(0xD800 + i) for i, marker in enumerate(MARKERS)}
_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS = STAND_INS.values()
_MARKER = re.compile("([\ud800-\udfff])")
_CUT_HEADER = re.compile(r"\s*(t|to|to=.*)?$|.*[\ud800-\udfff]", re.DOTALL)


def _call(name: str, arguments: str) -> ToolCall | None:
    try:
        return make_call(name, json.loads(arguments, strict=False))
    except (ValueError, RecursionError):
        return None


class ChannelSplitter:
    """A Splitter for text that has STAND_INS. A blank line parts a channel's messages."""

    def __init__(self, takes_calls: bool, is_in_final: bool) -> None:
        self._takes_calls = takes_calls
        self._state = "content" if is_in_final else "header"
        self._held = self._function = ""
        self._gaps = {"reasoning": "", "content": ""}
        self._said: set[str] = set()
        self._calls: list[ToolCall] = []
        self.is_over = False

    @property
    def _is_in_header(self) -> bool:
        return self._state == "header"

    def add(self, text: str, final: bool) -> Parts:
        parts = Parts()
        for piece in filter(None, _MARKER.split(text)):
            if piece in (_START, *_ENDS) or (piece == _CHANNEL and not self._is_in_header):
                self._close(parts)
            if self._is_in_header and piece == _MESSAGE:
                self._open()
            elif self._is_in_header:
                self._held += "" if piece in _ENDS else piece
            elif self._state == "call":
                self._held += _MARKER.sub("", piece)
            elif self._state in self._gaps:
                self._say(parts, self._state, _MARKER.sub("", piece))
        if final:
            self._close(parts)
            parts.tool_calls = self._calls
        return parts

    def _open(self) -> None:
        header, self._held = self._held, ""
        called = re.search(r"to=functions\.([^\s\ud800-\udfff]+)", header)
        if re.match(rf"{_START}\s*(user|system|developer|functions)", header):
            self._state, self.is_over = "other", True
        elif called and self._takes_calls:
            self._state, self._function = "call", called[1]
        else:
            self._state = "reasoning" if re.search(rf"{_CHANNEL}\s*analysis", header) else "content"

    def _close(self, parts: Parts) -> None:
        held, self._held = self._held, ""
        if self._state == "call" and (call := _call(self._function, held)):
            self._calls.append(call)
        elif self._state == "call" or not _CUT_HEADER.match(held):
            # A call that does not parse, or text that has no header at all.
            self._say(parts, "content", held)
        self._state = "header"
        self._gaps |= dict.fromkeys(self._said, "\n\n")

    def _say(self, parts: Parts, kind: str, text: str) -> None:
        if text:
            setattr(parts, kind, getattr(parts, kind) + self._gaps[kind] + text)
            self._gaps[kind] = ""
            self._said.add(kind)
