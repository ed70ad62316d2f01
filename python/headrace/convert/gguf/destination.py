"""Where a GGUF and its Modelfile go. They appear whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from headrace._engine import format_size, unfinished_name
from headrace.errors import Error, InputError

_TAKEN = "something is already there, and is never overwritten\n  Choose another --out."


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class Destination:
    """NAME.gguf with NAME.Modelfile beside it, or a folder with model.gguf and Modelfile."""

    def __init__(self, out: Path) -> None:
        is_file = out.suffix.lower() == ".gguf"
        self.model = out if is_file else out / "model.gguf"
        self.modelfile = out.with_suffix(".Modelfile") if is_file else out / "Modelfile"
        if not self.model.name.isprintable():
            raise InputError(f"--out: a Modelfile cannot name {self.model.name!r}")
        if os.path.lexists(self.model):
            raise InputError(f"{self.model}: {_TAKEN}")
        self.scratch = unfinished_name(self.model)  # It also holds a merged or exported model.
        self.unfinished = self.scratch / "unfinished"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Takes over what a killed export left, and leaves nothing of its own."""
        with ExitStack() as stack:
            try:
                if not self.model.parent.exists():
                    stack.callback(_remove_if_empty, self.model.parent)
                self.scratch.mkdir(parents=True, exist_ok=True)
                lock = os.open(self.scratch, os.O_RDONLY | os.O_NOFOLLOW)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
                self._clear_scratch()
            except BlockingIOError:
                raise InputError(f"{self.model}: another process is writing this file") from None
            except OSError as error:
                raise InputError(f"{self.model}: cannot be written: {error.strerror}") from None
            try:
                yield
            except OSError as error:
                raise Error(f"{self.model}: cannot be written: {error.strerror}") from None

    def _clear_scratch(self, kept: Path | None = None) -> None:
        for left in set(self.scratch.iterdir()) - {kept}:
            shutil.rmtree(left) if left.is_dir() else left.unlink()

    def check(self, modelfile: str, more_bytes: int) -> None:
        """The same Modelfile may be there, as a kill between the two renames leaves it."""
        there = self.modelfile
        if os.path.lexists(there) and not (
            there.is_file() and there.read_bytes() == modelfile.encode()
        ):
            raise InputError(f"{there}: {_TAKEN}")
        if (free := shutil.disk_usage(self.scratch).free) < more_bytes:
            raise InputError(
                f"{self.model}: too little disk: the export needs {format_size(more_bytes)}, but "
                f"{format_size(free)} is free"
            )

    def commit(self, modelfile: str) -> None:
        # Once the model is in place, no later export comes to clear what a kill leaves.
        self._clear_scratch(kept=self.unfinished)
        (text := self.scratch / "text").write_text(modelfile, "utf-8")
        for staged, final in ((text, self.modelfile), (self.unfinished, self.model)):
            _sync(staged)
            staged.rename(final)
        _sync(self.model.parent)
