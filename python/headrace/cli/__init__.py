"""The `headrace` command."""

import argparse
import dataclasses
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from headrace import __version__
from headrace._engine import format_size
from headrace.errors import Error, InputError, ToldError
from headrace.options import Options, flag_of, make_options
from headrace.report.console import Log, printable

_MODEL = "a Hugging Face folder or Hub id"
_DATA = "JSONL, JSON, CSV, TSV, Parquet or .txt files, folders of them, or Hub data sets"


# What `graph train` shares with `train`, and where it is told otherwise.
_GRAPH_SHARES = (
    "out steps epochs no_shuffle seed lr schedule warmup weight_decay clip eval_every save_every "
    "keep_checkpoints retries metrics_port metrics_host tensorboard ram vram disk disk_size device "
    "threads trace json"
)
_GRAPH_HELP = {
    "out": "where to write (default: runs/ and the name of DIR)",
    "epochs": "passes over the labels (default: 5, or as many as make 200 steps)",
    "no_shuffle": "take the labelled nodes in their order",
    "lr": "peak learning rate (default: 0.01)",
    "eval_every": "steps between scores of the valid split (default: an epoch, or a tenth of all)",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\n  See `{self.prog} --help`.")


def _add_options(parser: argparse.ArgumentParser, command: str) -> None:
    """A command lists its own options, but takes all, so that one command line serves each."""
    for field in dataclasses.fields(Options):
        if not field.metadata["commands"]:
            continue
        text, metavar = field.metadata["help"].replace("%", "%%"), field.metadata["metavar"]
        if command == "graph":
            text = _GRAPH_HELP.get(field.name, text)
        is_shared = command == "graph" and field.name in _GRAPH_SHARES.split()
        if command not in field.metadata["commands"] and not is_shared:
            text = argparse.SUPPRESS
        elif metavar and field.default is not None:
            shown = format_size(int(str(field.default))) if metavar == "SIZE" else field.default
            text += f" (default: {shown})"
        if metavar:
            action = "append" if field.name in ("adapter", "worker") else "store"
            parser.add_argument(flag_of(field.name), action=action, metavar=metavar, help=text)
        else:
            parser.add_argument(flag_of(field.name), action="store_true", default=None, help=text)
    parser.add_argument(
        "--config", metavar="FILE", help="YAML with any of these options; flags win"
    )


def _make_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog="headrace",
        description="Fine-tune and serve models bigger than your memory.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, usage: str, text: str) -> argparse.ArgumentParser:
        usage = " ".join(f"headrace {name} {usage} [options]".split())
        command = commands.add_parser(
            name, help=text, description=text, usage=usage, allow_abbrev=False
        )
        _add_options(command, name)
        return command

    for command in (
        add("train", "MODEL DATA... --out RUN", "fine-tune a model or an adapter, or resume"),
        add("data", "MODEL DATA...", "show which tokens of a data file are trained"),
        add("eval", "MODEL DATA...", "score a model on held-out data"),
    ):
        command.add_argument("model", metavar="MODEL", nargs="?", help=_MODEL)
        command.add_argument("data", metavar="DATA", nargs="*", help=_DATA)
    for command in (
        add("serve", "MODEL", "serve a model over the OpenAI API"),
        add("chat", "MODEL", "talk to a model"),
        add("bench", "MODEL", "measure latency, throughput, memory and energy"),
        add("generate", "MODEL PROMPT", "print a model's answer to one prompt"),
    ):
        command.add_argument("model", metavar="MODEL", nargs="?", help=_MODEL)
    command.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    command = add("batch", "MODEL IN --out OUT.jsonl", "answer a file of prompts, or resume")
    command.add_argument("model", metavar="MODEL", nargs="?", help=_MODEL)
    text = "OpenAI batch requests, a .txt file with a prompt on each line, or rows as for `eval`"
    command.add_argument("data", metavar="IN", nargs="*", help=text)
    command = add("plan", "MODEL [DATA...]", "predict a run, a server, or a cluster of servers")
    command.add_argument("model", metavar="MODEL", nargs="?", help=f"{_MODEL}, or a config.json")
    text = f"{_DATA}. For a cluster, a trace of requests"
    command.add_argument("data", metavar="DATA", nargs="*", help=text)
    text = "turn a checkpoint into a model folder, or a model into GGUF"
    command = add("export", "RUN|MODEL [--gguf] --out PATH", text)
    text = f"a run, or one checkpoint of it. With --gguf, also an adapter, or {_MODEL}"
    command.add_argument("place", metavar="RUN|MODEL", help=text)
    command = add("merge", "MODEL ADAPTER --out DIR", "write a model with its adapter merged in")
    command.add_argument("model", metavar="MODEL", help=_MODEL)
    command.add_argument("place", metavar="ADAPTER", nargs="?", help="a PEFT folder or Hub id")
    command = add("quantize", "MODEL --weights fp6 --out DIR", "write a model in int8 or FP6")
    command.add_argument("model", metavar="MODEL", nargs="?", help=_MODEL)
    command = add("report", "RUN", "write a run's charts and figures as one HTML page")
    command.add_argument("folder", metavar="RUN", type=Path, help="a run, finished or not")
    command = add("graph", "train DIR", "classify the nodes of a graph, or resume")
    command.add_argument("action", choices=["train"], help=argparse.SUPPRESS)
    text = "a folder with edges.csv, labels.csv and, if there are any, features.npy"
    command.add_argument("folder", metavar="DIR", type=Path, help=text)
    add("route", "--worker URL...", "put many servers behind one OpenAI endpoint")
    add("doctor", "", "probe this machine, and say what holds it back")
    return parser, commands.choices


def _run(words: Sequence[str]) -> None:
    parser, commands = _make_parsers()
    if not words or words[0] not in commands:
        parser.parse_args(words[:1])
        parser.error("the command comes first")
    # Only a command's own parser takes flags between its arguments.
    arguments = vars(commands[words[0]].parse_intermixed_args(words[1:]))
    own: dict[str, Any] = {
        key: arguments.pop(key) for key in ("folder", "prompt", "place") if key in arguments
    }
    arguments.pop("action", None)
    options = make_options(arguments | {"data": arguments.get("data") or None})
    for name in ("model", "data"):
        if name in arguments:
            optional = (words[0], name) == ("plan", "data")
            own[name] = options.data or [] if optional else options.need(name)
    if words[0] == "plan" and options.task == "serve" and not arguments["data"]:
        own["data"] = []  # A config file's data is for its training.
    importlib.import_module(f"headrace.cli.{words[0]}").run(options, **own)


def _flush_or_drop(stream: TextIO | None) -> None:
    """Python's own last flush must not fail, as that changes the exit status."""
    if stream is not None:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:
        pass  # The reader has seen enough, as `head` does.
    except ToldError as error:
        return 2 if isinstance(error.cause, InputError) else 1
    except (Error, OSError, MemoryError) as error:
        Log().write(f"error: {printable(str(error)) or 'out of memory'}\n")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            Log().write(f"{printable(str(interrupt)) or 'interrupted'}\n")
        return 130
    finally:
        _flush_or_drop(sys.stdout)
        _flush_or_drop(sys.stderr)
    return 0
