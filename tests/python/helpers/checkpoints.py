"""A reader of checkpoints that follows docs/run-folder.md."""

import json

import numpy as np


def from_bits(bits):
    return bits.astype(np.uint32).view(np.float32)


class Record:
    """Takes arrays from the front of some bytes."""

    def __init__(self, data, start):
        self.data, self.start, self.end = data, start, start

    def take(self, dtype, count):
        values = np.frombuffer(self.data, dtype, count, self.end)
        self.end += values.nbytes
        return values.astype(np.int64)

    def floats(self, precision, count):
        wide = precision == "fp32"
        return from_bits(self.take("<u4", count) if wide else self.take("<u2", count) << 16)


def restore_masters(weights, low):
    mixed = np.arange(len(low), dtype=np.int32) * 0x2C1B3C6D
    threshold = ((mixed ^ (mixed >> 15)) * 0x297A2D39).view(np.uint32) >> 16
    return from_bits(weights.view(np.uint32) + ((threshold + low) & 0xFFFF) - threshold)


def read_slice(record, count, precision, optimizer):
    """Weights, masters, first and second moments."""
    masters = weights = record.floats(precision, count)
    if optimizer == "adamw-8bit":
        blocks = record.floats("fp32", 2 * -(-count // 256)).reshape(-1, 2)
        scales = blocks.repeat(256, axis=0)[:count]
        codes = record.take("u1", count)
        shares = from_bits(((codes & 127) + 1016 - 127) << 20) * ((codes & 127) > 0)
        first = scales[:, 0] * np.where(codes >= 128, -shares, shares)
        second = scales[:, 1] * from_bits((record.take("u1", count) + 1016 - 255) << 20)
    else:
        kind = "fp32" if optimizer == "adamw" else "bf16"
        first, second = record.floats(kind, count), record.floats(kind, count)
        if (precision, optimizer) == ("bf16", "adamw"):
            masters = restore_masters(weights, record.take("<u2", count))
    return np.stack([weights, masters, first, second])


def read_checkpoint(folder, checksum_of=None):
    """With XXH3 as `checksum_of`, it checks every checksum. A GPU's host may lack that library."""

    def check(data, checksum):
        assert checksum_of is None or checksum_of(data) == checksum

    text, data = (folder / "checkpoint.json").read_bytes(), (folder / "tensors.bin").read_bytes()
    check(text, (folder / "checkpoint.sum").read_text())
    manifest, tensors = json.loads(text), {}
    for name, checksum in manifest["files"].items():
        check((folder / "files" / name).read_bytes(), checksum)
    for parameter in manifest["parameters"]:
        start, left = parameter["offset"], np.prod(parameter["shape"])
        for checksum in parameter["checksums"]:
            record, count = Record(data, start), min(left, manifest["slice_values"])
            values = read_slice(record, count, manifest["precision"], manifest["optimizer"])
            check(data[start : record.end], checksum)
            tensors.setdefault(parameter["name"], []).append(values)
            start, left = record.end, left - count
    return {name: np.concatenate(slices, axis=1) for name, slices in tensors.items()}
