"""Hands a run's data to the engine, and keeps an account of it for RUN/data.json."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headrace.data.examples import ExampleReader
from headrace.data.sources import local_files
from headrace.errors import InputError
from headrace.options.training import TrainOptions
from headrace.report.console import describe_counts
from headrace.report.progress import ProgressReport
from headrace.text.codec import IGNORED, Codec, Example

_SAMPLES = 3
_SAMPLE_CHARACTERS = 3000
_SAMPLE_PIECES = 30

Pieces = list[tuple[str, bool]]


def data_files(data: Sequence[Path], options: TrainOptions) -> list[Path]:
    """The local files that a run reads. A wrong name fails here, before any download."""
    held_out = options.eval_data
    own = local_files(held_out, options, "test") if held_out else []
    if held_out and own is None and ":" not in held_out.name:
        raise InputError(f"--eval-data: name a split of this data set, as in {held_out}:test")
    files = [file for path in data for file in local_files(path, options, "train") or []]
    return [file.path for file in files + (own or [])]


def marked_pieces(example: Example, codec: Codec) -> Pieces:
    """The example's text in pieces, each with whether it is trained."""
    trained = [False] + [label != IGNORED for label in example.labels[1:]]
    pieces = []
    for flag, run in itertools.groupby(zip(trained, example.ids, strict=True), lambda two: two[0]):
        ids = [token for _, token in run]
        if codec.has_tokenizer:
            pieces.append((codec.tokenizer.decode(ids, skip_special_tokens=False), flag))
        else:
            pieces.append((f" {' '.join(map(str, ids))} ", flag))
    return pieces


def _shortened(pieces: Pieces) -> Pieces:
    """Each piece keeps both its ends, so that a long prompt cannot hide the answer."""
    if len(pieces) > _SAMPLE_PIECES:
        pieces = [*pieces[:_SAMPLE_PIECES], ("…", False)]
    half = _SAMPLE_CHARACTERS // len(pieces) // 2
    return [(f"{t[:half]}…{t[-half:]}" if len(t) > 2 * half else t, flag) for t, flag in pieces]


def feed(
    append: Callable[[bool, list[int], list[int]], None],
    reader: ExampleReader,
    data: Sequence[Path],
    held_out: Path | None,
    report: ProgressReport,
) -> dict[str, Any]:
    def read(paths: Sequence[Path], is_held_out: bool) -> list[Example]:
        first: list[Example] = []
        for example in reader.read(paths, "test" if is_held_out else "train"):
            append(is_held_out, example.ids, example.labels)
            if len(first) < _SAMPLES:
                first.append(example)
            report.figures = f"{reader.counts.examples:,} examples"
            report.show("reading", 0)
        report.figures = ""
        report.line("held out" if is_held_out else "data", describe_counts(reader.counts))
        for warning in reader.counts.warnings():
            report.line("warning", warning)
            warnings.append(warning)
        return first

    warnings: list[str] = []
    samples = read(data, False)
    counts = reader.counts
    if held_out is not None:
        read([held_out], True)
    return {
        "version": 1,
        "files": counts.files,
        "examples": counts.examples,
        "tokens": counts.tokens,
        "labels": counts.labels,
        "warnings": warnings,
        "samples": [_shortened(marked_pieces(example, reader.codec)) for example in samples],
    }
