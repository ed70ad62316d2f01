"""/v1/audio/transcriptions and /v1/audio/translations"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import Field
from starlette.formparsers import MultiPartException, MultiPartParser

from headrace.errors import SettingError
from headrace.infer.fields import screen
from headrace.infer.settings import Fields, checked
from headrace.media.files import MediaFile
from headrace.options.speech import Hearing
from headrace.server.application import read_body
from headrace.server.requests import find_model
from headrace.server.routes import ModelRoutes
from headrace.speech.languages import NAMES
from headrace.speech.transcriber import Transcriber

MAX_SECONDS = 4 * 3600
_MAX_FIELDS = 64
_REFUSED = ("include", "keywords", "languages", "known_speaker_names", "known_speaker_references")


class _Form(Fields):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    seed: Annotated[int, Field(ge=0, le=2**53)] = 0
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    timestamp_granularities: Literal["segment"] = "segment"
    chunking_strategy: Literal["auto"] | None = None
    stream: Literal["false", "False"] = "false"
    no_timestamps: bool = False


async def _read_form(request: Request, limit: int, turn: asyncio.Lock) -> tuple[MediaFile, _Form]:
    """The file stays in memory, where it counts in the request's claim."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise SettingError("the body must be multipart/form-data, with the audio as `file`")
    body = await read_body(request, limit)

    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(request.headers, whole(), max_files=1, max_fields=_MAX_FIELDS)
    parser.spool_max_size = limit
    async with turn, request.scope["claim"].borrowing(2 * len(body) * (len(body) > 2**20)):
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise SettingError(f"the form cannot be read: {str(error)[:200]}") from None
        if (upload := form.get("file")) is None or isinstance(upload, str):
            raise SettingError("file: it must be an uploaded audio file", "file")
        file = MediaFile("audio", (upload.filename or "file")[:200], await upload.read())
        await form.close()
    fields: dict[str, Any] = {}
    for key, value in (pair for pair in form.multi_items() if pair[1] not in ("", upload)):
        name = key.partition("[")[0][:80]  # Of a list or an object.
        if name in _REFUSED:
            raise SettingError(f"{name}: not supported", name)
        checked(_Form, {name: value})
        if fields.setdefault(name, value) != value:
            raise SettingError(f"{name}: two different ones are given", name)
    screen(fields, _Form.model_fields)
    return file, checked(_Form, fields)


class SpeechRoutes(ModelRoutes[Transcriber]):
    async def answer(self, request: Request) -> Response:
        file, form = await _read_form(request, self._limits.body_bytes, self._reading)
        translates = request.scope["path"].endswith("translations")
        return await self._while_wanted(request, self._transcribe(file, form, translates))

    async def _transcribe(self, file: MediaFile, form: _Form, translates: bool) -> Response:
        own = form.model_dump(include=set(Hearing.declared))
        task = "translate" if translates else "transcribe"
        hearing = Hearing(**own, task=task, split=bool(form.chunking_strategy))
        variant = find_model(self._served, form.model)[1]
        transcript = await self._model.transcribe(file, variant, hearing, MAX_SECONDS)
        usage = {"usage": {"type": "duration", "seconds": transcript.duration}}
        if form.response_format == "json":
            return JSONResponse({"text": transcript.text} | usage)
        if form.response_format == "verbose_json":
            code = "en" if translates else transcript.language
            named = {"task": task, "language": NAMES.get(code, code)}
            return JSONResponse(transcript.fields() | named | usage)
        return PlainTextResponse(transcript.written_as(form.response_format))
