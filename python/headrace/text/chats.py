"""A chat through one template, for training and for prompts alike: its text and its turns."""

import itertools
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from headrace.errors import InputError
from headrace.text.fitting import ANSWER, QUESTION, turn
from headrace.text.forms import form_of
from headrace.text.markers import MEDIUM, Guard
from headrace.text.template import ChatTemplate, Message
from headrace.text.turns import RenderedChat, Span, TurnFinder

EARLIER_REASONING = "the reasoning of earlier turns"


@dataclass
class LabelledChat:
    text: str
    trained: list[Span]
    untrained: list[Span]  # Inside those.
    left_out: str  # What the template did not render.


def _text_of(message: Message, kind: str) -> str:
    """Of its "text" or its "thinking", which fitting may have made parts of."""
    if isinstance(content := message["content"], list):
        return "".join(part.get(kind, "") for part in content)
    return str(content if kind == "text" else message.get("reasoning_content", ""))


class Chats:
    def __init__(
        self, template: ChatTemplate, added: Mapping[str, bool], reserved: Collection[str]
    ) -> None:
        """`added` says of each of the tokenizer's added tokens whether it is special.

        No message may spell the `reserved` ones, even if the template does not write them.
        """
        self.template, self.form = template, form_of(template.source)
        self._added = {token: special for token, special in added.items() if token.strip()}
        self._reserved = reserved

    @cached_property
    def finder(self) -> TurnFinder:
        return TurnFinder(self.template, self._added)

    @cached_property
    def _guards(self) -> tuple[Guard, Guard]:
        """For any text, and for what the model or the system says, which may have reasoning and
        calls in the model's own form.
        """
        frames, form = "", self.form
        for first in ([], [turn("system", "SYSTEM")]):
            with suppress(InputError):
                frames += self.template.render([*first, QUESTION, ANSWER, QUESTION], prompt=True)
        written = self.template.source + "".join(form.tokens) + "".join(form.more_markers)
        inline = {form.think, form.end_think, *form.inline_markers}
        markers = {*self._reserved}
        for token, is_special in self._added.items():
            if token in written + frames if is_special else token in frames and token not in inline:
                markers.add(token)
        return Guard(markers), Guard(markers - inline)

    def _guarded(self, messages: list[Message], *others: Any) -> list[Any]:
        """So that only the template can begin or end a turn. The marks of media are numbered."""
        any_text, own_text = self._guards
        numbers = itertools.count()
        try:
            guarded = []
            for given in messages:
                guard = own_text if given["role"] in ("assistant", "system") else any_text
                if given.get("media"):
                    pieces = MEDIUM.split(given["content"])
                    pieces[::2] = map(guard, pieces[::2])
                    pieces[1::2] = [chr(ord(mark) + next(numbers)) for mark in pieces[1::2]]
                    message = given | {"content": "".join(pieces), "media": None}
                else:
                    message = given | {"content": guard(given["content"])}
                for key in given.keys() - {"role", "content", "media"} if len(given) > 2 else ():
                    message[key] = (guard if key == "untrained" else any_text)(given[key])
                guarded.append(message)
            return [guarded, *(other and any_text(other) for other in others)]
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None

    def prompt(
        self, messages: list[Message], tools: Any, variables: Mapping[str, Any], opens_answer: bool
    ) -> str:
        messages, tools, variables = self._guarded(messages, tools, variables)
        messages, tools = self.form.fit(self.template, messages, tools)
        return self.template.render(messages, tools, prompt=opens_answer, extra=variables)

    def label(
        self,
        messages: list[Message],
        tools: Any,
        variables: Mapping[str, Any],
        trained: Collection[int],
    ) -> LabelledChat:
        """`trained` has the indices of the assistant's messages that are."""
        messages, tools, variables = self._guarded(messages, tools, variables)
        messages, thinks = self.form.for_training(self.template, messages)
        variables = {"enable_thinking": True, **variables} if thinks else variables
        # Fitting may join messages or part them, so each carries its own weight.
        weighted = [m | {"weight": i in trained} for i, m in enumerate(messages)]
        messages, tools = self.form.fit(self.template, weighted, tools)
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m["weight"]]
        chat = self.finder.find(messages, tools, variables, min(trained, default=0))
        turns = {index: chat.turns[index] for index in trained}
        untrained = []
        for index, (start, end) in turns.items():
            self._check_calls(index, messages[index], chat.text[start:end])
            for pieces in messages[index].get("untrained", ()):
                untrained += self._untrained(index, pieces, chat.text, (start, end))
        left_out = self._left_out(chat, tools or [], variables)
        for index, (start, end) in turns.items():
            left_out = left_out or self._unsaid(messages, index, chat.text[start:end], tools)
        return LabelledChat(chat.text, list(turns.values()), untrained, left_out)

    @staticmethod
    def _check_calls(index: int, message: Message, text: str) -> None:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            keys = function["arguments"] if isinstance(function["arguments"], dict) else ()
            words = [function["name"], *(key for key in keys if key.isidentifier())]
            if call.get("type") != "text" and any(word not in text for word in words):
                raise InputError(
                    f"the chat template leaves out a tool call of message {index + 1}, or its "
                    "arguments\n  Give --chat-template a template that knows tools."
                )

    @staticmethod
    def _untrained(index: int, pieces: list[Any], text: str, within: Span) -> list[Span]:
        """`pieces` make up a message's content, each with whether it is trained."""
        content = "".join(piece for piece, _ in pieces)
        at = text.rfind(content.strip(), *within)
        if at < 0:
            raise InputError(
                f"only a part of message {index + 1} is to be trained, but the chat template "
                "rewrites its text"
            )
        first, last, spans = at, at + len(content.strip()), []
        at -= len(content) - len(content.lstrip())
        for piece, is_trained in pieces:
            # A space at its end belongs to the token of the next word.
            end = at + len(piece.rstrip(" "))
            spans += [] if is_trained else [(max(at, first), min(end, last))]
            at += len(piece)
        return [(start, end) for start, end in spans if start < end]

    @staticmethod
    def _left_out(chat: RenderedChat, tools: list[Any], variables: Mapping[str, Any]) -> str:
        if chat.omits_message:
            return "a message"
        functions = [tool["function"] for tool in tools if isinstance(tool["function"], dict)]
        if any(str(function.get("name", "")) not in chat.text for function in functions):
            return "the tools"
        documents = variables.get("documents") or []
        texts = [each.get("text", "") if isinstance(each, dict) else each for each in documents]
        starts = [word for text in texts for word in str(text).split()[:1] if word.isalnum()]
        return "the documents" if any(word not in chat.text for word in starts) else ""

    def _unsaid(self, messages: list[Message], index: int, text: str, tools: Any) -> str:
        """What is missing from `text`, the turn of that message."""
        form, message = self.form, messages[index]
        inline, _, content = form.mend(_text_of(message, "text")).rpartition(form.end_think)
        inline = inline.replace(form.think + form.think_label, "", 1)
        if (reasoning := (_text_of(message, "thinking") or inline).strip()) not in text:
            kept_if_last = reasoning in self.template.render(messages[: index + 1], tools)
            return EARLIER_REASONING if kept_if_last else "reasoning"
        return "" if content.strip() in text else "the text of an answer"
