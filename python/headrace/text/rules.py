"""Builds a grammar in llguidance's Lark."""

import json
import time
from collections.abc import Callable
from typing import Any

from headrace.errors import InputError
from headrace.text.schemas import with_listed_keys

ANY_TEXT = "/(?s:.*)/"
COMPILE_SECONDS = 2  # Of processor time, so that a busy machine refuses nothing more.
# In a schema, this passes over the checks that no grammar can make, such as `uniqueItems`.
LENIENT: dict[str, Any] = {"x-guidance": {"lenient": True}}
_MAX_CHARACTERS = 2**22
_TOO_LONG = f"the grammar is over the limit of {_MAX_CHARACTERS:,} characters"
# With free white space a model can pad for ever, and little is forced.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text)


def within_limit(grammar: str) -> str:
    if len(grammar) > _MAX_CHARACTERS:
        raise InputError(_TOO_LONG)
    return grammar


def styled(schema: Any, is_strict: bool = True) -> str:
    if not isinstance(schema, dict):
        raise InputError("a JSON schema must be an object")
    own = schema.get("x-guidance")
    style = _JSON_STYLE | {"lenient": not is_strict} | (own if isinstance(own, dict) else {})
    return json.dumps(with_listed_keys(schema) | {"x-guidance": style})


class Rules:
    """Its methods return what may stand in a rule's body."""

    def __init__(self, marker: Callable[[str], str]) -> None:
        self.marker = marker  # As a token if it is one, and else as text.
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._characters = 0
        self._deadline = time.thread_time() + COMPILE_SECONDS
        self.is_strict = True

    def reserve(self, stem: str = "rule") -> str:
        self._bodies[name := f"{stem}{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise InputError(_TOO_LONG)
        if time.thread_time() > self._deadline:
            raise InputError(f"the grammar takes over the limit of {COMPILE_SECONDS} s to write")
        return name

    def add(self, body: str, stem: str = "rule") -> str:
        """Equal bodies share a rule, but each counts towards the limit."""
        if (key := stem + body) not in self._names:
            self._names[key] = self.reserve(stem)
        return self.define(self._names[key], body)

    def lexeme(self, body: str) -> str:
        return self.add(body, "LEXEME")

    def shortest(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        self.define(f"{(name := f'shortest{len(self._bodies)}')}[lazy]", body)
        return name

    def json(self, schema: Any) -> str:
        return self.add(f"%json {styled(schema, self.is_strict)}")

    @staticmethod
    def text(schema: dict[str, Any], without: str) -> str:
        """For a lexeme: a string of the schema's length that has no match of a regex."""
        lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
        return "/(?s:.{" + lengths + "})/ & ~/(?s:.*)" + without.replace("/", r"\/") + "(?s:.*)/"

    def grammar(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in ({"start": start} | self._bodies).items()
        )
