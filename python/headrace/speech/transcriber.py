"""Whisper in the engine, with many files under way at once."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from headrace import _engine
from headrace.errors import Error
from headrace.infer.loaded import LoadedModel, Variant
from headrace.media.audio import SAMPLE_RATE, Samples
from headrace.media.files import MediaFile, needs_extra
from headrace.options.declaring import PathLike
from headrace.options.inference import Engine
from headrace.options.serving import ServeOptions
from headrace.options.speech import FILE_BYTES, USUAL_FILES, Hearing
from headrace.report.console import log_line
from headrace.speech.decoding import Decoding
from headrace.speech.tokens import SpeechTokens
from headrace.speech.transcript import Transcript
from headrace.speech.windows import WINDOW_SAMPLES, Reader, up_to_pause

_LEAST_REST_SAMPLES = SAMPLE_RATE // 10  # No word fits into less.


class Transcriber(LoadedModel):
    """For one event loop, which calls `deliver` whenever this is readable."""

    task = "transcribe"

    def __init__(
        self, model: PathLike, options: Engine, hearing: Hearing, most_files: int = USUAL_FILES
    ) -> None:
        """A `hearing` that the model cannot follow is refused before it loads."""
        super().__init__(model, options, guides=False, loads=False)
        with needs_extra("audio"):
            import av  # noqa: F401  (now, so that the plan counts it)
        texts = {variant.text for variant in self.variants.values()}
        self._tokens = {text: SpeechTokens(text.source, text.codec) for text in texts}
        self._has_rules = not options.no_generation_config
        self._decoding(self.variant(), hearing)
        most_files = options.max_sequences or most_files
        if not isinstance(options, ServeOptions):  # A server's limits count them.
            self.engine_options.front_bytes += most_files * FILE_BYTES
        self.load()
        self.set_context(self.plan["context_tokens"])
        self.files_at_once: int = min(most_files, self.plan["sequences"])
        self.heard_seconds = 0.0
        self._files = asyncio.Semaphore(self.files_at_once)
        # The engine keeps the encoder's keys of so many, for a window's further requests.
        self._windows = asyncio.Semaphore(self.files_at_once)
        self._decoder = ThreadPoolExecutor(1)
        self._asked: dict[int, tuple[list[_engine.Token], asyncio.Future[None]]] = {}

    def _decoding(self, variant: Variant, hearing: Hearing) -> Decoding:
        return Decoding(variant, self._tokens[variant.text], hearing, self._has_rules, self._ask)

    def deliver(self) -> None:
        try:
            outputs = self._service.take()
        except Error as error:
            for _, end in self._asked.values():
                if not end.done():
                    end.set_exception(error)
            raise
        for output in (output for output in outputs if output.id in self._asked):
            tokens, end = self._asked[output.id]
            tokens += output.tokens
            if output.error and not end.done():
                end.set_exception(Error(output.error))
            elif output.finish != _engine.Finish.not_yet and not end.done():
                end.set_result(None)

    async def _ask(self, request: _engine.Request) -> list[_engine.Token]:
        number, end = next(self._numbers), asyncio.get_running_loop().create_future()
        self._service.submit([(number, request)])
        self._asked[number] = [], end
        try:
            await end
            return self._asked[number][0]
        finally:
            del self._asked[number]
            if end.cancelled():
                self._service.cancel(number)

    async def _take(self, job: Decoding, window: Samples, first: int, before: list[int]) -> int:
        is_a_scrap = first > 0 and len(window) < _LEAST_REST_SAMPLES
        taken = len(window) if is_a_scrap else await job.take(window, first, before)
        self.heard_seconds += taken / SAMPLE_RATE
        return taken

    async def _in_order(self, job: Decoding, reader: Reader, has_timestamps: bool) -> None:
        """Each window starts where the last segment ended, and is told what came before."""
        before = list(job.prompt)
        while len(rest := await reader.rest()):
            window = rest[:WINDOW_SAMPLES] if has_timestamps else up_to_pause(rest)
            async with self._windows:
                reader.position += await self._take(job, window, reader.position, before)

    async def _at_once(self, job: Decoding, reader: Reader) -> None:
        async def take_piece(piece: Samples, first: int) -> None:
            done, before = 0, list(job.prompt)
            while done < len(piece):
                done += await self._take(job, piece[done:], first + done, before)

        tasks: list[asyncio.Task[None]] = []
        try:
            while len(piece := up_to_pause(await reader.rest())):
                await self._windows.acquire()
                tasks.append(asyncio.create_task(take_piece(piece, reader.position)))
                tasks[-1].add_done_callback(lambda _: self._windows.release())
                reader.position += len(piece)
                if job.language is None:
                    await tasks[0]
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        job.segments.sort(key=lambda segment: segment.seek)

    async def transcribe(
        self, file: MediaFile, variant: Variant, hearing: Hearing, max_seconds: float
    ) -> Transcript:
        job = self._decoding(variant, hearing)
        async with self._files:
            with closing(Reader(file, max_seconds, self._decoder)) as reader:
                if hearing.split:
                    await self._at_once(job, reader)
                else:
                    await self._in_order(job, reader, not hearing.no_timestamps)
        if job.cut_seconds:
            log_line(
                "warning",
                f"{file.name}: text is missing where it outgrew the context, first in the window "
                f"from {min(job.cut_seconds):.0f} s on. --split leaves it more room",
            )
        return Transcript(str(job.language), reader.position / SAMPLE_RATE, job.segments)
