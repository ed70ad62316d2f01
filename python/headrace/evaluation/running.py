"""`headrace.evaluate`"""

import itertools
import json
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.adapters import source_of
from headrace.data.counts import Counts
from headrace.errors import Error, InputError
from headrace.evaluation.cases import Case, CaseReader
from headrace.evaluation.overlap import Bleu, ExactMatch, Rouge
from headrace.evaluation.scripts import LETTER, ScriptShare
from headrace.evaluation.tally import Tally
from headrace.evaluation.window import MediaSizes, Window
from headrace.files import read_object, write_object
from headrace.options.declaring import PathLike, takes
from headrace.options.inference import EvalOptions
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests
from headrace.speech.errors import WordErrorRate

if TYPE_CHECKING:
    from headrace.evaluation.listening import Listening

_METRICS = ("perplexity", "choice", "exact", "bleu", "rouge", "script", "wer")
# It is fixed, so that no score depends on the memory at hand.
_USUAL_CONTEXT = 4096


@takes(EvalOptions)
def evaluate(options: EvalOptions) -> dict[str, Any]:
    """Scores `model` on `data`, with the flags of `headrace eval`. Returns what `--json` prints."""
    return evaluate_with(options)


def _named_metrics(options: EvalOptions) -> set[str]:
    named = set(" ".join(options.metrics or []).lower().split())
    if unknown := sorted(named.difference(_METRICS)):
        raise InputError(
            f"--metrics: unknown metric {unknown[0]!r}\n  Known: {', '.join(_METRICS)}."
        )
    if "script" in named and not options.script:
        raise InputError("--metrics script needs --script, as in --script Hant")
    return named.union(itertools.compress(("script", "exact"), (options.script, options.extract)))


def _is_result(path: Path) -> bool:
    try:
        return read_object(path).keys() >= {"version", "metrics"}
    except InputError:
        return False


def _result_file(out: Path, data: list[Path]) -> Path:
    out = out / "eval.json" if out.is_dir() or not out.suffix else out
    if out.resolve() in map(Path.resolve, data):
        raise InputError(f"--out: {out} is the data, which is never written")
    if not out.parent.is_dir():
        raise InputError(f"--out: {out.parent}: no such folder")
    if out.is_dir() or (out.is_file() and out.stat().st_size and not _is_result(out)):
        raise InputError(f"--out: {out} exists and is not a result of `eval`, so it is kept")
    return out


def _check_some_are_left(count: int, counts: Counts) -> None:
    if not count:
        cause = next(text for text in counts.warnings() if "row skipped" in text)
        raise InputError(f"{cause}\n  No row is left to score.")


def _open(
    model: PathLike, options: EvalOptions, transcribes: bool, counts: Counts, media: MediaSizes
) -> "Window | Listening":
    if not transcribes:
        return Window(model, options, counts, media)
    from headrace.evaluation.listening import Listening

    return Listening(model, options)


def _score(window: "Window | Listening", cases: Iterator[Case], total: int, tally: Tally) -> None:
    with ProgressReport() as report:
        for whole in window.steps(cases):
            for case, outcomes in whole:
                tally.add(case, outcomes)
            report.figures = f"{tally.counts['examples']:,} of {total:,} examples"
            report.show_or_log("scoring", tally.counts["examples"] / total)


def _store(result: dict[str, Any], out: Path, report: ProgressReport) -> None:
    """An earlier result stays, under the first free name of its own with a number."""
    new = out.with_name(f".{out.name}.new")
    try:
        write_object(new, result)
        if out.is_file() and out.stat().st_size:
            names = (out.with_stem(f"{out.stem}-{number}") for number in itertools.count(1))
            kept = out.rename(next(name for name in names if not name.exists()))
            report.line("note", f"the earlier {out.name} is now {kept}")
        new.replace(out)
    except (Error, OSError) as error:
        scores = json.dumps(result["metrics"])
        raise Error(f"{out} is not stored: {error}\n  The scores are {scores}.") from None


def evaluate_with(
    options: EvalOptions, show: Callable[[dict[str, Any]], None] = lambda _: None
) -> dict[str, Any]:
    """`show` gets the result even if it cannot be stored."""
    model, data = options.need("model"), options.need("data")
    named, out = _named_metrics(options), options.out and _result_file(options.out, data)
    judges: dict[str, Any] = {"exact": ExactMatch(options.extract), "wer": WordErrorRate()}
    judges |= {"script": ScriptShare(options.script)} if options.script else {}
    source = source_of(model, options)
    context = min(options.max_length or _USUAL_CONTEXT, source.shape.max_positions)
    reader = CaseReader(source, options, context)
    total, served, letters, counts = 0, set[str](), Counter[str](), reader.counts
    transcribes, media = reader.transcribes, MediaSizes()
    # Every row is checked before the model loads, and DATA may be a pipe.
    with StopRequests(), tempfile.TemporaryFile() as spool:
        usual = {"wer"} if transcribes else set(_METRICS) - {"script", "wer"}
        cases = reader.cases(data, named or usual)
        with ProgressReport() as report:
            for total, case in enumerate(itertools.islice(cases, options.limit), 1):
                pickle.dump(case, spool)
                served |= case.metrics
                media.all_bytes += case.media_bytes
                media.largest_bytes = max(media.largest_bytes, case.media_bytes)
                letters.update(LETTER.findall("".join(case.texts) * ("bleu" in case.metrics)))
                report.show(f"reading {total:,} examples", 0)
        media.decoding_bytes = reader.codec.processor.peak_bytes
        del reader, cases  # The tokenizer's memory is better spent on tensors.
        _check_some_are_left(total, counts)
        if unserved := sorted(named - served):
            raise InputError(f"{counts.files[0]}: no row has the form that {unserved[0]} needs")
        judges |= {"bleu": Bleu(letters)} if "bleu" in served else {}
        judges |= {"rouge": Rouge()} if "rouge" in served else {}
        tally = Tally(judges, options.show)
        options = options.but(max_length=context)
        with closing(_open(model, options, transcribes, counts, media)) as window:
            started = time.monotonic()
            spool.seek(0)
            _score(window, (pickle.load(spool) for _ in range(total)), total, tally)
            cost = {"seconds": time.monotonic() - started}
            cost["peak_ram_bytes"] = window.model.statistics()["peak_ram_bytes"]
            weights = window.model.plan["weights"]
    _check_some_are_left(tally.counts["examples"], counts)
    for warning in counts.warnings():
        report.line("warning", warning)
    adapter = source.adapter and next(iter(options.adapter or [source.name]))
    result: dict[str, Any] = {"version": 1, "model": source.base_name, "adapter": adapter}
    result |= {"weights": weights, "data": counts.files}
    result |= tally.result() | cost | {"warnings": counts.warnings()}
    result["skipped"] = sum(n[0] for why, n in counts.incidents.items() if "row skipped" in why)
    try:
        if out:
            _store(result, out, report)
    finally:
        show(result)
    return result
