"""The YAML of `--config`."""

from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.files import read_text


def _plain(node: Any, path: Path, depth: int) -> Any:
    """Scalars stay as they were typed, as a flag's do: YAML would make `no` and `1.10` others."""
    place = f"{path}:{node.start_mark.line + 1}"
    if node.id == "scalar":
        return None if node.tag.endswith(":null") else node.value
    if depth == 0:
        raise InputError(f"{place}: expected a single value")
    if node.id == "sequence":
        return [_plain(item, path, depth - 1) for item in node.value]
    values = {}
    for key, value in node.value:
        if (name := _plain(key, path, 0)) in values:
            raise InputError(f"{path}:{key.start_mark.line + 1}: {name} is there twice")
        values[name] = _plain(value, path, depth - 1)
    return values


def read_config(path: Path) -> dict[Any, Any]:
    import yaml

    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: invalid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: invalid YAML: {error}") from None
    values = root and _plain(root, path, 2)
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: expected lines of `option: value`")
    return values or {}
