"""From a model's media files to the inputs of its encoders, and the text that stands for them."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from headrace import _engine
from headrace.errors import InputError
from headrace.files import read_object
from headrace.media.files import Kind, MediaFile
from headrace.media.layouts import FAMILIES, RUN, Layout, Siglip

MAX_AUDIO_SECONDS = 1800  # Of a file in a chat.
KEPT_BYTES = 16 * 2**20  # The most that `fill` leaves behind, for the next question on a file.
_LIBRARY_BYTES = 8 * 2**20  # A decoder's code and buffers.


class Model(Protocol):
    config: Path
    shape: _engine.ModelShape

    def file(self, name: str) -> Path: ...


@dataclass
class Placed:
    """One input of an encoder."""

    medium: "_engine.Medium"
    tokens: int
    file: MediaFile
    part: int  # Which tile or window of the file.
    size_bytes: int  # Of its content.
    peak_bytes: int  # Of decoding its file.
    has_content: bool = False

    @property
    def digest(self) -> bytes:
        return self.medium.digest


def memory_of(placed: Sequence[Placed]) -> tuple[int, int]:
    """What their files and their contents hold, and what decoding takes beside that."""
    files = sum(len(each.file.read()) for each in placed if not each.part)
    decoding = max((each.peak_bytes for each in placed), default=0)
    return files + sum(each.size_bytes for each in placed), decoding


class Processor:
    """Any thread may use it. It reads nothing until it is used."""

    def __init__(self, source: Model, most_pixels: int | None, splits: str | None) -> None:
        """With the values of --max-image-pixels and --split-images."""
        self._source, self._most_pixels, self._splits = source, most_pixels, splits
        self._decoding = threading.Lock()
        self._last: tuple[MediaFile | None, list[bytes]] = (None, [])
        self.peak_bytes = 0  # The most that decoding any file so far takes.
        self.is_text_only = False

    @cached_property
    def family(self) -> type[Siglip]:
        config = read_object(self._source.config)
        composed = (config.get("headrace_encoders") or {}).get("image")
        return FAMILIES.get(
            str((composed["encoder"] if composed else config).get("model_type")), Siglip
        )

    @cached_property
    def modalities(self) -> set[str]:
        return {modality.name for modality in self._source.shape.encoders}

    def encoder(self, modality: Kind) -> _engine.EncoderShape:
        """Raises InputError if the model has none."""
        shape = self._source.shape
        found = shape.encoders.get(getattr(_engine.Modality, modality))
        if found is None:
            cause = shape.media_refusal or f"`headrace compose` can add an {modality} encoder."
        elif self.is_text_only:
            cause = "It is served with --text-only."
        else:
            return found
        raise InputError(
            f"this model takes no {'images' if modality == 'image' else modality}\n  {cause}"
        )

    @cached_property
    def _stated(self) -> tuple[Path, dict[str, object]]:
        """The image processor's config, which newer folders keep inside the processor's."""
        path = self._source.file("processor_config.json")
        if isinstance(inner := read_object(path).get("image_processor"), dict):
            return path, inner
        if not (path := self._source.file("preprocessor_config.json")).exists():
            raise InputError(f"{path}: no such file, but it says how images are resized")
        return path, read_object(path)

    @contextmanager
    def _naming_config(self) -> Iterator[None]:
        path = self._stated[0]
        try:
            yield
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise InputError(f"{path}: a size or a number is not supported: {error!r}") from None

    @cached_property
    def _resizer(self) -> Siglip:
        encoder, family, splits = self.encoder("image"), self.family, self._splits
        flagged = {family.splitting: splits == "on"} if splits and family.splitting else {}
        with self._naming_config():
            return family(self._stated[1] | flagged, encoder)

    def _lay_out(self, size: tuple[int, int], file: MediaFile) -> Layout:
        resizer = self._resizer
        with self._naming_config():
            return resizer.lay_out(*size, self._most_pixels, file.is_coarse)

    def place(self, file: MediaFile, checks: bool = True) -> tuple[str, list[Placed]]:
        """The file's text, with a RUN for each of its parts. They have no `first_token` yet.

        Without `checks`, only an image's header is read, and damage may show later.
        """
        encoder, content = self.encoder(file.modality), file.read()
        recipe: tuple[object, ...] = ()
        if file.modality == "image":
            from headrace.media.images import Picture

            picture, resizer = Picture(file.name, content), self._resizer
            layout = self._lay_out(picture.size, file)
            text, sizes = layout.text, [size for _, size in layout.cuts]
            recipe = (layout, resizer.resample, resizer.mean, resizer.deviation)
            peak_bytes, value_bytes = picture.peak_bytes(layout), 3
            if checks:
                with self._decoding:
                    picture.decode()
        else:
            from headrace.media.audio import stream_audio

            pieces = stream_audio(MediaFile("audio", file.name, content), MAX_AUDIO_SECONDS)
            count = sum(map(len, pieces))
            window = encoder.max_samples
            sizes = [(min(count - start, window), 1) for start in range(0, count, window)]
            text, peak_bytes, value_bytes = RUN * len(sizes), 12 * count, 4
        peak_bytes += len(content) + _LIBRARY_BYTES
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        source, placed = hashlib.blake2b(content).digest(), []
        for part, (width, height) in enumerate(sizes):
            named = source + ascii((part, recipe)).encode()
            digest = hashlib.blake2b(named, digest_size=16).digest()
            modality = getattr(_engine.Modality, file.modality)
            medium = _engine.Medium(modality, height, width, digest)
            if recipe:
                with self._naming_config():
                    medium.mean, medium.deviation = self._resizer.mean, self._resizer.deviation
            tokens, size_bytes = encoder.tokens(height, width), value_bytes * width * height
            placed.append(Placed(medium, tokens, file, part, size_bytes, peak_bytes))
        return text, placed

    def _decode(self, file: MediaFile) -> list[bytes]:
        if file.modality == "image":
            from headrace.media.images import Picture

            picture = Picture(file.name, file.read())
            return picture.cut(self._lay_out(picture.size, file), self._resizer.resample)
        from headrace.media.audio import read_audio

        samples, window = read_audio(file, MAX_AUDIO_SECONDS), self.encoder("audio").max_samples
        return [samples[at : at + window].tobytes() for at in range(0, len(samples), window)]

    def content(self, file: MediaFile, part: int) -> bytes:
        """It remembers the last file."""
        with self._decoding:
            if self._last[0] != file:
                self._last = (None, [])
                self._last = (file, self._decode(file))
            if part >= len(self._last[1]):
                raise InputError(f"{file.name}: it has changed since it was first read")
            return self._last[1][part]

    def fill(self, placed: Sequence[Placed]) -> list[_engine.Medium]:
        """With their content."""
        for each in (each for each in placed if not each.has_content):
            each.medium.content, each.has_content = self.content(each.file, each.part), True
        with self._decoding:
            file, parts = self._last
            if file and sum(map(len, parts)) + len(file.read()) > KEPT_BYTES:
                self._last = (None, [])
        return [each.medium for each in placed]
