"""Decoding and resizing, with Pillow."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from headrace.errors import InputError
from headrace.media.files import needs_extra
from headrace.media.layouts import Layout

with needs_extra("vision"):
    from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200
# By a file's first bytes. `Image.open` would try every format that Pillow knows.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"(?s)RIFF....WEBP": WebPImagePlugin.WebPImageFile,
}
_PNG_EXIF = re.compile(rb"eXIf(?=MM\0\*|II\*\0)")
_ORIENTATION = 0x112
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # From EXIF's number to `Image.Transpose`'s.


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's failures share no narrower base.
        raise InputError(f"{name}: this image is damaged or cut short: {error}") from None


class Picture:
    """A file's header, within the limits. It is decoded at most once."""

    def __init__(self, name: str, content: bytes) -> None:
        reader = next((each for start, each in _READERS.items() if re.match(start, content)), None)
        if reader is None:
            raise InputError(f"{name}: not a JPEG, PNG or WebP image")
        with _naming_damage(name):
            image = reader(io.BytesIO(content))
            if image.format == "PNG" and (late := _PNG_EXIF.search(content)):
                # It may follow the pixels, which PNG's own `getexif` decodes to get there.
                image.info.setdefault("exif", content[late.end() : late.end() + 2**16])
            orientation = 1
            with suppress(SyntaxError, struct.error):  # Viewers pass over broken EXIF too.
                orientation = Image.Image.getexif(image).get(_ORIENTATION, 1)
            self._name, self._image, self._turn = name, image, _TURNS.get(orientation)
        width, height = self.size = image.size[::-1] if orientation in range(5, 9) else image.size
        shown = f"{name}: {width} x {height} pixels"
        if width * height > MAX_PIXELS:
            raise InputError(f"{shown} are over the limit of {MAX_PIXELS:,}")
        if max(self.size) > MAX_ASPECT_RATIO * min(self.size):
            raise InputError(f"{shown}: one side is over {MAX_ASPECT_RATIO} times the other")
        if getattr(image, "is_animated", False):
            raise InputError(f"{name}: an animation, but only still images are supported")

    def peak_bytes(self, layout: Layout) -> int:
        """Of `cut`. Pillow has 4 bytes a pixel, and resizes the rows first."""
        is_plain = self._image.format == "JPEG" and "progressive" not in self._image.info
        sizes = [*layout.steps, *(size for _, size in layout.cuts)]
        rows = max(w for w, _ in sizes) * max(h for _, h in [self.size, *sizes])
        copies = 2 if is_plain else 4
        pixels = math.prod(self.size)
        return 4 * max(copies * pixels, pixels + rows + sum(map(math.prod, sizes)))

    def decode(self) -> Image.Image:
        """Upright and in RGB. What is transparent lies on white."""
        image = vars(self).pop("_image")  # So that each copy is freed as the next is made.
        with _naming_damage(self._name):
            image.load()
            if image.mode == "I;16":  # `convert` would clip its values at 255.
                image = Image.frombytes("L", image.size, image.tobytes(), "raw", "L;16")
            if image.has_transparency_data:
                image = image.convert("RGBA")
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            image = image if image.mode == "RGB" else image.convert("RGB")
        upright: Image.Image = image if self._turn is None else image.transpose(self._turn)
        return upright

    def cut(self, layout: Layout, resample: int) -> list[bytes]:
        image = self.decode()
        for size in layout.steps:
            image = image.resize(size, resample)
        return [
            (image.crop(box) if box else image).resize(size, resample).tobytes()
            for box, size in layout.cuts
        ]
