"""What a command writes must stay clear of what it reads."""

from pathlib import Path

from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.options.declaring import Options


def check_written_paths(source: ModelSource, options: Options) -> None:
    for kind, folder in (("model", source.folder), ("adapter", source.adapter)):
        if folder:
            check_is_not_written(f"the source {kind}", folder, options)
    check_trace(options)


def check_is_not_written(name: str, folder: Path, options: Options) -> None:
    for flag, path in options.written_paths().items():
        if path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{flag}: {path} is in {name}, which is never written")


def check_trace(options: Options) -> None:
    """Only an earlier trace is replaced."""
    if (
        (trace := options.written_paths().get("--trace"))
        and trace.is_file()
        and trace.stat().st_size > 0
    ):
        with trace.open("rb") as file:
            if not file.read(16).startswith(b'{"traceEvents"'):
                raise InputError(f"--trace: {trace} exists and is not a trace, so it is kept")
