"""From the engine's tensors to a GGUF's tensors, a slice at a time."""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.random import PCG64

from headrace._engine import StoredTensor
from headrace.convert.gguf.layout import Layout, Tensor
from headrace.errors import InputError

_SLICE_VALUES = 2**18
_STORED = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LOST_BITS = {Type.BF16: 0xFFFF, Type.F16: 0x1FFF}  # Of an fp32 number.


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


def _read(stored: StoredTensor, rows: int, width: int) -> Iterator[Any]:
    """In fp32."""
    dtype = np.dtype(_STORED[stored.dtype])
    step = rows * width * dtype.itemsize
    for at in range(0, stored.size, step):
        values = np.frombuffer(stored.read(at, step), dtype).reshape(-1, width)
        if stored.dtype == "BF16":
            values = np.left_shift(values, 16, dtype="<u4").view("<f4")
        yield values.astype("<f4", copy=False)


def slices(tensor: Tensor, kind: Type, found: dict[str, StoredTensor]) -> Iterator[bytes]:
    yield tensor.values
    rows, width = slice_shape(tensor)
    for name in tensor.sources:
        stored, thresholds = found[name], PCG64(list(name.encode()))
        for values in _read(stored, rows, width):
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
