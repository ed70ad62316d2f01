"""The `headrace` command. Each that prints more than its result as JSON has a module here."""

import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TextIO

import headrace
from headrace.cli.parsing import parse
from headrace.errors import Error, InputError, ReportedError
from headrace.options.declaring import call_with
from headrace.report.console import Log, printable

# The functions that are the whole of their commands.
_FUNCTIONS = {name: name for name in ("compose", "export", "merge", "quantize")}
_FUNCTIONS["graph"] = "graph.train"


def _run(words: Sequence[str]) -> None:
    options: Any = parse(words)
    if words[0] not in _FUNCTIONS:
        importlib.import_module(f"headrace.cli.{words[0]}").run(options)
        return
    result = call_with(attrgetter(_FUNCTIONS[words[0]])(headrace), options)
    if options.json:
        print(json.dumps(result))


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
    except ReportedError as error:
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
