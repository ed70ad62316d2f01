"""Every option, once: for flags, config files and keyword arguments alike."""

import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from headrace import _engine
from headrace.errors import InputError
from headrace.files import read_text

Parser = Callable[[Any], Any]

# These belong to the command line alone.
DISPLAY_FLAGS = {"json": bool, "show": int}


def _number(kind: type, low: float, high: float = 2**40) -> Parser:
    def parse(value: Any) -> Any:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not low <= number <= high or (kind is int and not number.is_integer()):
            noun = "a whole number" if kind is int else "a number"
            raise InputError(f"expected {noun} from {low} to {high}, got {value!r}")
        return kind(number)

    return parse


def _word(value: Any) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _size(value: Any) -> int:
    return _engine.parse_size(_word(value))


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise InputError(f"expected a path, got {value!r}")
    return Path(os.path.expanduser(value))  # noqa: PTH111  (Path.expanduser raises on "~nobody")


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"expected true or false, got {value!r}")
    return value


def _no_checkpoints(value: Any) -> int:
    if str(value) != "0":
        raise InputError("this version writes no checkpoints, so only 0 is accepted")
    return 0


def _option(default: Any, parse: Parser, metavar: str | None, text: str | None) -> Any:
    """Without a `metavar` it is a switch, and without a `text` it is left out of --help."""
    metadata = {"parse": parse, "metavar": metavar, "help": text}
    return dataclasses.field(default=default, metadata=metadata)


def _choice(choices: list[str], text: str | None) -> Any:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, got {value!r}")
        return value

    return _option(choices[0], parse, "|".join(choices), text)


_COUNT = _number(int, 1)


@dataclass(frozen=True)
class DataOptions:
    max_length: int | None = _option(
        None,
        _number(int, 2),
        "N",
        "cut examples to this many tokens (default: the model's context)",
    )
    chat_template: Path | None = _option(
        None, _path, "FILE", "a Jinja chat template to use in place of the model's"
    )
    ram: int | None = _option(
        None,
        _size,
        "SIZE",
        "cap on the memory of the whole process (default: most of what is free)",
    )


@dataclass(frozen=True)
class TrainOptions(DataOptions):
    out: Path | None = _option(None, _path, "RUN", "the folder to write to (required)")
    steps: int | None = _option(None, _COUNT, "N", "stop after this many steps")
    epochs: float | None = _option(
        None,
        _number(float, 1e-6, 10**6),
        "E",
        "stop after this many passes over the data (default: 1, unless --steps is given)",
    )
    batch_tokens: int = _option(
        4096, _number(int, 1, 2**26), "N", "a step takes whole examples up to this many tokens"
    )
    no_shuffle: bool = _option(False, _switch, None, "take examples in file order")
    seed: int = _option(0, _number(int, 0, 2**53), "N", "decides the order of examples")
    lr: float = _option(2e-5, _number(float, 0, 10), "RATE", "peak learning rate of AdamW")
    schedule: str = _choice(["linear", "cosine", "constant"], "learning rate after the warm-up")
    warmup: int = _option(0, _number(int, 0), "N", "steps over which the rate rises from zero")
    weight_decay: float = _option(0.0, _number(float, 0, 100), "RATE", "spares norms and biases")
    clip: float = _option(1.0, _number(float, 0), "NORM", "largest gradient norm, or 0 for any")
    eval_data: Path | None = _option(
        None, _path, "FILE", "held-out examples, scored before and after training"
    )
    eval_every: int | None = _option(None, _COUNT, "N", "also score them every N steps")
    precision: str = _choice(["bf16", "fp32"], "of weights, activations and the export")
    disk: Path | None = _option(None, _path, "DIR", "where scratch files go (default: RUN)")
    disk_size: int | None = _option(None, _size, "SIZE", "cap on the tensors kept there")
    activations: str = _choice(
        ["auto", "spill", "recompute"], "what to do with activations that do not fit in --ram"
    )
    micro_batch_tokens: int | None = _option(
        None, _COUNT, "N", "tokens that pass through a stage at once (default: planned)"
    )
    device: str = _option("auto", _word, "auto|cpu", "where to compute")
    threads: int | None = _option(
        None, _number(int, 1, 1024), "N", "compute threads (default: one for each core)"
    )
    trace: Path | None = _option(None, _path, "FILE", "write a timeline that Perfetto opens")
    # These have one useful value, or serve the simulated device alone.
    vram: int | None = _option(None, _size, "SIZE", None)
    optimizer: str = _choice(["adamw"], None)
    save_every: int = _option(0, _no_checkpoints, "N", None)


Options = TypeVar("Options", bound=DataOptions)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_all(values: Mapping[Any, Any], label: Callable[[str], str]) -> dict[str, Any]:
    known = {field.name: field for field in dataclasses.fields(TrainOptions)}
    parsed = {}
    for key, value in values.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"\n  Did you mean {flag_of(close[0])[2:]}?" if close else ""
            raise InputError(f"{label(str(key))}: unknown option{hint}")
        try:
            if value is not None:
                parsed[name] = known[name].metadata["parse"](value)
        except InputError as error:
            raise InputError(f"{label(str(key))}: {error}") from None
    return parsed


def read_config(path: Path) -> dict[Any, Any]:
    import yaml

    try:
        values = yaml.safe_load(read_text(path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: invalid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: invalid YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: expected lines of `option: value`")
    for key, value in (values or {}).items():
        if isinstance(value, list | dict):
            raise InputError(f"{path}: {key}: expected a single value")
    return values or {}


def make_options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """`given` wins over the file that its "config" names. One file can serve every command."""
    given = dict(given)
    values = {}
    if (config := given.pop("config", None)) is not None:
        stored = read_config(_path(config))
        stored = {key: value for key, value in stored.items() if key not in DISPLAY_FLAGS}
        values = _parse_all(stored, lambda key: f"{config}: {key}")
    values |= _parse_all(given, flag_of)
    own = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in values.items() if name in own})
