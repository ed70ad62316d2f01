"""/v1/embeddings. What arrives while the model computes goes through it together next."""

import asyncio
import base64
import json
from typing import Any, Literal

from fastapi import Request
from fastapi.responses import Response

from headrace.embedding.embedder import EmbeddingModel, Inputs, Vectors
from headrace.errors import SettingError
from headrace.infer.fields import parse, screen
from headrace.infer.settings import checked
from headrace.server.application import read_body
from headrace.server.capacity import Claim
from headrace.server.requests import find_model
from headrace.server.routes import ModelRoutes

MAX_INPUTS = 2048
MAX_TOKENS = 300_000
_TURN_TEXTS = 32  # Of one request at a time, so that a large one lets the others by.
_ID_BYTES = 48
_NUMBER_BYTES = {"float": 32, "base64": 12}  # In the answer, which is copied once.


class _Asked(Inputs):
    model: Any = None
    encoding_format: Literal["float", "base64"] = "float"


def _item(index: int, vector: Vectors, form: str) -> bytes:
    if form == "base64":
        own = f'"{base64.b64encode(vector.astype("<f4").data).decode()}"'
    else:
        own = f"[{','.join(map('{:.9g}'.format, vector.tolist()))}]"
    return f'{"," * bool(index)}{{"object":"embedding","index":{index},"embedding":{own}}}'.encode()


class EmbeddingRoutes(ModelRoutes[EmbeddingModel]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: dict[asyncio.Future[Vectors], list[list[int]]] = {}
        self._working: asyncio.Task[None] | None = None

    def _read(self, body: bytes) -> tuple[str, _Asked, list[list[int]]]:
        screen(fields := parse(body), _Asked.model_fields)
        name, asked = find_model(self._served, fields.get("model"))[0], checked(_Asked, fields)
        if not 0 < len(asked.texts) <= MAX_INPUTS:
            raise SettingError(f"input: it must have 1 to {MAX_INPUTS:,} texts", "input")
        ids = self._model.ids_of(asked, MAX_TOKENS)
        return name, asked.model_copy(update={"input": ""}), ids

    async def answer(self, request: Request) -> Response:
        body = await read_body(request, self._limits.body_bytes)
        return await self._while_wanted(request, self._embed(body, request.scope["claim"]))

    async def _embed(self, body: bytes, claim: Claim) -> Response:
        async with self._reading, claim.borrowing(self._limits.parsing_bytes(len(body))[1]):
            name, asked, ids = await asyncio.wrap_future(self._reader.submit(self._read, body))
        tokens, form = sum(map(len, ids)), asked.encoding_format
        numbers = len(ids) * (asked.dimensions or self._model.plan["width"])
        claim.hold(tokens * _ID_BYTES + numbers * _NUMBER_BYTES[form])
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        head = json.dumps({"object": "list", "model": name, "usage": usage})[:-1]
        parts = [f'{head},"data":['.encode()]
        for first in range(0, len(ids), _TURN_TEXTS):
            turn = asyncio.get_running_loop().create_future()
            self._waiting[turn] = ids[first : first + _TURN_TEXTS]
            if self._working is None or self._working.done():
                self._working = asyncio.create_task(self._work())
            vectors = self._model.shortened(await turn, asked.dimensions)
            parts += [_item(at, vector, form) for at, vector in enumerate(vectors, first)]
        return Response(b"".join([*parts, b"]}"]), media_type="application/json")

    async def _work(self) -> None:
        while turns := {turn: ids for turn, ids in self._waiting.items() if not turn.done()}:
            self._waiting.clear()
            texts = [text for ids in turns.values() for text in ids]
            computing = asyncio.ensure_future(asyncio.to_thread(self._model.embed, texts))
            await asyncio.wait([computing])
            first, error = 0, computing.exception()
            for turn, ids in turns.items():
                if error and not turn.done():
                    turn.set_exception(error)
                elif not turn.done():
                    turn.set_result(computing.result()[first : first + len(ids)])
                first += len(ids)
