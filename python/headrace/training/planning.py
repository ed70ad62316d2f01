"""`headrace.plan`"""

import functools
import importlib
import json
from contextlib import closing
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.adapters import run_options, source_of, teach_turn_ends
from headrace.data.examples import ExampleReader
from headrace.data.feed import data_files, feed
from headrace.data.media_store import MediaStore
from headrace.engine_options import serving_options, spread
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.infer.draft import find_draft
from headrace.options.declaring import PathLike, takes
from headrace.options.planning import PlanOptions
from headrace.report.progress import ProgressReport
from headrace.training.ranks.launch import Place
from headrace.training.running import samples_of

_PROFILES = Path(__file__).parents[1] / "hardware"


@takes(PlanOptions)
def plan(options: PlanOptions) -> dict[str, Any]:
    """Predicts a run of `model`, which may be a config.json alone.

    The options are the flags of `headrace plan`. Returns what `--json` prints. Raises InputError
    for bad input, and for a budget that cannot work.
    """
    model, data = options.need("model"), options.data or []
    hardware = _hardware_file(options.hardware)
    if options.task == "cluster":
        return _plan_cluster(options, model, data, hardware)
    if options.task == "serve":
        return _plan_serving(options, ModelSource(model, options, config_will_do=True), hardware)
    source = source_of(model, options, config_will_do=True)
    reader = ExampleReader(source, options)
    engine_options = run_options(source, options, reader.codec)
    engine_options.model = source.config
    if options.metrics_port is not None:  # The run holds this before it plans.
        importlib.import_module("headrace.report.prometheus")
    if count := options.ranks:
        if count > 1:  # What a rank holds before it plans, so that the same budget works there.
            importlib.import_module("headrace.training.ranks.joining")
        spread(engine_options, Place(0, count, 0, 1 if hardware else count))
    with closing(_engine.DryRun(engine_options)) as dry_run, ProgressReport() as report:
        samples = samples_of(options, report)
        if data:
            data_files(data, options)
            with closing(MediaStore(reader.codec.processor, dry_run.scratch)) as store:
                feed(dry_run, reader, store, data, options, report)
            teach_turn_ends(dry_run, source, options, reader.codec, report)
        if samples:
            samples.ask(dry_run, source, reader)
        once = functools.cache(lambda: report.line("probing", "this machine, once"))
        answer: dict[str, Any] = json.loads(
            dry_run.answer(options.max_length, hardware, options.sweep, once)
        )
    return answer


def _plan_cluster(
    options: PlanOptions, model: PathLike, data: list[Path], hardware: Path | None
) -> dict[str, Any]:
    from headrace.cluster.sizing import measured_worker, read_trace, size_cluster

    trace = read_trace(options, data)
    if options.worker:
        return size_cluster(options, trace, measured_worker(options))
    source = ModelSource(model, options, config_will_do=True)
    return size_cluster(options, trace, _plan_serving(options, source, hardware))


def _plan_serving(
    options: PlanOptions, source: ModelSource, hardware: Path | None
) -> dict[str, Any]:
    # What a server holds before it plans, so that the same budget works there.
    importlib.import_module("headrace.server.running")
    from headrace.infer.loaded import grammar_bytes, load_texts

    source.need("generate", "transcribe")
    serving = serving_options(options, source.shape, options)
    variants, serving.adapters = load_texts(source, options, serves=True, guides=True)
    serving.front_bytes += grammar_bytes(variants)
    serving.model, serving.advises = source.config, True
    serving.draft = find_draft(source, options, with_weights=False)
    with ProgressReport() as report:
        once = functools.cache(lambda: report.line("probing", "this machine, once"))
        try:
            text = _engine.dry_run_serving(serving, hardware, once)
        except InputError as error:  # A server then makes room only for small media.
            usual, tight = (options.limits(source.shape, is_tight) for is_tight in (False, True))
            if usual == tight or "smallest budget" not in str(error):
                raise
            serving.front_bytes -= usual.reserved_bytes - tight.reserved_bytes
            text = _engine.dry_run_serving(serving, hardware, once)
            report.line("note", "--ram leaves room only for small media in requests")
    answer: dict[str, Any] = json.loads(text)
    return answer


def _hardware_file(wanted: Path | None) -> Path | None:
    if wanted is None or wanted.exists():
        return wanted
    shipped = {path.stem: path for path in sorted(_PROFILES.glob("*.json"))}
    name = "".join(filter(str.isalnum, str(wanted).lower().removesuffix(".json")))
    if name not in shipped:
        raise InputError(f"--hardware: {wanted}: no such file\n  Built in: {', '.join(shipped)}.")
    return shipped[name]
