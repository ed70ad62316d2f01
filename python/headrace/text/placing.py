"""Puts the placeholder tokens of a chat's media where their marks stand in its text."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from headrace.errors import InputError, SettingError
from headrace.media.files import Kind, MediaFile
from headrace.media.layouts import RUN
from headrace.media.processor import Placed
from headrace.text.markers import MEDIUM, number_of

if TYPE_CHECKING:
    from tokenizers import Encoding

_SLACK_TOKENS = 2**16


class Placing:
    """Its `text` has one token for each run of placeholders, which `lengthen` then repeats."""

    def __init__(
        self,
        text: str,
        files: Sequence[MediaFile],
        place: Callable[[MediaFile], tuple[str, list[Placed]]],
        placeholder: Callable[[Kind], str],
        max_tokens: int,
    ) -> None:
        """It stops at media that are far past `max_tokens`. Nearer that, the caller says more."""
        marks = list(MEDIUM.finditer(text)) if files else []
        if sorted(number_of(mark[0]) for mark in marks) != list(range(len(files))):
            raise InputError(
                "the chat template leaves out an image or a sound\n"
                "  Put it into a message of the user."
            )
        self.text, done, tokens = "", 0, 0
        self._runs: list[tuple[int, Placed]] = []  # Each with the character of its token.
        self._growth: list[tuple[int, int]] = []
        for mark in marks:
            own, placed = place(file := files[number_of(mark[0])])
            tokens += sum(each.tokens for each in placed)
            if tokens > max_tokens + _SLACK_TOKENS:
                cause = f"the media take far more than the context of {max_tokens:,} tokens"
                raise SettingError(cause, None, "context_length_exceeded")
            first, *rest = own.split(RUN)
            self.text += text[done : mark.start()] + first
            for each, after in zip(placed, rest, strict=True):
                self._runs.append((len(self.text), each))
                self.text += placeholder(file.modality) + after
            done = mark.end()
            self._growth.append((done, len(self.text) - done))
        self.text += text[done:]

    def moved(self, character: int) -> int:
        """From its place in the text with marks to that in `text`."""
        return character + max((by for at, by in self._growth if at <= character), default=0)

    def lengthen(self, encoding: "Encoding", *rows: list[int]) -> list[Placed]:
        """Each of `rows` has a value for each token. What `encoding` does not reach is left out."""
        added, placed = 0, []
        for character, each in self._runs:
            if (token := encoding.char_to_token(character)) is not None:
                each.medium.first_token = at = token + added
                for row in rows:
                    row[at : at + 1] = [row[at]] * each.tokens
                added += each.tokens - 1
                placed.append(each)
        return placed
