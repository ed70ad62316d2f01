"""An image or a sound as it was given: by its path, or as its bytes."""

import binascii
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from headrace.errors import InputError

Kind = Literal["image", "audio"]
MAX_FILE_BYTES = 256 * 2**20
MAX_FILES = 128  # Of one chat.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(r"\s*(data:|[a-z][a-z0-9+.-]{0,20}://)", re.IGNORECASE)
_NOT_BASE64 = re.compile(r"[^A-Za-z0-9+/=\s]")
_NOT_A_PATH = re.compile(r"[\0-\x1f\x7f\ud800-\udfff]")
_ENDING = re.compile(r"\.(?:(?P<image>jpe?g|png|webp)|(?P<audio>wav|flac|mp3|ogg|opus|m4a))$", re.I)
INLINE = "Give its content in base64, as in data:image/png;base64,iVBOR..."


@contextmanager
def needs_extra(name: Literal["vision", "audio"]) -> Iterator[None]:
    """Goes around the imports of that extra's packages."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"this needs the package {error.name}, which is not installed\n"
            f"  pip install 'headrace[{name}]'"
        ) from None


@dataclass(frozen=True)
class MediaFile:
    modality: Kind
    name: str  # For messages.
    content: bytes | Path = field(repr=False)
    is_coarse: bool = False  # An image that is to take few tokens: OpenAI's "detail": "low".

    def read(self) -> bytes:
        if isinstance(content := self.content, Path):
            try:
                with content.open("rb") as file:
                    self._check(size := os.fstat(file.fileno()).st_size)
                    content = file.read(size or MAX_FILE_BYTES + 1)  # A pipe states no size.
            except OSError as error:
                raise InputError(f"{self.name}: {error.strerror}") from None
        self._check(len(content))
        return content

    def _check(self, size_bytes: int) -> None:
        if size_bytes > MAX_FILE_BYTES:
            raise InputError(f"{self.name}: over the limit of {MAX_FILE_BYTES >> 20} MiB")


def from_base64(modality: Kind, text: str) -> bytes:
    if not _NOT_BASE64.search(text):  # The decoder would pass over such characters.
        with suppress(ValueError):
            return binascii.a2b_base64(text)
    raise InputError(f"the data of an {modality} part is not base64")


def modality_named(value: Any) -> str | None:
    """If it looks like the name of an image or of a sound file."""
    name = value.get("path") if isinstance(value, dict) else value
    found = isinstance(name, str) and _ENDING.search(name[-8:])
    return found.lastgroup if found else None


def media_file(modality: Kind, value: Any) -> MediaFile:
    """Of a path, a data URL, bytes, a PIL image, or the {"bytes", "path"} of a data set.

    No path is opened. What has none is named "the image" or "the audio".
    """
    name = f"the {modality}"
    if isinstance(value, dict) and (value.get("bytes") or value.get("path")):
        name, value = str(value.get("path") or name), value.get("bytes") or value["path"]
    if isinstance(value, str) and (header := _DATA_URL.match(value)):
        value = from_base64(modality, value[header.end() :])
    elif modality == "image" and hasattr(value, "getbands"):
        is_kept, file = value.has_transparency_data or value.mode == "I;16", io.BytesIO()
        (value if is_kept else value.convert("RGB")).save(file, "PNG", compress_level=0)
        value = file.getvalue()
    if isinstance(value, bytes):
        return MediaFile(modality, name, value)
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if _URL.match(path):
        raise InputError(f"{name} is given by a URL, and none is ever fetched\n  {INLINE}")
    if not 0 < len(path) < 4096 or _NOT_A_PATH.search(path):
        raise InputError(f"{name} must be a path or a data URL\n  {INLINE}")
    return MediaFile(modality, path, Path(path))
