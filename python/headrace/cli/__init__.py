"""The `headrace` command."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from headrace import __version__
from headrace.cli import data, train
from headrace.errors import Error, InputError
from headrace.options import DISPLAY_FLAGS, DataOptions, TrainOptions, flag_of, read_config
from headrace.report.console import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\n  See `{self.prog} --help`.")


def _add_arguments(
    parser: argparse.ArgumentParser, shown: type[DataOptions], json_help: str
) -> None:
    """A command lists its own options, but takes all, so that one command line serves each."""
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face folder or Hub id")
    parser.add_argument(
        "data",
        metavar="DATA",
        type=Path,
        help="JSONL of messages, prompt/completion, text or token rows",
    )
    own = {field.name for field in dataclasses.fields(shown)}
    for field in sorted(dataclasses.fields(TrainOptions), key=lambda field: field.name != "out"):
        text, metavar = field.metadata["help"], field.metadata["metavar"]
        if text is None or field.name not in own:
            text = argparse.SUPPRESS
        elif metavar and field.default is not None:
            text += f" (default: {field.default})"
        if metavar:
            parser.add_argument(flag_of(field.name), metavar=metavar, help=text)
        else:
            parser.add_argument(flag_of(field.name), action="store_true", default=None, help=text)
    parser.add_argument(
        "--config", metavar="FILE", help="YAML with any of these options; flags win"
    )
    parser.add_argument("--json", action="store_true", default=None, help=json_help)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="headrace", description="Fine-tune models bigger than your memory.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, text: str, usage: str) -> argparse.ArgumentParser:
        usage = f"headrace {name} MODEL DATA {usage}"
        return commands.add_parser(
            name, help=text, description=text, usage=usage, allow_abbrev=False
        )

    command = add("train", "fine-tune every weight of a model", "--out RUN [options]")
    _add_arguments(command, TrainOptions, "print the result as JSON")
    command.set_defaults(run=train.run)

    command = add("data", "show which tokens of a data file are trained", "[options]")
    _add_arguments(command, DataOptions, "print every example as a row of ids and labels")
    command.add_argument("--show", type=int, metavar="N", help="examples to show (default: 3)")
    command.set_defaults(run=data.run)
    return parser


def _read_display_flags(arguments: dict[str, Any]) -> None:
    stored = read_config(Path(arguments["config"])) if arguments["config"] else {}
    for name, kind in DISPLAY_FLAGS.items():
        if not isinstance(stored.get(name), kind | None):
            raise InputError(f"{arguments['config']}: {name}: cannot be {stored[name]!r}")
        if name in arguments and arguments[name] is None:
            arguments[name] = stored.get(name)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = vars(_make_parser().parse_args(argv))
        _read_display_flags(arguments)
        arguments.pop("run")(
            arguments.pop("model"), arguments.pop("data"), arguments.pop("json"), arguments
        )
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python's own last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError, MemoryError) as error:
        print(f"error: {printable(str(error)) or 'out of memory'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0
