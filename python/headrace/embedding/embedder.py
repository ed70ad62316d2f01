"""`headrace.Embedder`"""

import json
import math
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import Field

from headrace import _engine
from headrace.embedding.folder import SentenceFolder
from headrace.engine_options import serving_options
from headrace.errors import Error, InputError, SettingError
from headrace.hub import ModelSource
from headrace.infer.settings import Fields, TokenId, checked
from headrace.options.declaring import PathLike, method_takes
from headrace.options.inference import Engine
from headrace.options.serving import EmbedderOptions, ServeOptions
from headrace.paths import check_written_paths

Vectors: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]
_Ids = Annotated[list[TokenId], Field(fail_fast=True)]
_TEXT_OPTIONS = (
    "adapter kv_dir kv_pool kv_load kv_tokens kv_type speculate draft no_generation_config"
)


class Inputs(Fields):
    input: (
        str
        | _Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_Ids], Field(fail_fast=True)]
    )
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: str | None = None
    truncate: bool = False

    @property
    def texts(self) -> list[Any]:
        given = self.input
        return [given] if isinstance(given, str) or (given and type(given[0]) is int) else given


class EmbeddingModel:
    """`embed` is for one thread at a time. Any may use the rest."""

    task = "embed"

    def __init__(self, model: PathLike, options: Engine) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        source = ModelSource(model, options)
        source.need(self.task)
        options.only_with(False, "a model that generates", _TEXT_OPTIONS, is_shared=True)
        if source.adapter:
            raise InputError(f"{source.name}: adapters are not supported for embeddings")
        check_written_paths(source, options)
        self.name = source.name
        self._folder = folder = SentenceFolder(source.folder, source.shape, options.max_length)
        server = options if isinstance(options, ServeOptions) else None
        serving = serving_options(options.but(max_length=folder.max_tokens), source.shape, server)
        serving.model, serving.takes_fingerprint = source.folder, False
        source.fetch_weights()
        self._engine = _engine.Embedder(serving, folder.pooling, folder.normalises)
        self.plan: dict[str, Any] = json.loads(self._engine.plan())
        self._figures = self._engine.statistics()

    def statistics(self) -> dict[str, Any]:
        """As of the last `embed`."""
        return dict(json.loads(self._figures))

    def ids_of(self, inputs: Inputs, most_tokens: float = math.inf) -> list[list[int]]:
        if (inputs.dimensions or 0) > (width := self.plan["width"]):
            raise SettingError(f"dimensions: this model's vectors have {width}", "dimensions")
        listed: list[list[int]] = []
        tokens = 0
        try:
            for text in inputs.texts:
                listed.append(self._folder.ids_of(text, inputs.prompt_name, inputs.truncate))
                if (tokens := tokens + len(listed[-1])) > most_tokens:
                    raise SettingError(f"input: over {most_tokens:,} tokens in all", "input")
        except SettingError as error:
            place = "" if error.name else f"input.{len(listed)}: "
            raise SettingError(f"{place}{error}", error.name or "input", error.code) from None
        return listed

    def embed(self, texts: list[list[int]]) -> Vectors:
        vectors = np.frombuffer(self._engine.embed(texts), np.float32)
        self._figures = self._engine.statistics()
        if not np.isfinite(vectors).all():
            raise Error("the model gave a vector that is not finite")
        return vectors.reshape(len(texts), self.plan["width"])

    def shortened(self, vectors: Vectors, dimensions: int | None) -> Vectors:
        """Their first numbers. What had a length of 1 has it again."""
        kept = vectors[:, :dimensions].copy()
        if self._folder.normalises and kept.shape != vectors.shape:
            kept /= np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12)
        return kept

    def close(self) -> None:
        self._engine.close()


class Embedder:
    """A model that turns texts into vectors. Calls from several threads take turns."""

    @method_takes(EmbedderOptions)
    def __init__(self, options: EmbedderOptions) -> None:
        self._model = EmbeddingModel(options.need("model"), options)
        self._turn = threading.Lock()
        self.plan = self._model.plan

    def embed(
        self,
        texts: str | Iterable[str] | Iterable[Sequence[int]],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Vectors:
        """A row for each text. The keywords are the fields of docs/media/embeddings.md."""
        fields = {"dimensions": dimensions, "prompt_name": prompt_name, "truncate": truncate}
        given = texts if isinstance(texts, str) else list(texts)  # Checking uses an iterator up.
        ids = self._model.ids_of(inputs := checked(Inputs, fields | {"input": given}))
        with self._turn:
            return self._model.shortened(self._model.embed(ids), inputs.dimensions)

    def close(self) -> None:
        with self._turn:
            self._model.close()

    def __enter__(self) -> "Embedder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
