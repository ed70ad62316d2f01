"""OUT, which is also the only record of how far a batch has got."""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from headrace.errors import Error, InputError
from headrace.text.messages import show

# An id goes on with the format's version, a digest of the settings, and one of the request.
_PREFIX = "batch_req_"
_VERSION = "2"
_SAMPLED = _PREFIX + "1"  # Its digest was of samples of the weights, which prove nothing.
_KNOWN = (_SAMPLED, _PREFIX + _VERSION)
_START = b'{"id": "' + _PREFIX.encode()
_SYNC_SECONDS = 5


def digest(*parts: Any, size: int = 12) -> str:
    joined = b"\0".join(p if isinstance(p, bytes) else ascii(p).encode() for p in parts)
    return hashlib.blake2b(joined, digest_size=size).hexdigest()


def _locked(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise InputError(f"--out: {path} is not a file")
    try:
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"--out: {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(f"--out: another process is writing {path}") from None
    return file


class Results:
    """`read`, claim every request of the input, then `begin`, and then `write`."""

    def __init__(self, path: Path) -> None:
        self._path, self._head = path.resolve(), _PREFIX + _VERSION
        self._existed, self._file = path.exists(), _locked(path)
        self._unclaimed: set[str] = set()
        self._end = 0  # Of the last whole record.
        self._synced = time.monotonic()
        self.count = self.failed = 0

    def _records(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                # A kill tears the last line, and a power cut may leave zeros in its place.
                if not line.endswith(b"\n") and _START.startswith(
                    line.rstrip(b"\0")[: len(_START)]
                ):
                    return
                if not line.strip():  # An editor left it. It goes as an old error does.
                    yield number, line, {"id": "", "error": {}}
                    continue
                try:
                    record = json.loads(line) if line.startswith(_START) else {}
                    is_ours = record["id"].startswith(_KNOWN) and "error" in record
                except (ValueError, KeyError, RecursionError):
                    is_ours = False
                if not is_ours:
                    cause = "this is no result of this version's `batch`, so the file is kept"
                    raise InputError(f"{self._path}:{number}: {cause}\n  Name another --out.")
                yield number, line, record

    def read(self, settings: str) -> None:
        self._head += settings
        for _, line, record in self._records():
            if record["error"] is None and record["id"].startswith(_SAMPLED):
                raise InputError(
                    f"--out: {self._path} holds answers of an earlier version, which did not "
                    "record all of their model, so the file is kept as it is\n"
                    "  Finish it with that version, or give the remaining rows another --out."
                )
            if record["error"] is None and not record["id"].startswith(self._head):
                raise InputError(
                    f"--out: {self._path} holds answers of another model or other flags\n"
                    "  Resume with the same ones, or name another --out."
                )
            self._unclaimed.add(record["id"])
            self._end += len(line)

    def claim(self, key: str, failed: bool = False) -> bool:
        """Whether it is there already."""
        if found := self._head + key in self._unclaimed:
            self._unclaimed.remove(self._head + key)
            self.count, self.failed = self.count + 1, self.failed + failed
        return found

    def begin(self) -> None:
        """Errors that the input no longer has are dropped, but never an answer."""
        for number, _, record in self._records() if self._unclaimed else ():
            if record["id"] in self._unclaimed and record["error"] is None:
                raise InputError(
                    f"{self._path}:{number}: the request {show(record.get('custom_id'))} has "
                    "changed or left the input since it was answered\n"
                    "  A row without an id must stay on its line, so blank a line to drop it.\n"
                    "  Otherwise remove this result, or name another --out."
                )
        if self._unclaimed:
            unfinished = self._path.with_name(f".{self._path.name}.unfinished")
            earlier, kept = self._file, self._records()
            self._file, self._end = _locked(unfinished), 0
            try:
                self._file.truncate(0)
                unfinished.chmod(self._path.stat().st_mode)
                for _, line, record in kept:
                    self._append(b"" if record["id"] in self._unclaimed else line)
                os.fsync(self._file.fileno())
                unfinished.replace(self._path)
            finally:
                unfinished.unlink(missing_ok=True)
                earlier.close()
        self._file.truncate(self._end)
        self._unclaimed = set()

    def _append(self, line: bytes) -> None:
        try:
            rest = line
            while rest:
                rest = rest[self._file.write(rest) :]
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            self._file.truncate(self._end)
            remedy = "The results so far are kept, and the same command resumes."
            raise Error(f"{self._path}: {error.strerror}\n  {remedy}") from None
        self._end += len(line)

    def write(self, key: str, custom_id: str | None, body: Any = None, error: Any = None) -> None:
        response = body and {"status_code": 200, "request_id": f"req_{key}", "body": body}
        record = {"id": self._head + key, "custom_id": custom_id, "response": response}
        self._append(json.dumps(record | {"error": error}).encode() + b"\n")
        self.count, self.failed = self.count + 1, self.failed + (error is not None)

    def close(self) -> None:
        with self._file:
            if self._existed or self.count:
                os.fsync(self._file.fileno())
            else:
                self._path.unlink()
