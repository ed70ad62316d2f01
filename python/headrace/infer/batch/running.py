"""`headrace.batch`"""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.data.rows import check_columns
from headrace.data.sources import find_files
from headrace.errors import Error, InputError
from headrace.infer.batch.inputs import Bodies
from headrace.infer.batch.intake import Intake
from headrace.infer.batch.jobs import Jobs, Line, describe
from headrace.infer.batch.results import Results, digest
from headrace.infer.loaded import LoadedModel, text_files
from headrace.infer.reply import Completion
from headrace.media.processor import KEPT_BYTES
from headrace.options.common import Rows
from headrace.options.declaring import takes
from headrace.options.inference import BatchOptions
from headrace.report.console import format_duration
from headrace.report.progress import ProgressReport
from headrace.report.serving import serving_lines
from headrace.signals import StopRequests

# Open answers for each that runs, so that a step never waits for Python.
_AHEAD = 2
_LONG_TOKENS = 1024
# The options that a resume may change.
_FREE = {
    *Rows.declared,  # Caps, places, and how IN is read: each request has a digest of its own.
    *("model", "revision", "adapter", "weights", "precision"),  # The fingerprint has their effect.
    *("data", "out", "trace", "micro_batch_tokens", "max_sequences"),
    *("kv_dir", "kv_size", "kv_pool", "kv_load", "kv_tokens", "speculate", "draft"),
}


def _settings_digest(
    model: LoadedModel, fingerprint: str, options: BatchOptions, bodies: Bodies
) -> str:
    """Of all that decides every answer. A flag counts unless it is known to be free to change."""
    options = options.but(prompt_template=bodies.template and bodies.template.text)
    flags = {
        name: digest(value.read_bytes()) if isinstance(value, Path) and value.is_file() else value
        for name, declared in sorted(options.declared.items())
        if name not in _FREE and (value := getattr(options, name)) != declared.default
    }
    texts = {name or "": text_files(own.text.source) for name, own in model.variants.items()}
    return digest(fingerprint, flags, sorted(texts.items()), size=8)


class _Window:
    """The requests that are open, in the planned order."""

    def __init__(self, model: LoadedModel, jobs: Jobs, results: Results, room_bytes: int) -> None:
        self._model, self._jobs, self._results, self._free_bytes = model, jobs, results, room_bytes
        self.usage = Counter[str]()

    def _start(self, line: Line, kept_tokens: int) -> None:
        job = self._jobs.of(line)
        answers = [Completion(i) for i in range(len(job.prompts) * job.settings.n)]
        size = job.size_bytes
        code = "invalid_request" if job.prompts[0].guide else "server_error"

        def receive(delta: Completion) -> None:
            answers[delta.index].extend(delta)
            if delta.error:
                self._model.cancel(numbers)
                self._fail(line, {"code": code, "message": f"{line.place}: {delta.error}"})
            elif delta.is_last and all(answer.is_last for answer in answers):
                self._results.write(line.key, line.custom_id, body := job.body(answers))
                self.usage["prompt_tokens"] += body["usage"]["prompt_tokens"]
                self.usage["output_tokens"] += body["usage"]["completion_tokens"]
            else:
                return
            self._free_bytes += size

        watched = job.labels.watched if job.labels else []
        numbers = self._model.start(
            job.order.variant, job.prompts, job.settings, 0, receive, kept_tokens, watched
        )
        job.prompts = []
        self._free_bytes -= size

    def _fail(self, line: Line, error: dict[str, str]) -> None:
        """Under a key that no line claims, so that a resume tries it again."""
        self._results.write(digest(line.key), line.custom_id, error=error)

    def steps(self, lines: Iterator[tuple[Line, int]]) -> Iterator[int]:
        """Yields the tokens that have been computed so far."""
        model = self._model
        most = _AHEAD * model.plan["sequences"]
        while True:
            with model.holding():
                while (
                    model.open_count < most and self._free_bytes > 0 and (own := next(lines, None))
                ):
                    try:
                        self._start(*own)
                    except InputError as error:
                        self._fail(own[0], describe(error, f"{own[0].place}: "))
            if not model.open_count:
                return
            model.wait_and_deliver(1000)
            figures = model.statistics()
            yield figures["computed_prompt_tokens"] + figures["output_tokens"]


def _follow(steps: Iterator[int], results: Results, total: int) -> None:
    started, earlier = time.monotonic(), results.count
    with ProgressReport() as report:
        report.show("answering", earlier / total)
        for tokens in steps:
            now, done = time.monotonic(), results.count - earlier
            report.figures = f"{results.count:,} of {total:,} requests, {results.failed:,} failed"
            report.figures += f", {tokens / (now - started):,.0f} tokens/s"
            if done:
                left = (total - results.count) * (now - started) / done
                report.figures += f", {format_duration(left)} left"
            report.show_or_log("answering", results.count / total)


