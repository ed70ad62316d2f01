"""`headrace.train`: turns files into token ids and options, and hands them to the engine."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace import _engine
from headrace.adapters import TOKENS_KEY, run_options, source_of, teach_turn_ends
from headrace.convert.side_files import side_files
from headrace.data.examples import ExampleReader
from headrace.data.feed import data_files, feed
from headrace.data.media_store import MediaStore
from headrace.engine_options import spread
from headrace.errors import InputError
from headrace.files import write_object
from headrace.hub import ModelSource, pinned_to
from headrace.options.declaring import PathLike, takes
from headrace.options.training import TrainOptions
from headrace.paths import check_written_paths
from headrace.report.progress import ProgressReport
from headrace.report.run_record import SAMPLES_NAME, read_samples
from headrace.report.training import TrainingReport
from headrace.signals import StopRequests
from headrace.training.events import RunEvents
from headrace.training.inputs import inputs_of
from headrace.training.ranks.failures import FAILURES_NAME, count_failures, describe_repeats
from headrace.training.ranks.launch import Place, own_place
from headrace.training.ranks.watch import RankWatch

if TYPE_CHECKING:
    from headrace.training.samples import Samples

_STARTED = ("train", "eval", "sample")


@takes(TrainOptions)
def train(options: TrainOptions) -> dict[str, Any]:
    """Fine-tunes `model` (a folder or a Hub id) on `data`, one path or several.

    The options are the flags of `headrace train`, and `out` is required. If that folder has
    checkpoints, the run goes on from the last. Progress goes to standard error. Returns what
    `--json` prints. Raises InputError for bad input, before the first step, and Error for a failure
    while running. On Ctrl-C or SIGTERM it saves, and then raises KeyboardInterrupt.
    """
    return train_with(options)


def train_with(options: TrainOptions) -> dict[str, Any]:
    model, data, count = options.need("model"), options.need("data"), own_place().count
    if options.retries and count > 1:
        raise InputError("--retries is for one process\n  Give torchrun --max-restarts instead.")
    if not options.retries:
        return train_once(options, model, data)
    from headrace.training.supervisor import supervise

    for path in filter(None, [*data_files(data, options), options.sample_prompts]):
        if not path.is_file() or path.absolute().is_relative_to("/dev/fd") or path.match("/dev/*"):
            raise InputError(f"{path}: --retries needs a file that can be read again")
    return supervise(train_once, options, model, data)


def train_once(
    options: TrainOptions, model: PathLike, data: list[Path], reserved_ram: int = 0
) -> dict[str, Any]:
    out = options.need("out")
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequests())
        place, team, now = own_place(), None, datetime.now()
        if place.count > 1:
            options, team, now = stack.enter_context(_as_rank(options, place, stop))
        inputs = inputs_of(out, now)
        stack.enter_context(pinned_to(inputs.commits))
        files = data_files(data, options)
        source = source_of(model, options)
        _check_paths([*data, *files], source, options)
        reader = ExampleReader(source, options)
        reader.codec.now = inputs.now
        engine_options = run_options(source, options, reader.codec)
        source.fetch_weights()
        engine_options.model = source.folder
        engine_options.reserved_ram_bytes = reserved_ram
        spread(engine_options, place)
        if team is not None:
            engine_options.team = team
        run = stack.enter_context(closing(_engine.TrainingRun(engine_options)))
        report = stack.enter_context(TrainingReport(source.name))
        if place.rank > 0:
            report.silence()
        for seat, count in count_failures(out).items():
            if count > 1:
                report.line("warning", describe_repeats(seat, count))
        events = stack.enter_context(RunEvents(options, out, report, stop))
        samples = samples_of(options, report)
        store = stack.enter_context(closing(MediaStore(reader.codec.processor, run.scratch)))
        account = feed(run, reader, store, data, options, report)
        account["model"] = source.name
        account_path = out / "data.json"
        adapts = bool(options.lora or source.adapter)
        extras = side_files(source, options.precision, reader.codec, of_adapter=adapts)
        # An adapter that began without tokens goes on so.
        if not inputs.earlier_recipe or inputs.earlier_recipe.get("adapter", {}).get(TOKENS_KEY):
            teach_turn_ends(run, source, options, reader.codec, report)
        if samples:
            samples.ask(run, source, reader)
        del reader  # The tokenizer's memory is better spent on tensors.

        def on_event(text: str) -> bool:
            event = json.loads(text)
            # Not sooner, as a command that is refused must change nothing.
            if account and place.rank == 0 and event.get("phase") in _STARTED:
                write_object(account_path, account)
                if not inputs.earlier_recipe:
                    _forget_samples(out / SAMPLES_NAME)
                account.clear()
            return events.hear(event)

        with stop.deferred():
            summary: dict[str, Any] = json.loads(
                run.run(extras, on_event, json.dumps(inputs.record(options)))
            )
        events.finish(summary)
        if samples and not samples.has_answered:
            report.line("warning", "no step was left to take, so no sample prompt was answered")
        return summary


def samples_of(options: TrainOptions, report: ProgressReport) -> "Samples | None":
    if options.sample_prompts is None:
        return None
    from headrace.training.samples import Samples  # What it imports takes time and memory.

    return Samples(options.sample_prompts, options, report)


def _forget_samples(path: Path) -> None:
    """Those of an earlier run in this folder. Any other file of that name stays."""
    with suppress(InputError):
        if read_samples(path):
            path.unlink()


@contextmanager
def _as_rank(
    options: TrainOptions, place: Place, stop: StopRequests
) -> Iterator[tuple[TrainOptions, _engine.Team, datetime]]:
    """Yields this rank's own options, its team, and rank 0's time, as clocks and zones differ."""
    from headrace.training.ranks.joining import device_of, make_team, start_run

    store = start_run(place, options.sequence_parallel)
    if place.rank == 0:
        store.set("now", datetime.now().isoformat())
    watch = RankWatch(store, place, options.out or Path(), options.rank_timeout)
    with watch.watching(stop):
        options = options.but(device=device_of(options.device, place))
        if place.rank > 0:
            trace = options.trace and options.trace.with_stem(f"{options.trace.stem}-{place.rank}")
            options = options.but(trace=trace, metrics_port=None, tensorboard=False)
        team = make_team(place, options.sequence_parallel, options.device)
        yield options, team, datetime.fromisoformat(store.get("now").decode())


def _check_paths(files: list[Path], source: ModelSource, options: TrainOptions) -> None:
    """What the run writes must stay clear of what it reads."""
    names = ("", "metrics.jsonl", "plan.json", "data.json", "result.json", "model", "checkpoints")
    more = ("tensorboard", "references.bin", "references-held-out.bin", FAILURES_NAME)
    written = [(options.out or Path()) / name for name in names + more]
    if options.sample_prompts:
        written.append(written[0] / SAMPLES_NAME)
    for path in filter(None, [*files, options.trace, options.sample_prompts]):
        if path.resolve() in [own.resolve() for own in written]:
            raise InputError(f"{path}: the run writes there itself\n  Choose another --out.")
    if options.sample_prompts:
        try:
            read_samples(written[-1])
        except InputError:
            cause = "no run wrote this, and --sample-prompts would replace it"
            raise InputError(
                f"{written[-1]}: {cause}\n  Move it, or choose another --out."
            ) from None
    check_written_paths(source, options)
