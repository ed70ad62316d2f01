"""The calls of Qwen3.5 and Qwen3-Coder: `<function=NAME>`, with a `<parameter=KEY>` for each value.

A string is written as it is, and anything else as JSON, so only the tool's schema tells "1" from 1.
"""

import json
import re
from typing import Any

from headrace.text import schemas
from headrace.text.answer import Functions
from headrace.text.forms.form import Form, Read
from headrace.text.rules import Rules, literal
from headrace.text.tool_calls import make_call

_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*")
# A value that runs into the next parameter has lost its end.
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?((?:(?!\n<parameter=).)*?)\n?</parameter>\s*(?=<parameter=|</function>)",
    re.DOTALL,
)
_END, _END_VALUE = "</function>", "\n</parameter>\n"
# The first templates print these as Python does.
_WORDS = {"True": "true", "False": "false", "None": "null"}


def _is_raw(options: list[schemas.Schema]) -> bool:
    """Whether a grammar can hold its strings without quotes."""
    return all(schemas.is_plain(one) for one in options if one.get("type") in ("string", None))


def _typed(text: str, options: list[schemas.Schema]) -> Any:
    """Text that is none of the schema's other types stays text."""
    try:
        value = json.loads(_WORDS.get(text.strip(), text), strict=False)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return text if _is_raw(options) else value
    if any(schemas.admits(one, value) for one in options):
        return value
    return text if any(one.get("type") == "string" for one in options) else value


class Tags(Form):
    name = "Qwen3.5"
    after_thought = "\n\n"
    unclosed_call = "<tool_call>\n<function="
    needs_ruling_out = True

    def is_in(self, template: str) -> bool:
        return all(tag in template for tag in (self.opener, "<function=", "<parameter="))

    def read(self, text: str, at: int, functions: Functions) -> Read:
        if not (head := _FUNCTION.match(text, at)):  # Qwen3's JSON is taken too.
            return super().read(text, at, functions)
        root = schemas.parameters_of(functions.get(head[1], {}))
        objects = schemas.options(root, root)
        arguments, at = {}, head.end()
        while parameter := _PARAMETER.match(text, at):
            key, at = parameter[1], parameter.end()
            own = {"anyOf": [schemas.field(one, key) for one in objects]}
            arguments[key] = _typed(parameter[2], schemas.options(own, root))
        if not text.startswith(_END, at):
            raise ValueError("the call has no end")
        return [make_call(head[1], arguments)], at + len(_END)

    def call_rule(self, rules: Rules, name: str, schema: schemas.Schema) -> str:
        objects = schemas.options(schema, schema)
        is_plain = len(objects) == 1 and schemas.is_plain(objects[0]) and "const" not in objects[0]
        fields = schemas.fields(objects[0]) if is_plain else []
        if not is_plain or not all(re.fullmatch(r"[^>\n]+", key) for key, _, _ in fields):
            return super().call_rule(rules, name, schema)
        parts = [literal(f"<function={name}>\n")]
        for key, own, is_needed in fields:
            start = literal(f"<parameter={key}>\n")
            parts.append(f"({start} ({self._value(rules, own, schema)})){'' if is_needed else '?'}")
        if (free := schemas.free_values(objects[0])) is not None:
            parts.append(rf"(/<parameter=[^>\n]+>\n/ ({self._value(rules, free, schema)}))*")
        return " ".join([*parts, literal(_END)])

    def _value(self, rules: Rules, schema: Any, root: schemas.Schema) -> str:
        """With its end, which keeps the lexer from running on."""
        options, end, bodies = schemas.options(schema, root), literal(_END_VALUE), []
        if not options or not _is_raw(options):
            return f"{rules.json(schemas.alone(schema, root))} {end}"
        for one in options:
            if "const" in one:
                text = value if isinstance(value := one["const"], str) else json.dumps(value)
                bodies.append(literal(text + _END_VALUE))
            elif one.get("type") in ("string", None):
                bodies.append(rules.lexeme(f"({rules.text(one, '</?parameter[=>]')}) {end}"))
            else:
                bodies.append(f"{rules.json(schemas.alone(one, root))} {end}")
            if one.get("type") in ("boolean", "null") and schemas.is_plain(one):
                words = [w for w, own in _WORDS.items() if schemas.admits(one, json.loads(own))]
                bodies += [literal(word + _END_VALUE) for word in words]
        return rules.add(" | ".join(bodies))