def _load(model: LoadedModel, work: _engine.Workload, intake: Intake) -> None:
    work.scored_tokens = intake.scored_tokens
    work.sequence_bytes = _AHEAD * intake.all_bytes // (work.sequences + work.scored_tokens)
    model.engine_options.front_bytes = 2**23 + intake.parsing_bytes + intake.largest_bytes
    model.engine_options.job.takes_media = intake.decoding_bytes > 0
    model.engine_options.front_bytes += intake.decoding_bytes and intake.decoding_bytes + KEPT_BYTES
    try:
        model.load(work)
    except InputError as error:
        tokens, place = intake.longest
        if "smallest budget" not in str(error) or tokens < _LONG_TOKENS:
            raise
        raise InputError(
            f"{error}\n  That has room for {place}, which may reach {tokens:,} tokens. "
            "A lower --max-tokens or --max-length needs less."
        ) from None


@takes(BatchOptions)
def batch(options: BatchOptions) -> dict[str, Any]:
    """Takes the flags of `headrace batch`, with `out`. Returns what `--json` prints."""
    name, data, out = map(options.need, ("model", "data", "out"))
    started = time.monotonic()
    if options.choices:
        options = options.but(no_think=True)
    check_columns(files := find_files(data, options, "test"))
    if out.exists() and any(out.samefile(file.path) for file in files):
        raise InputError(f"--out: {out} is the input, which is never written")
    if any(path.is_dir() and path.resolve() == out.resolve().parent for path in data):
        raise InputError(f"--out: {out} is in the input's folder, where a resume would read it")
    with StopRequests(), ExitStack() as stack:
        model = LoadedModel(name, options, guides=False, loads=False)
        stack.callback(model.close)
        context = min(filter(None, (options.max_length, options.kv_tokens, model.max_positions)))
        model.engine_options.job.context_tokens = context
        model.set_context(context)
        codec = model.variant().text.codec
        bodies = Bodies(options, codec.has_template, codec.modalities)
        jobs = Jobs(model, options)
        results = stack.enter_context(closing(Results(out)))
        fingerprint = model.take_fingerprint(takes_media=False)
        results.read(_settings_digest(model, fingerprint, options, bodies))
        # Beside OUT, since the usual temporary folder may be in RAM.
        folder = options.disk if options.disk and options.disk.is_dir() else out.resolve().parent
        try:
            with ProgressReport() as report, ExitStack() as on_failure:
                spool = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
                intake = Intake(bodies, jobs, results, spool)
                intake.read(files, report)
                planning = time.monotonic()
                order = intake.plan()
                stack.push(on_failure.pop_all())
        except OSError as error:
            raise Error(f"{folder}: cannot keep the requests here: {error.strerror}") from None
        summary: dict[str, Any] = {
            "version": 1,
            "requests": intake.requests,
            "resumed": results.count,
        }
        summary |= {"planning_seconds": time.monotonic() - planning}
        summary |= dict.fromkeys(("prompt_tokens", "computed_prompt_tokens", "output_tokens"), 0)
        results.begin()
        for record in intake.errors():
            results.write(*record)
        if len(order):
            work = order.workload
            work.label_rows = jobs.label_rows
            _load(model, work, intake)
            fingerprint = jobs.media_fingerprint if intake.decoding_bytes else fingerprint
            if model.plan["fingerprint"] != fingerprint:
                raise Error(f"{name}: its files have changed since the start\n  Start again.")
            for label, text in serving_lines(model.plan):
                report.line(label, text)
            spare_bytes = (model.plan["ram_limit_bytes"] - model.plan["ram_bytes"]) // 2
            room_bytes = work.sequence_bytes * model.plan["sequences"] + spare_bytes
            window = _Window(model, jobs, results, room_bytes)
            answering = time.monotonic()
            try:
                _follow(window.steps(intake.lines(order)), results, intake.requests)
            except KeyboardInterrupt:
                done = f"{results.count:,} of {intake.requests:,} requests are in {out}"
                raise KeyboardInterrupt(f"interrupted: {done}. The same command resumes.") from None
            figures = model.statistics()
            kept = "computed_prompt_tokens steps peak_kv_tokens peak_ram_bytes weight_read_bytes"
            summary |= {key: figures[key] for key in kept.split()} | dict(window.usage)
            summary |= {"answering_seconds": time.monotonic() - answering, "plan": model.plan}
    return summary | {"failed": results.failed, "seconds": time.monotonic() - started}
