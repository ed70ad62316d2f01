"""Takes a tool's JSON schema apart, for the forms whose arguments are not JSON.

A schema comes from the request, unchecked. What is not understood here is left whole.
"""

import json
from collections.abc import Mapping
from typing import Any

from headrace.errors import InputError

Schema = dict[str, Any]

_MAX_OPTIONS = 1000  # A schema with more is left whole.
_MAX_ADDED_CHARACTERS = 2**20  # Past them, `propertyNames` is left as it is.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}
_PLAIN: dict[str, type] = {"properties": dict, "required": list, "items": dict}
_PLAIN |= dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], int)
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OTHERS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "pattern", "format"}
_OTHERS |= {"prefixItems", "uniqueItems", "contains", "unevaluatedItems", "unevaluatedProperties"}
_OTHERS |= {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_OTHERS |= {"dependencies", "dependentRequired", "dependentSchemas"}
_CHECKS = {*_PLAIN, *_BOUNDS, *_OTHERS, "const"}


def with_listed_keys(schema: Schema) -> Schema:
    """The keys that `propertyNames` lists become `properties`, which a grammar can hold."""
    room = _MAX_ADDED_CHARACTERS

    def rewritten(one: Schema) -> Schema:
        nonlocal room
        if one.get("type") != "object" or "propertyNames" not in one or room < 0:
            return one
        keys: list[Any] = [name.get("const") for name in options(one["propertyNames"], schema)]
        room -= _MAX_OPTIONS + len(keys) * len(repr(one))
        is_listed = all(isinstance(key, str) for key in keys) and room >= 0
        if not is_listed or "patternProperties" in one or one.get("additionalProperties") is False:
            return one
        del one["propertyNames"]
        return one | {"properties": {k: field(one, k) for k in keys}, "additionalProperties": False}

    try:
        text = json.dumps(schema)
        return json.loads(text, object_hook=rewritten) if "propertyNames" in text else schema
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON, or is nested too deeply: {error}") from None


def parameters_of(function: Mapping[str, Any]) -> Any:
    """Unless it says otherwise, a function takes only the arguments that it lists."""
    schema = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(schema, dict):
        return schema
    usual = {"type": "object", "additionalProperties": "properties" not in schema}
    return with_listed_keys(usual | schema)


def _referred(pointer: Any, root: Any) -> list[Any] | None:
    start, *path = str(pointer).split("/")
    for key in path:
        root = root.get(key) if isinstance(root, dict) else None
    return [root] if start == "#" and isinstance(root, dict) else None


def _parts(schema: Schema, root: Schema) -> list[Any] | None:
    """The schemas of which a value must fit one, if it says no more than that."""
    kind, checks = schema.get("type"), schema.keys() & _CHECKS
    if isinstance(kind, list):
        return [schema | {"type": name} for name in _TYPES.values() if name in kind]
    if isinstance(values := schema.get("enum", [schema.get("const")]), list) and (
        "enum" in schema or ("const" in schema and kind is None)
    ):
        typed = [{"type": _TYPES.get(type(value)), "const": value} for value in values]
        return [one for one in typed if one["type"] and admits({"type": kind}, one["const"])]
    parts = _referred(schema["$ref"], root) if checks == {"$ref"} else None
    for key in ("anyOf", "oneOf", "allOf"):
        if checks == {key} and isinstance(schema[key], list):
            parts = schema[key] if key != "allOf" or len(schema[key]) == 1 else None
    return parts and [{"type": kind} | p if kind and isinstance(p, dict) else p for p in parts]


def options(schema: Any, root: Schema) -> list[Schema]:
    """Its alternatives, each with at most one type. An enum gives a `const` for each value."""
    found, left, seen, steps = [], [schema], set(), 0
    while left:
        one = {} if (one := left.pop()) is True else one
        if not isinstance(one, dict) or (key := repr((one.get("$ref"), one.get("type")))) in seen:
            continue
        if (parts := _parts(one, root)) is None:
            found.append(one)
        elif (steps := steps + len(parts)) > _MAX_OPTIONS:
            return [{"allOf": [schema]}]
        else:
            left += parts[::-1]
            seen.update([key] if one.keys() & _CHECKS == {"$ref"} else [])
    return found


def is_plain(option: Schema) -> bool:
    """Whether it asks only for a type, a constant, lengths, items and fields."""
    return (
        not option.keys() & _OTHERS
        and all(type(option[key]) is kind for key, kind in _PLAIN.items() if key in option)
        and all(option.get(key, 0) >= 0 for key, kind in _PLAIN.items() if kind is int)
        and all(isinstance(key, str) for key in option.get("required", ()))
    )


def admits(option: Schema, value: Any) -> bool:
    """By its type and its constant alone."""
    kind = _TYPES.get(type(value))
    kinds = (None, kind, "number" if kind == "integer" else kind)
    return option.get("type") in kinds and option.get("const", value) == value


def field(option: Schema, key: str) -> Any:
    """A key that is not listed has the schema of the additional ones, or any."""
    listed = option.get("properties")
    other = option.get("additionalProperties") or {}
    return listed.get(key, other) if isinstance(listed, dict) else other


def fields(option: Schema) -> list[tuple[str, Any, bool]]:
    """Of a plain object: each key, its schema, and whether it is required."""
    needed = dict.fromkeys(option.get("required", ()))
    listed = {key: own for key, own in option.get("properties", {}).items() if own is not False}
    return [(key, field(option, key), key in needed) for key in listed | needed]


def free_values(option: Schema) -> Any:
    """Their schema, if a plain object names no field and allows any. Otherwise None."""
    other = option.get("additionalProperties", True)
    return None if other is False or option.get("properties") or option.get("required") else other


def alone(schema: Any, root: Schema) -> Any:
    """A part of `root` as a schema of its own, with all that it may refer to."""
    if not isinstance(schema, dict):
        raise InputError("a JSON schema must be an object")
    if schema.get("type") in ("number", "integer", "boolean", "null") and is_plain(schema):
        return {key: own for key, own in schema.items() if key in ("type", "const", *_BOUNDS)}
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = json.dumps(schema | {"$defs": {"root": root}})
    return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
