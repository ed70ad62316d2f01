"""Hands a run's data to the engine, and keeps an account of it for RUN/data.json."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.data.counts import Counts
from headrace.data.examples import ExampleReader
from headrace.data.media_store import MediaStore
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
    """The example's text in pieces, each with whether it is trained. A file shows by its name."""
    trained = [False] + [label != IGNORED for label in example.labels[1:]]

    def text(start: int, end: int) -> Iterator[tuple[str, bool]]:
        for flag, run in itertools.groupby(range(start, end), trained.__getitem__):
            ids = [example.ids[at] for at in run]
            if codec.has_tokenizer:
                yield codec.tokenizer.decode(ids, skip_special_tokens=False), flag
            else:
                yield f" {' '.join(map(str, ids))} ", flag

    pieces: Pieces = []
    done = 0
    for last, after in zip(example.media, [*example.media[1:], None], strict=False):
        if last.part == 0:
            pieces += text(done, start := last.medium.first_token)
        if after is None or after.part == 0:
            done = last.medium.first_token + last.tokens
            size = f", {done - start:,} tokens" if last.tokens else ""
            pieces.append((f"[{last.file.modality}: {last.file.name}{size}]", False))
    return [*pieces, *text(done, len(example.ids))]


def _shortened(pieces: Pieces) -> Pieces:
    """Each piece keeps both its ends, so that a long prompt cannot hide the answer."""
    if len(pieces) > _SAMPLE_PIECES:
        pieces = [*pieces[:_SAMPLE_PIECES], ("…", False)]
    half = _SAMPLE_CHARACTERS // len(pieces) // 2
    return [(f"{t[:half]}…{t[-half:]}" if len(t) > 2 * half else t, flag) for t, flag in pieces]


def _imbalance(counts: Counts, options: TrainOptions) -> str | None:
    """KTO's authors advise that the good answers weigh 1 to 4/3 times as much as the bad ones."""
    good, bad = counts.desirable, counts.examples - counts.desirable
    ratio = good * options.desirable_weight / (bad * options.undesirable_weight or math.nan)
    if 0.75 <= ratio <= 1.5:
        return None
    text = f"the answers marked good are {good:,}, and those marked bad {bad:,}"
    if not (good and bad):
        return f"{text}, so KTO has nothing to compare"
    weight = bad * options.undesirable_weight / good
    return f"{text}\n  To balance them, give --desirable-weight {weight:.2g}."


def feed(
    run: _engine.TrainingRun | _engine.DryRun,
    reader: ExampleReader,
    store: MediaStore,
    data: Sequence[Path],
    options: TrainOptions,
    report: ProgressReport,
) -> dict[str, Any]:
    def read(paths: Sequence[Path], is_held_out: bool) -> list[Example]:
        first: list[Example] = []
        for example in reader.read(paths, "test" if is_held_out else "train"):
            media = store.number(example.media, reader.counts.place)
            try:
                run.append(is_held_out, example.ids, example.labels, example.mark, media)
            except InputError as error:
                raise InputError(f"{reader.counts.place}: {error}") from None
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
    for part in (word.partition(":")[0] for word in options.tune or []):
        if part != "llm" and not counts.media:
            raise InputError(f"--tune: the {part} learns from media, and the data has none")
    if options.objective == "kto" and (imbalance := _imbalance(counts, options)):
        report.line("warning", imbalance)
        warnings.append(imbalance)
    if options.eval_data is not None:
        read([options.eval_data], True)
    store.hand_to(run)
    return {
        "version": 1,
        "files": counts.files,
        "examples": counts.examples,
        "tokens": counts.tokens,
        "labels": counts.labels,
        "warnings": warnings,
        "samples": [_shortened(marked_pieces(example, reader.codec)) for example in samples],
    }
