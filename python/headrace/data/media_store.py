"""The media of a run's examples, by number, for whenever the engine needs their content."""

import hashlib
import pickle
import tempfile
import threading
from array import array
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from headrace import _engine
from headrace.errors import InputError
from headrace.media.files import MediaFile
from headrace.media.processor import Placed, Processor


class MediaStore:
    """A scratch file has each file's row, its checksum, and its path or its bytes."""

    def __init__(self, processor: Processor, scratch: Path) -> None:
        self._processor, self._scratch = processor, scratch
        self._records: IO[bytes] | None = None
        self._numbers: dict[bytes, int] = {}  # By digest.
        self._offsets, self._parts = array("q"), array("i")  # By number.
        self._reading = threading.Lock()
        self._last: tuple[int, MediaFile] | None = None

    def number(self, placed: Sequence[Placed], place: str) -> list[_engine.Medium]:
        """Those of the row at `place`. Equal media get one number."""
        file, offset = None, 0
        for each in placed:
            if each.medium.digest not in self._numbers:
                if each.file is not file:
                    offset = self._write(file := each.file, place)
                self._numbers[each.medium.digest] = len(self._offsets)
                self._offsets.append(offset)
                self._parts.append(each.part)
            each.medium.number = self._numbers[each.medium.digest]
        return [each.medium for each in placed]

    def _write(self, file: MediaFile, place: str) -> int:
        self._records = self._records or tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        offset = self._records.tell()
        pickle.dump((place, hashlib.blake2b(file.read()).digest(), file), self._records)
        return offset

    def hand_to(self, run: _engine.TrainingRun | _engine.DryRun) -> None:
        """After the last row."""
        self._numbers.clear()
        if self._records:
            # One file is decoded while the parts of the one before are still held.
            run.load_media(self._load, 2 * self._processor.peak_bytes)

    def _load(self, number: int) -> bytes:
        with self._reading:
            if not self._last or self._last[0] != self._offsets[number]:
                self._last = self._offsets[number], self._read(self._offsets[number])
            return self._processor.content(self._last[1], self._parts[number])

    def _read(self, offset: int) -> MediaFile:
        assert self._records
        self._records.seek(offset)
        place, checksum, given = pickle.load(self._records)
        file: MediaFile = replace(given, name=f"{place}: {given.name}")
        if hashlib.blake2b(content := file.read()).digest() != checksum:
            raise InputError(f"{file.name}: it has changed since the run began")
        return replace(file, content=content)

    def close(self) -> None:
        if self._records:
            self._records.close()
