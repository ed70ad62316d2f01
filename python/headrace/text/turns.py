"""Finds the assistant's turns in a rendered chat.

Rendering ever longer parts of a chat and comparing them is not enough, because templates rewrite
earlier turns: they drop reasoning, move the system prompt, or close the text with an extra token.
So the chat is rendered once more with an invisible mark in each message that is not the
assistant's. A turn then starts where the template's own generation prompt ends, counted from the
mark before it. That prompt is rendered from the few messages that lead up to the turn, so the time
grows only as the chat does. A turn ends with the last end token before the next mark.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from headrace.errors import InputError
from headrace.text.markers import MEDIUM
from headrace.text.template import GENERATION_CLOSE, GENERATION_OPEN, ChatTemplate, Message

Span = tuple[int, int]
Render = Callable[..., str]  # ChatTemplate.render, with one chat's tools and variables.

_MARK = re.compile("\U0010fff2([0-9]+)\U0010fff3")
_GENERATION = re.compile(f"{GENERATION_OPEN}(.*?){GENERATION_CLOSE}", re.DOTALL)
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_MEDIA = re.compile(rf"(?:{MEDIUM.pattern}(?:\s+(?=\S))?)+")
_ENDS_OF_A_TURN = 3  # Harmony's has reasoning, a preamble and a call.
_ADVICE = "\n  Give --chat-template a template that has {% generation %} marks."


@dataclass(frozen=True)
class RenderedChat:
    text: str
    turns: dict[int, Span]  # By the index of the assistant's message.
    omits_message: bool  # The template left out a message that is not the assistant's.


def _with_mark(message: Message, index: int, even_blank: bool) -> Message:
    content = message["content"]
    if message["role"] == "assistant" or not (even_blank or content.strip()):
        return message
    # Inside any white space, which the template may trim.
    at = len(content) - len(content.lstrip())
    # And after media, as a template may look at a message's first part.
    at = media.end() if (media := _MEDIA.match(content, at)) else at
    marked = f"{content[:at]}\U0010fff2{index}\U0010fff3{content[at:]}"
    return message | {"content": type(content)(marked)}


def _find_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text without marks, and where in it each message's mark stood."""
    positions = {}
    removed = 0
    for mark in _MARK.finditer(marked):
        positions[int(mark[1])] = mark.start() - removed
        removed += len(mark[0])
    return _MARK.sub("", marked), positions


def _lead_ups(messages: Sequence[Message], first: int) -> Iterator[tuple[int, list[Message]]]:
    """For each answer from `first` on, the messages that its prompt's end can depend on.

    Those are a system message at the start, the user's latest, and after that the latest answer
    with its results.
    """
    system = [message for message in messages[:1] if message["role"] == "system"]
    asked: list[Message] = []
    since: list[Message] = []
    for index, message in enumerate(messages[len(system) :], len(system)):
        if message["role"] == "assistant" and index >= first:
            yield index, system + asked + since
        if message["role"] == "user":
            asked, since = [message], []
        elif message["role"] == "assistant":
            since = [message]
        else:
            since.append(message)


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Of their common start."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[: i + 1] != b[: i + 1])


