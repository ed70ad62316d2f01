"""Every option, once: for flags, config files and keyword arguments alike."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.files import read_text
from headrace.values import (
    Parser,
    as_adapters,
    as_columns,
    as_counts,
    as_fanouts,
    as_key,
    as_model,
    as_number,
    as_path,
    as_paths,
    as_size,
    as_size_or_zero,
    as_switch,
    as_urls,
    as_word,
    as_words,
)

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def _option(
    default: Any, parse: Parser, metavar: str | None, text: str, commands: str = "train plan"
) -> Any:
    """Without a `metavar` it is a switch. Every command takes it, and `commands` list it."""
    metadata = {"parse": parse, "metavar": metavar, "help": text, "commands": commands.split()}
    return dataclasses.field(default=default, metadata=metadata)


def _choice(
    choices: list[str], text: str, commands: str = "train plan", has_default: bool = True
) -> Any:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, got {value!r}")
        return value

    return _option(choices[0] if has_default else None, parse, "|".join(choices), text, commands)


_LISTED = {"data", "columns", "adapter", "lora_modules", "lora_tokens", "choices"}
_LISTED |= {"prompt_lengths", "output_lengths", "concurrency", "fanout", "worker"}
_COUNT = as_number(int, 1)
_ASKING = "generate chat eval batch"
_INFERRING = "serve generate chat eval batch"
_SIZING = f"plan bench {_INFERRING}"
_COMPUTING = f"train {_SIZING}"


@dataclass(frozen=True)
class Options:
    # These two are arguments on the command line, and keys in a config file.
    model: str | None = _option(None, as_model, "MODEL", "", "")
    data: list[Path] | None = _option(None, as_paths, "DATA", "", "")
    out: Path | None = _option(
        None,
        as_path,
        "PATH",
        "where to write",
        "train export merge quantize eval batch report bench",
    )
    max_length: int | None = _option(
        None,
        as_number(int, 2),
        "N",
        "the most tokens of an example, or of a prompt and its answer (default: the context)",
        f"data {_COMPUTING}",
    )
    chat_template: Path | None = _option(
        None, as_path, "FILE", "a Jinja chat template in place of the model's", f"data {_COMPUTING}"
    )
    columns: dict[str, str] | None = _option(
        None,
        as_columns,
        "MAP",
        "the data's own names, as in prompt=Frage,completion=Antwort",
        "data train plan eval batch",
    )
    split_turns: bool = _option(
        False, as_switch, None, "make an example of each assistant turn", "data train plan"
    )
    objective: str = _choice(["sft", "dpo"], "learn answers, or preferences", "data train plan")
    beta: float = _option(
        0.1, as_number(float, 1e-6, 100), "B", "how closely DPO stays to the start", "train"
    )
    lora: int | None = _option(
        None, as_number(int, 1, 512), "RANK", "train an adapter of this rank, and freeze the model"
    )
    lora_alpha: float | None = _option(
        None, as_number(float, 1e-6, 10**6), "A", "its scale is A / RANK (default: 2 x RANK)"
    )
    lora_dropout: float | None = _option(
        None, as_number(float, 0, 0.99), "P", "of its inputs (default: 0)"
    )
    lora_modules: list[str] | None = _option(
        None, as_words, "LIST", "such as q_proj,v_proj (default: every projection of the layers)"
    )
    lora_tokens: list[str] | None = _option(
        None, as_words, "LIST", "also train these tokens' rows: their text, ids, or `template`"
    )
    adapter: dict[str, str] | None = _option(
        None,
        as_adapters,
        "[NAME=]DIR",
        "a PEFT adapter to apply, or to train on. A server takes several",
        f"data {_COMPUTING}",
    )
    steps: int | None = _option(None, _COUNT, "N", "stop after this many steps")
    epochs: float | None = _option(
        None,
        as_number(float, 1e-6, 10**6),
        "E",
        "stop after this many passes over the data (default: 1, unless --steps is given)",
    )
    batch_tokens: int | None = _option(
        None,
        as_number(int, 1, 2**26),
        "N",
        "a step takes whole examples up to this many tokens (default: planned, from 4096 up)",
    )
    no_shuffle: bool = _option(False, as_switch, None, "take examples in file order", "train")
    seed: int | None = _option(
        None,
        as_number(int, 0, 2**53),
        "N",
        "decides all that is random (default: 0 in training)",
        f"train bench {_ASKING}",
    )
    lr: float | None = _option(
        None,
        as_number(float, 0, 10),
        "RATE",
        "peak learning rate (default: 2e-5, or 1e-6 for DPO, and ten times that for an adapter)",
        "train",
    )
    schedule: str = _choice(["linear", "cosine", "constant"], "the rate after warm-up", "train")
    warmup: int = _option(0, as_number(int, 0), "N", "steps over which the rate rises", "train")
    weight_decay: float = _option(
        0.0, as_number(float, 0, 100), "RATE", "spares norms and biases", "train"
    )
    clip: float = _option(
        1.0, as_number(float, 0), "NORM", "largest gradient norm, or 0 for any", "train"
    )
    optimizer: str = _choice(
        ["adamw", "adamw-bf16", "adamw-8bit"], "with 10, 4 or 2 bytes of state a weight"
    )
    precision: str = _choice(
        ["bf16", "fp32"],
        "of weights, activations, the KV cache and the export",
        f"merge {_COMPUTING}",
    )
    weights: str | None = _choice(
        ["bf16", "int8", "fp6"],
        "of the model's matrices, frozen if quantised (default: as its files have them)",
        f"quantize {_COMPUTING}",
        has_default=False,
    )
    eval_data: Path | None = _option(
        None, as_path, "FILE", "held-out examples, scored before and after training", "train"
    )
    eval_every: int | None = _option(None, _COUNT, "N", "also score them every N steps", "train")
    keep_if_better: bool = _option(
        False,
        as_switch,
        None,
        "train in rounds, and undo each that does not lower the held-out loss",
    )
    round_examples: int = _option(200, _COUNT, "N", "the examples of such a round", "train")
    min_gain: float = _option(
        0.0, as_number(float, -100, 100), "LOSS", "by which it must lower it", "train"
    )
    save_every: int | None = _option(
        None,
        as_number(int, 0),
        "N",
        "steps between checkpoints, or 0 for none (default: from the time that a save takes)",
    )
    keep_checkpoints: int | None = _option(
        None, as_number(int, 1, 10**4), "N", "how many of them to keep (default: as before, or 2)"
    )
    retries: int = _option(
        0, as_number(int, 0, 10**4), "N", "restarts after a crash or a disk error", "train"
    )
    ranks: int | None = _option(
        None, as_number(int, 1, 4096), "N", "plan for so many under torchrun", "plan"
    )
    sequence_parallel: int = _option(
        1, as_number(int, 1, 4096), "N", "under torchrun, so many ranks share each sequence"
    )
    expert_parallel: bool = _option(
        False, as_switch, None, "under torchrun, each rank computes its own experts"
    )
    rank_timeout: float = _option(
        60, as_number(float, 2, 86400), "SECONDS", "after which a silent rank ends the run", "train"
    )
    metrics_port: int | None = _option(
        None, as_number(int, 0, 65535), "PORT", "serve Prometheus metrics here", "train"
    )
    metrics_host: str = _option("127.0.0.1", as_word, "HOST", "and on this address", "train")
    tensorboard: bool = _option(False, as_switch, None, "log to RUN/tensorboard", "train report")
    ram: int | None = _option(
        None,
        as_size,
        "SIZE",
        "cap on the memory of the whole process (default: most of what is free)",
        f"data export merge quantize {_COMPUTING}",
    )
    vram: int | None = _option(
        None,
        as_size,
        "SIZE",
        "cap on what it takes of the GPU (default: 90% of what is free)",
        _COMPUTING,
    )
    disk: Path | None = _option(
        None,
        as_path,
        "DIR",
        "where scratch files go (default: RUN, or the user's cache)",
        f"doctor {_COMPUTING}",
    )
    disk_size: int | None = _option(
        None, as_size_or_zero, "SIZE", "cap on the tensors kept there", _COMPUTING
    )
    activations: str = _choice(
        ["auto", "keep", "spill", "recompute"], "what becomes of them when memory is short"
    )
    micro_batch_tokens: int | None = _option(
        None, _COUNT, "N", "tokens that pass through a stage at once (default: planned)", _COMPUTING
    )
    device: str = _option(
        "auto", as_word, "auto|cpu|cuda[:N]", "where to compute", f"doctor {_COMPUTING}"
    )
    threads: int | None = _option(
        None,
        as_number(int, 1, 1024),
        "N",
        "compute threads (default: one for each core)",
        f"doctor {_COMPUTING}",
    )
    trace: Path | None = _option(
        None, as_path, "FILE", "write a timeline for Perfetto", f"train {_INFERRING}"
    )
    kv_dir: Path | None = _option(
        None, as_path, "DIR", "keep the KV cache here, across restarts", _SIZING
    )
    kv_size: int | None = _option(
        None,
        as_size,
        "SIZE",
        "cap on that (default: a quarter of what is free, up to 32GiB)",
        _SIZING,
    )
    kv_pool: str | None = _option(
        None, as_key, "URL", "share the KV cache through this Valkey or Redis server", _SIZING
    )
    role: str = _choice(["both", "prefill", "decode"], "what `route` sends it", "serve")
    kv_load: str = _choice(
        ["auto", "always"], "load cached blocks where that is quicker, or always", _INFERRING
    )
    kv_tokens: int | None = _option(
        None, as_number(int, 32, 2**24), "N", "cap on the tokens cached where it computes", _SIZING
    )
    max_sequences: int | None = _option(
        None, as_number(int, 1, 4096), "N", "answers computed at once (default: planned)", _SIZING
    )
    host: str = _option("127.0.0.1", as_word, "HOST", "the address to listen on", "serve route")
    port: int = _option(8000, as_number(int, 0, 65535), "PORT", "or 0 for any", "serve route")
    api_key: str | None = _option(
        None, as_key, "KEY", "clients must send this (default: $HEADRACE_API_KEY)", "serve route"
    )
    served_model_name: str | None = _option(
        None, as_word, "NAME", "the model's id (default: MODEL)", "serve"
    )
    max_queue: int = _option(
        512, as_number(int, 0, 2**20), "N", "answers that may wait for a server", "serve route"
    )
    max_body: int = _option(4 * 2**20, as_size, "SIZE", "cap on a request's body", "serve route")
    request_ram: int = _option(
        64 * 2**20, as_size, "SIZE", "of --ram, what open requests may hold", "serve"
    )
    drain_seconds: int = _option(
        60, as_number(int, 0), "N", "how long answers may go on after SIGTERM", "serve route"
    )
    worker: list[str] | None = _option(
        None,
        as_urls,
        "URL",
        "a `headrace serve`: to route to, or whose speed to plan with",
        "route plan",
    )
    worker_key: str | None = _option(
        None, as_key, "KEY", "its --api-key (default: $HEADRACE_WORKER_KEY)", "route plan"
    )
    worker_timeout: float = _option(
        10, as_number(float, 0.1, 3600), "SECONDS", "after which a silent worker is down", "route"
    )
    max_ttft: float | None = _option(
        None, as_number(float, 1e-6, 1e6), "SECONDS", "the target for a first token", "route plan"
    )
    max_tpot: float | None = _option(
        None, as_number(float, 1e-6, 1e6), "SECONDS", "and for each further one", "route plan"
    )
    pool_size: int = _option(
        32 * 2**30, as_size_or_zero, "SIZE", "what the KV pool holds", "route plan"
    )
    workers: int = _option(1, as_number(int, 1, 1024), "N", "of a simulated cluster", "plan")
    prefill_workers: int = _option(
        0, as_number(int, 0, 1024), "N", "of those, with --role prefill", "plan"
    )
    rate: float = _option(
        1.0, as_number(float, 1e-6, 1e6), "X", "replay at X times the trace's pace", "plan"
    )
    block_tokens: int = _option(
        512, as_number(int, 1, 2**20), "N", "that one of its hash_ids stands for", "plan"
    )
    system: str | None = _option(None, as_word, "TEXT", "a system message", _ASKING)
    raw: bool = _option(
        False, as_switch, None, "continue PROMPT, with no chat template", "generate eval batch"
    )
    no_think: bool = _option(False, as_switch, None, "switch the model's reasoning off", _ASKING)
    reasoning_effort: str | None = _option(
        None, as_word, "low|medium|high", "how long the model reasons, if it knows this", _ASKING
    )
    max_tokens: int | None = _option(None, _COUNT, "N", "the most tokens of an answer", _ASKING)
    temperature: float | None = _option(
        None, as_number(float, 0, 100), "T", "0 is greedy (default: the model's, or 0)", _ASKING
    )
    top_p: float | None = _option(
        None,
        as_number(float, 0, 1),
        "P",
        "draw from the likeliest that make up this share",
        _ASKING,
    )
    top_k: int | None = _option(
        None, as_number(int, 0, 2**30), "K", "draw from this many, or 0 for all", _ASKING
    )
    min_p: float | None = _option(
        None,
        as_number(float, 0, 1),
        "P",
        "leave out those under this share of the likeliest",
        _ASKING,
    )
    repetition_penalty: float | None = _option(
        None, as_number(float, 0.01, 100), "R", "as in Transformers", _ASKING
    )
    stop: str | None = _option(None, as_word, "TEXT", "end the answer before this", _ASKING)
    ignore_eos: bool = _option(
        False, as_switch, None, "go on past the end token", "generate chat batch"
    )
    json_schema: Path | None = _option(
        None, as_path, "FILE", "answer in JSON of this schema", _ASKING
    )
    regex: str | None = _option(None, as_word, "PATTERN", "answer with a match of this", _ASKING)
    prompt_template: str | None = _option(
        None, as_word, "TEXT|FILE", "makes a prompt of each row, as in 'Translate: {text}'", "batch"
    )
    choices: list[str] | None = _option(
        None, as_words, "LIST", "label each row with one of these, as in yes,no", "batch"
    )
    metrics: str | None = _option(
        None, as_word, "LIST", "of perplexity, choice, exact, bleu, rouge and script", "eval"
    )
    script: str | None = _option(
        None, as_word, "NAME", "the wanted script, such as Hant, Hans, Thai or Latn", "eval"
    )
    extract: str | None = _option(
        None,
        as_word,
        "PATTERN",
        "compare only the last match of this, or the last `number`",
        "eval",
    )
    limit: int | None = _option(None, _COUNT, "N", "score only the first N examples", "eval")
    prompt_lengths: list[int] | None = _option(
        None, as_counts, "LIST", "tokens of a prompt (default: 128,1024)", "bench"
    )
    output_lengths: list[int] | None = _option(
        None, as_counts, "LIST", "tokens of an answer (default: 64)", "bench"
    )
    concurrency: list[int] | None = _option(
        None, partial(as_counts, most=4096), "LIST", "requests at once (default: 1,8)", "bench"
    )
    rounds: int = _option(3, as_number(int, 1, 1000), "N", "requests of each client", "bench")
    plot: Path | None = _option(None, as_path, "FILE", "draw the results, as HTML or SVG", "bench")
    layer: str | None = _choice(
        ["sage", "gat", "rgcn", "rgat", "hgt"],
        "the kind of layer (default: rgcn if edges name relations, else sage)",
        "graph",
        has_default=False,
    )
    layers: int = _option(2, as_number(int, 1, 16), "N", "how many of them", "graph")
    hidden: int = _option(64, as_number(int, 1, 2**13), "N", "their width", "graph")
    heads: int = _option(1, as_number(int, 1, 256), "N", "of gat, rgat and hgt", "graph")
    dropout: float = _option(0.5, as_number(float, 0, 0.99), "P", "before each layer", "graph")
    l2: float | None = _option(
        None, as_number(float, 0, 100), "RATE", "on encoder and head (default: 1 / labels)", "graph"
    )
    fanout: list[int] | None = _option(
        None,
        as_fanouts,
        "LIST",
        "neighbours drawn for a node, hop by hop (default: 25,10)",
        "graph",
    )
    batch_nodes: int | None = _option(
        None, as_number(int, 1, 2**24), "N", "labelled nodes of a step (default: 512)", "graph"
    )
    full_graph: bool = _option(
        False, as_switch, None, "each step takes all labels and all neighbours", "graph"
    )
    directed: bool = _option(False, as_switch, None, "add no inverse edges", "graph")
    task: str = _choice(["train", "serve", "cluster"], "what to plan for", "plan")
    hardware: Path | None = _option(
        None, as_path, "FILE", "plan for another machine: a file, rtx4090, h100 or gh200", "plan"
    )
    sweep: bool = _option(False, as_switch, None, "show speed against --ram", "plan")
    step: int | None = _option(None, _COUNT, "N", "which checkpoint (default: the last)", "export")
    gguf: bool = _option(
        False, as_switch, None, "write a GGUF file for llama.cpp, and an Ollama Modelfile", "export"
    )
    gguf_type: str | None = _choice(
        ["bf16", "f16", "q8_0"],
        "of its matrices (default: bf16, or f16 for a model in that type)",
        "export",
        has_default=False,
    )
    show: int = _option(3, as_number(int, 0), "N", "examples to show", "data eval")
    json: bool = _option(
        False,
        as_switch,
        None,
        "print the result as JSON",
        f"data export merge quantize report doctor route {_COMPUTING}",
    )

    def need(self, name: str) -> Any:
        """The model or the data."""
        if not getattr(self, name):
            raise InputError(f"{name.upper()} is required, as an argument or in --config")
        return getattr(self, name)


def path_argument(name: str, value: Any) -> Path:
    """For the arguments of the Python functions."""
    try:
        return as_path(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _label(name: str) -> str:
    return name if name in ("model", "data") else flag_of(name)


def _parse_all(values: Mapping[Any, Any], label: Callable[[str], str]) -> dict[str, Any]:
    known = {field.name: field for field in dataclasses.fields(Options)}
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


def _read_config(path: Path) -> dict[Any, Any]:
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
        inner = [value]
        if isinstance(value, list | dict) and str(key).replace("-", "_") in _LISTED:
            inner = list(value.values() if isinstance(value, dict) else value)
        if any(isinstance(item, list | dict) for item in inner):
            raise InputError(f"{path}: {key}: expected a single value")
    return values or {}


def make_options(given: Mapping[str, Any]) -> Options:
    """`given` wins over the file that its "config" names. One file can serve every command."""
    given = dict(given)
    values = {}
    if (config := given.pop("config", None)) is not None:
        values = _parse_all(_read_config(as_path(config)), lambda key: f"{config}: {key}")
    return Options(**values | _parse_all(given, _label))
