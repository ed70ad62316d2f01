"""`headrace.transcribe`"""

import asyncio
import itertools
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from headrace.adapters import check_one_adapter
from headrace.errors import Error, InputError
from headrace.files import write_whole
from headrace.media.files import MediaFile
from headrace.options.declaring import takes
from headrace.options.speech import USUAL_FILES, Hearing, TranscribeOptions
from headrace.report.console import format_duration
from headrace.report.progress import ProgressReport
from headrace.signals import StopRequests
from headrace.speech.transcriber import Transcriber
from headrace.speech.transcript import Transcript

MAX_SECONDS = 24 * 3600
_WAITING_FILES = 4  # For each that is under way, so that a long one does not hold up the others.


@contextmanager
def _looping(model: Transcriber) -> Iterator[asyncio.AbstractEventLoop]:
    """On a thread of its own, as the caller's may have a loop already, and must hear Ctrl-C."""
    loop = asyncio.new_event_loop()

    def deliver() -> None:
        try:
            model.deliver()
        except Error:  # Each file gets it too.
            loop.remove_reader(model)

    async def stop() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        loop.stop()

    loop.add_reader(model, deliver)
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop)
        thread.join()
        loop.close()


def transcripts(
    model: Transcriber, files: Iterable[MediaFile], hearing: Hearing, count: int = 0
) -> Generator[Transcript | InputError, None, None]:
    """For each file in order, its transcript or its fault. With their `count`, progress shows."""
    with _looping(model) as loop:
        jobs = (model.transcribe(file, model.variant(), hearing, MAX_SECONDS) for file in files)
        started = (asyncio.run_coroutine_threadsafe(job, loop) for job in jobs)
        futures: deque[Future[Transcript]] = deque()
        futures += itertools.islice(started, _WAITING_FILES * model.files_at_once)
        done = 0
        while futures:
            if count and not wait([futures[0]], 0.2).done:
                # Only meanwhile, as a live bar would take over standard output.
                with ProgressReport() as report:
                    while not wait([futures[0]], 0.2).done:
                        heard = format_duration(model.heard_seconds)
                        report.figures = f"{heard} of audio, {done:,} of {count:,} files"
                        report.show_or_log("transcribing", done / count)
            try:
                result: Transcript | InputError = futures.popleft().result()
            except InputError as error:
                result = error
            futures += itertools.islice(started, 1)
            done += 1
            yield result


def _places(options: TranscribeOptions, out: Path, paths: list[Path]) -> list[Path]:
    suffix = "txt" if options.format == "text" else options.format
    places = [out / f"{path.stem}.{suffix}" for path in paths]
    for place, count in Counter(
        [*map(Path.absolute, places), *map(Path.absolute, set(paths))]
    ).items():
        if count > 1:
            raise InputError(f"--out: two files would both be {place}")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: {out}: {error.strerror}") from None
    return places


def results(
    options: TranscribeOptions,
) -> Generator[tuple[Path, Transcript | InputError], None, None]:
    """Writes what --out asks for. A lone file's fault is raised."""
    name, paths = options.need("model"), options.need("audio")
    check_one_adapter(options)
    most = USUAL_FILES if options.split else min(len(paths), USUAL_FILES)
    options = options.but(max_sequences=1) if most == 1 else options
    files = (MediaFile("audio", str(path), path) for path in paths)
    with StopRequests(), closing(Transcriber(name, options, options, most)) as model:
        places = _places(options, options.out, paths) if options.out else []
        with closing(transcripts(model, files, options, len(paths))) as each:
            for at, result in enumerate(each):
                if isinstance(result, InputError) and len(paths) == 1:
                    raise result
                if isinstance(result, Transcript) and places:
                    write_whole(places[at], result.written_as(options.format))
                yield paths[at], result


def line_of(path: Path, result: Transcript | InputError) -> dict[str, Any]:
    if isinstance(result, InputError):
        return {"file": str(path), "text": None, "segments": [], "error": str(result)}
    return {"file": str(path)} | result.fields()


@takes(TranscribeOptions)
def transcribe(options: TranscribeOptions) -> list[dict[str, Any]]:
    """Returns for each file its `text`, `language`, `duration` and `segments`.

    Of several files, one that cannot be read has an `error` instead. Other bad input raises
    InputError.
    """
    if options.format in ("srt", "vtt"):
        options.need("out")
    return list(itertools.starmap(line_of, results(options)))
