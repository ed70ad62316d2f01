"""Keeps what a message spells from being read as a token of the template."""

import json
import re
from collections.abc import Collection
from typing import Any, Literal

from headrace.errors import InputError

# Put inside a marker, it hides that from the tokenizer, whose normaliser then drops it.
PLAIN = "\U0010fff4"
# This and the other private-use characters that carry marks through a template.
_RESERVED = "[\U0010fe00-\U0010fff7]"
# What stands for a file in a message's content. In a template's text, its number is added.
MARKS: dict[Literal["image", "audio"], str] = {"image": "\U0010fe00", "audio": "\U0010ff00"}
MEDIUM = re.compile("([\U0010fe00-\U0010ff7f])")
IMAGE = re.compile("([\U0010fe00-\U0010fe7f])")


def number_of(mark: str) -> int:
    return ord(mark) % 256


class JsonText(str):
    """A tool's result that was given as a JSON value. A template's `tojson` does not quote it."""

    @classmethod
    def of(cls, value: Any) -> "JsonText":
        return cls(json.dumps(value, ensure_ascii=False, default=str))


def check_unreserved(text: str) -> None:
    if not text.isascii() and (found := re.search(_RESERVED, text)):
        raise InputError(f"the text has U+{ord(found[0]):X}, which is kept for internal use")


class Guard:
    def __init__(self, markers: Collection[str]) -> None:
        spelled = "|".join(re.escape(marker) for marker in markers if len(marker) > 1) or "(?!)"
        self._any = re.compile(spelled)
        self._start = re.compile(f"(?={spelled}).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """A copy of a JSON value in which no string holds one of the markers."""
        if isinstance(value, str):
            check_unreserved(value)
            if not self._any.search(value):
                return value
            return type(value)(self._start.sub(rf"\g<0>{PLAIN}", value))
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value
