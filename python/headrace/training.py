"""`headrace.train`: turns files into token ids and options, and hands them to the engine."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.data.examples import ExampleReader
from headrace.errors import InputError
from headrace.export import side_files
from headrace.hub import ModelSource
from headrace.options import TrainOptions, make_options
from headrace.report.training import TrainingReport

PathLike = str | os.PathLike[str]


def train(model: PathLike, data: PathLike, **options: Any) -> dict[str, Any]:
    """Fully fine-tunes `model` (a folder or a Hub id) on the JSONL file `data`.

    The options are the flags of `headrace train`, and `out` is required. Progress goes to standard
    error. Returns what `--json` prints. Raises InputError for bad input, before the first step,
    and Error for a failure while running.
    """
    for name, value in (("model", model), ("data", data)):
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"{name}: expected a path, got a {type(value).__name__}")
    with finished_run(model, Path(data), make_options(TrainOptions, options)) as (_, summary):
        return summary


@contextmanager
def finished_run(
    model: PathLike, data: Path, options: TrainOptions
) -> Iterator[tuple[_engine.TrainingRun, dict[str, Any]]]:
    """Trains and exports, then yields the live run and its summary."""
    engine_options = _engine_options(options)
    files = [path for path in (data, options.eval_data) if path is not None]
    for path in files:
        if not path.exists():
            raise InputError(f"{path}: no such file")
    source = ModelSource(model)
    _check_paths(files, source.folder, options)
    reader = ExampleReader(source, options)
    source.fetch_weights()
    engine_options.model = source.folder
    with closing(_engine.TrainingRun(engine_options)) as run, TrainingReport(source.name) as report:
        for index, path in enumerate(files):
            held_out = index > 0
            for example in reader.read(path):
                run.append(held_out, example.ids, example.labels)
                report.reading(path, reader.counts)
            report.data(reader.counts, held_out)
        extras = side_files(source.folder, options.precision, reader.codec)
        del reader  # The tokenizer's memory is better spent on tensors.
        summary = json.loads(run.run(extras, lambda text: report.event(json.loads(text))))
        report.finish(summary)
        yield run, summary


def _check_paths(files: list[Path], model: Path, options: TrainOptions) -> None:
    """What the run writes must stay clear of what it reads. Only an earlier trace is replaced."""
    for flag, path in (
        ("--out", options.out),
        ("--disk", options.disk),
        ("--trace", options.trace),
    ):
        if path is not None and path.resolve().is_relative_to(model.resolve()):
            raise InputError(f"{flag}: {path} is in the source model, which is never written")
    written = [(options.out or Path()) / name for name in ("metrics.jsonl", "plan.json", "model")]
    for path in filter(None, [*files, options.trace]):
        if path.resolve() in [own.resolve() for own in written]:
            raise InputError(f"{path}: the run writes there itself\n  Choose another --out.")
    if (trace := options.trace) and trace.is_file() and trace.stat().st_size > 0:
        with trace.open("rb") as file:
            if not file.read(16).startswith(b'{"traceEvents"'):
                raise InputError(f"--trace: {trace} exists and is not a trace, so it is kept")


def _engine_options(options: TrainOptions) -> _engine.RunOptions:
    if options.out is None:
        raise InputError("--out is required: it names the folder for the trained model")
    if options.eval_every is not None and options.eval_data is None:
        raise InputError("--eval-every needs --eval-data")
    run = _engine.RunOptions()
    run.out = options.out
    run.device = options.device
    run.threads = options.threads
    run.ram_bytes = options.ram
    run.vram_bytes = options.vram
    run.disk_bytes = options.disk_size
    run.disk = options.disk
    run.trace = options.trace
    run.precision = getattr(_engine.Precision, options.precision)
    run.micro_batch_tokens = options.micro_batch_tokens
    run.overflow = getattr(_engine.Overflow, options.activations)
    run.steps = options.steps
    run.epochs = options.epochs
    run.batch_tokens = options.batch_tokens
    run.shuffle_seed = None if options.no_shuffle else options.seed
    run.learning_rate = options.lr
    run.decay = getattr(_engine.Decay, options.schedule)
    run.warmup_steps = options.warmup
    run.hyperparameters.weight_decay = options.weight_decay
    run.hyperparameters.clip = options.clip
    run.eval_every = options.eval_every
    return run