class TurnFinder:
    def __init__(self, template: ChatTemplate, special_tokens: Collection[str]) -> None:
        self.template = template
        self._special = special_tokens
        self._ends_last_turn = False
        self.end_tokens = self._probe_end_tokens()
        if not self.end_tokens:
            raise InputError(
                f"{template.origin}: the chat template does not end the assistant's turn with a "
                "special token of this tokenizer, so the model could not learn to stop"
            )
        names = "|".join(map(re.escape, self.end_tokens))
        # Line breaks after an end token count to the turn, as in TRL's training templates.
        self._end = re.compile(f"(?:{names})\n*")

    def _probe_end_tokens(self) -> list[str]:
        """The special tokens that follow a last answer, an earlier answer and a tool call."""
        question: Message = {"role": "user", "content": "Q"}
        answer: Message = {"role": "assistant", "content": "ANSWER"}
        function = {"name": "f", "arguments": {"ANSWER": 1}}
        call = {"id": "call00001", "type": "function", "function": function}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        found: dict[str, None] = {}
        for probe in ([question, answer], [question, answer, question], [question, calling]):
            try:
                _, _, rest = self.template.render(probe).partition("ANSWER")
            except InputError as error:
                if not found:
                    raise InputError(f"{self.template.origin}: {error}") from None
                continue
            places = sorted(
                (rest.find(token), -len(token), token) for token in self._special if token in rest
            )
            if probe[-1] is not calling:
                found |= {token: None for at, _, token in places[:1] if not rest[:at].strip()}
                self._ends_last_turn |= bool(found) and probe[-1] is answer
            elif places and not any(token in rest for token in found):
                found[places[-1][2]] = None
        return list(found)

    def find(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None,
        variables: Mapping[str, Any],
        first: int = 0,
    ) -> RenderedChat:
        """Turns before the message `first` may be left unfound, as each costs a rendering."""
        if not self._ends_last_turn:
            raise InputError(
                f"{self.template.origin}: the chat template puts no end token after an answer, but "
                f"only the next turn's {self.end_tokens[0]}, so the model could not learn to stop\n"
                "  Give --chat-template a template that ends the last answer with a token."
            )
        render = partial(self.template.render, tools=tools, extra=variables)
        text = render(messages)
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if (spans := self._declared_turns(messages, render, text)) and len(spans) == len(answers):
            return RenderedChat(text, dict(zip(answers, spans, strict=True)), False)

        marked, marks = self._mark(messages, render, text)
        while first > 0 and messages[first - 1]["role"] == "assistant":
            first -= 1
        starts: dict[int, int] = {}
        for index, before in _lead_ups(marked, first):
            previous = starts.get(index - 1)
            starts[index] = self._turn_start(index, before, render, text, marks, previous)
        bounds = sorted([*marks.values(), *starts.values(), len(text)])
        turns = {}
        for index, start in starts.items():
            bound = bounds[min(bisect_right(bounds, start), len(bounds) - 1)]
            ends = list(self._end.finditer(text, start, bound))
            if not ends or start == starts.get(index - 1):
                raise InputError(f"cannot find the end of message {index + 1}'s turn" + _ADVICE)
            turns[index] = (start, ends[-1].end())
        others = [i for i, message in enumerate(messages) if message["role"] != "assistant"]
        omits = any(i not in marks and messages[i]["content"].strip() for i in others)
        return RenderedChat(text, turns, omits)

    def _mark(
        self, messages: Sequence[Message], render: Render, text: str
    ) -> tuple[list[Message], dict[int, int]]:
        """The messages with marks, and their places in `text`.

        A template may treat a blank message differently once it holds a mark. Such a message can
        go without one only before the first answer, where no turn's end depends on it.
        """
        first_answer = [message["role"] for message in messages].index("assistant")
        for spared in (0, first_answer):
            marked = [_with_mark(message, i, i >= spared) for i, message in enumerate(messages)]
            plain, marks = _find_marks(render(marked))
            if plain == text:
                return marked, marks
        raise InputError("cannot tell which tokens are the assistant's" + _ADVICE)

    def _declared_turns(self, messages: Sequence[Message], render: Render, text: str) -> list[Span]:
        """The template's {% generation %} blocks, each with an end token that directly follows."""
        if "endgeneration" not in self.template.source:
            return []
        spans: list[Span] = []
        for block in _GENERATION.finditer(render(messages, mark_generation=True)):
            start = block.start() - 2 * len(spans)
            end = start + len(block[1])
            trailing = self._end.match(text, end)
            if text[start:end] != block[1] or not (trailing or self._end.search(block[1])):
                return []
            spans.append((start, trailing.end() if trailing else end))
        return spans

    def _turn_start(
        self,
        index: int,
        before: Sequence[Message],
        render: Render,
        text: str,
        marks: dict[int, int],
        previous: int | None,
    ) -> int:
        """`previous` is the start of the message before, if that is the assistant's too."""
        if not before:
            return self._opening_turn_start(text)
        prompt, prompt_marks = _find_marks(render(before, prompt=True))
        anchor = max(
            (i for i in prompt_marks if i in marks), key=prompt_marks.__getitem__, default=None
        )
        at_prompt, at_text = (0, 0) if anchor is None else (prompt_marks[anchor], marks[anchor])
        tail = prompt[at_prompt:]
        if previous is not None:
            tail, at_text = self._after_answer(tail, text, previous) or (tail, at_text)
        # A prompt may go further than the finished turn does, as by opening a reasoning block.
        shared = shared_length(tail, text[at_text : at_text + len(tail)])
        if shared < len(tail) and (tag := _OPEN_TAG.search(tail, 0, shared)):
            shared = tag.start()  # The answer only happens to begin as that tag does.
        if self._end.search(tail, shared):
            raise InputError(f"cannot find the start of message {index + 1}'s turn" + _ADVICE)
        return at_text + shared

    def _after_answer(self, prompt: str, text: str, start: int) -> tuple[str, int] | None:
        """The header that ends `prompt`, and where it follows the answer that begins at `start`.

        That answer may look different in the prompt, where it is the last. So of the next end
        tokens, the one counts that follows the most of the same text.
        """
        header = self._end.split(prompt)[-1]
        said, opening = prompt.removesuffix(header)[::-1], header.split("\n")[0]
        ends = [end.end() for end in islice(self._end.finditer(text, start), _ENDS_OF_A_TURN)]
        ends = [end for end in ends if text.startswith(opening, end)]
        best = max(ends, key=lambda end: shared_length(said, text[start:end][::-1]), default=None)
        return None if best is None else (header, best)

    def _opening_turn_start(self, text: str) -> int:
        """Few templates render an empty chat, so the assistant's header is learned from another."""
        question = [{"role": "user", "content": "Q"}]
        prompt = self.template.render(question, prompt=True)
        header = prompt[shared_length(prompt, self.template.render(question)) :]
        if not header or header not in text:
            raise InputError("cannot find the start of message 1's turn" + _ADVICE)
        return text.index(header) + len(header)
