"""From safetensors files to a GGUF's tensors, a slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.random import PCG64

from headrace.convert.gguf.layout import Layout, Tensor
from headrace.errors import Error, InputError
from headrace.files import MAX_TEXT_CHARACTERS, open_bytes, parse_object, read_object
from headrace.hub import INDEX

_SLICE_VALUES = 2**18
_STORED = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LOST_BITS = {Type.BF16: 0xFFFF, Type.F16: 0x1FFF}  # Of an fp32 number.
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def type_of(tensor: Tensor, wanted: Type, layout: Layout) -> Type:
    """Vectors and routers are fp32. Rows that blocks do not divide stay at 16 bits."""
    if len(tensor.shape) == 1 or "ffn_gate_inp" in tensor.name:
        return Type.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16 if layout.is_fp16 else Type.BF16
    return wanted


def bytes_of(tensor: Tensor, kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))


def slice_shape(tensor: Tensor) -> tuple[int, int]:
    """Whole rows, and whole heads where those are reordered."""
    width, unit = tensor.shape[-1] if len(tensor.shape) > 1 else 1, tensor.head_rows or 1
    return max(_SLICE_VALUES // (width * unit), 1) * unit, width


@dataclass(frozen=True)
class _Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def slices(self, rows: int, width: int) -> Iterator[Any]:
        """In fp32."""
        dtype = np.dtype(_STORED[self.dtype])
        step = rows * width * dtype.itemsize
        with open_bytes(self.path) as file:
            file.seek(self.start)
            for at in range(self.start, self.end, step):
                try:
                    data = file.read(size := min(step, self.end - at))
                except OSError as error:
                    raise Error(f"{self.path}: cannot be read: {error.strerror}") from None
                if len(data) < size:
                    raise InputError(f"{self.path}: the file is cut short")
                values = np.frombuffer(data, dtype).reshape(-1, width)
                if self.dtype == "BF16":
                    values = np.left_shift(values, 16, dtype="<u4").view("<f4")
                yield values.astype("<f4", copy=False)


def _read_header(path: Path) -> Iterator[tuple[str, _Stored]]:
    with open_bytes(path) as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        size = path.stat().st_size
        if start > min(size, 4 * MAX_TEXT_CHARACTERS):
            raise InputError(
                f"{path}: not a safetensors file\n  If it is from git, run `git lfs pull`."
            )
        header = parse_object(file.read(start - 8).decode(errors="replace"), path)
    header.pop("__metadata__", None)
    for name, entry in header.items():
        try:
            first, end = (start + int(offset) for offset in entry["data_offsets"])
            stored = _Stored(path, str(entry["dtype"]), tuple(entry["shape"]), first, end)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError(f'{path}: the header\'s entry for "{name}" is damaged') from None
        if not start <= first <= end <= size:
            raise InputError(
                f'{path}: tensor "{name}" lies outside the file, which may be cut short'
            )
        yield name if name.startswith(("model.", _HEAD)) else f"model.{name}", stored


class Weights:
    """A folder's tensors, which must be just those of the layout."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        names = ["model.safetensors"]
        if not (folder / names[0]).exists():
            if not isinstance(shards := read_object(folder / INDEX).get("weight_map"), dict):
                raise InputError(f"{folder}: this model has no weights in the safetensors format")
            names = sorted({Path(str(name).replace("\0", "")).name for name in shards.values()})
        left = {key: stored for name in names for key, stored in _read_header(folder / name)}
        # A tied pair may be saved under either name, or under both.
        twin = left.pop(_HEAD, None) if layout.is_tied else None
        if twin and _EMBEDDING not in left:
            left[_EMBEDDING], twin = twin, None
        self._stored = {}
        for tensor in layout.tensors:
            for name in tensor.sources:
                if name not in left:
                    raise InputError(
                        f'{folder}: tensor "{name}" is missing, though config.json implies it'
                    )
                self._stored[name] = _checked(name, left.pop(name), tensor.shape[-2:])
        for name, stored in left.items():
            if not name.endswith("rotary_emb.inv_freq"):
                raise InputError(
                    f'{stored.path}: tensor "{name}" has no place in the model that config.json '
                    "describes"
                )
        if twin:
            pair = self._stored[_EMBEDDING], _checked(_HEAD, twin, self._stored[_EMBEDDING].shape)
            if not all(map(np.array_equal, *(one.slices(_SLICE_VALUES, 1) for one in pair))):
                raise InputError(
                    f"{folder}: {_HEAD} differs from {_EMBEDDING}, but config.json ties them\n"
                    '  Set "tie_word_embeddings" to false.'
                )

    def slices(self, tensor: Tensor, kind: Type) -> Iterator[bytes]:
        yield tensor.values
        rows, width = slice_shape(tensor)
        for name in tensor.sources:
            stored, thresholds = self._stored[name], PCG64(list(name.encode()))
            for values in stored.slices(rows, width):
                if tensor.head_rows:
                    halves = values.reshape(-1, 2, tensor.head_rows // 2, width)
                    values = halves.swapaxes(1, 2).reshape(-1, width)
                # A block's scale is an fp16 number too.
                limit = {Type.F16: 65504, Type.Q8_0: 65504 * 127}.get(kind, 3e38)
                if not (largest := np.abs(values).max()) <= limit:
                    raise InputError(
                        f'{stored.path}: tensor "{name}" has a value of {largest}, which '
                        f"{kind.name.lower()} weights cannot have"
                    )
                if (lost := _LOST_BITS.get(kind)) and kind.name != stored.dtype:
                    # Unbiased, as in a merge: the nearest value would undo a short run in fp32.
                    bits = thresholds.random_raw(values.shape).astype("<u4") & lost
                    values = ((values.view("<u4") + bits) & (0xFFFFFFFF - lost)).view("<f4")
                if kind == Type.BF16:
                    yield values.view("<u2")[:, 1::2].tobytes()
                else:
                    yield gguf.quantize(values, kind).tobytes()


def _checked(name: str, stored: _Stored, shape: tuple[int, ...]) -> _Stored:
    where = f'{stored.path}: tensor "{name}"'
    if stored.dtype not in _STORED:
        raise InputError(f"{where} has type {stored.dtype}\n  Supported: {', '.join(_STORED)}.")
    if stored.shape != shape:
        raise InputError(
            f"{where} has shape {list(stored.shape)}, but config.json implies {list(shape)}"
        )
    if stored.end - stored.start != math.prod(shape) * np.dtype(_STORED[stored.dtype]).itemsize:
        raise InputError(f"{where} has other bytes than its shape implies")
    return stored
