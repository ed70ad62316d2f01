"""What earlier versions stored still opens, and is what docs/run-folder.md says.

The archives in stored/ are never rewritten. Each holds a tiny model with random weights, random
token rows, and a finished run of four steps for each format, with its checkpoint of step 3.
That of version 2 has one run instead, of DPO in rounds with an adapter.
"""

import json
import shutil

import headrace
import numpy as np
import pytest
import torch
from helpers.support import STORED, read_rows
from safetensors.torch import load_file
from xxhash import xxh3_64_hexdigest

RECIPE = {"steps": 4, "batch_tokens": 100, "lr": 1e-3, "schedule": "constant", "save_every": 3}
FORMATS = [("bf16", "adamw"), ("bf16", "adamw-bf16"), ("bf16", "adamw-8bit"), ("fp32", "adamw")]
each_format = pytest.mark.parametrize(("precision", "optimizer"), FORMATS)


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


def read_checkpoint(folder):
    text, data = (folder / "checkpoint.json").read_bytes(), (folder / "tensors.bin").read_bytes()
    assert xxh3_64_hexdigest(text) == (folder / "checkpoint.sum").read_text()
    manifest, tensors = json.loads(text), {}
    for name, checksum in manifest["files"].items():
        assert xxh3_64_hexdigest((folder / "files" / name).read_bytes()) == checksum
    for parameter in manifest["parameters"]:
        start, left = parameter["offset"], np.prod(parameter["shape"])
        for checksum in parameter["checksums"]:
            record, count = Record(data, start), min(left, manifest["slice_values"])
            values = read_slice(record, count, manifest["precision"], manifest["optimizer"])
            assert xxh3_64_hexdigest(data[start : record.end]) == checksum
            tensors.setdefault(parameter["name"], []).append(values)
            start, left = record.end, left - count
    return {name: np.concatenate(slices, axis=1) for name, slices in tensors.items()}


def weights_in(folder):
    tensors = load_file(next(folder.glob("*model.safetensors")))
    return {name: tensor.float().flatten().numpy() for name, tensor in tensors.items()}


@each_format
def test_the_documented_state_is_that_of_torchs_adamw(
    precision, optimizer, tiny, token_rows, tmp_path
):
    options = {"precision": precision, "optimizer": optimizer, "lr": 1e-3, "clip": 0}
    headrace.train(tiny, token_rows, out=tmp_path / "run", steps=1, save_every=1, **options)
    stored = read_checkpoint(tmp_path / "run" / "checkpoints" / "step-00000001")
    source, exported = weights_in(tiny), weights_in(tmp_path / "run" / "model")
    assert stored.keys() == exported.keys()
    norm = np.sqrt(sum(np.square(10 * first).sum() for _, _, first, _ in stored.values()))
    assert norm == pytest.approx(read_rows(tmp_path / "run/metrics.jsonl")[0]["grad_norm"], 0.01)
    tolerance = {"adamw": 1e-4, "adamw-bf16": 0.03, "adamw-8bit": 0.45}[optimizer]
    for name, (weights, masters, first, second) in stored.items():
        assert np.array_equal(weights, exported[name])
        parameter = torch.tensor(source[name], requires_grad=True)
        parameter.grad = torch.tensor(10 * first)
        adamw = torch.optim.AdamW([parameter], lr=1e-3, weight_decay=0)
        adamw.step()
        expected = adamw.state[parameter]["exp_avg_sq"].numpy()
        np.testing.assert_allclose(second, expected, tolerance, 1e-8 * expected.max())
        if optimizer == "adamw":
            np.testing.assert_allclose(masters, parameter.detach().numpy(), 0, 2e-7)


ROUNDS = {"lora": 3, "lora_tokens": [5], "objective": "dpo", "eval_data": "data.jsonl"}
ROUNDS |= {"keep_if_better": True, "round_examples": 1, "min_gain": -1}
FIRST = [(1, "-".join(pair), {"precision": pair[0], "optimizer": pair[1]}) for pair in FORMATS]


@pytest.mark.parametrize(("version", "name", "options"), [*FIRST, (2, "run", ROUNDS)])
def test_a_stored_run_exports_and_resumes(version, name, options, tmp_path, monkeypatch):
    stored = tmp_path
    archive = STORED / f"runs-v{version}.tar.xz"
    shutil.unpack_archive(archive, stored, filter="data")
    monkeypatch.chdir(stored)
    run = stored / name
    job = RECIPE | {"out": run} | options
    references = {path: path.read_bytes() for path in run.glob("references*")}
    summary = headrace.train(stored / "source", stored / "data.jsonl", **job)
    assert summary["seconds"] == json.loads((run / "result.json").read_text())["summary"]["seconds"]

    headrace.export(run, out=stored / "export")
    before, saved = (
        weights_in(stored / "export"),
        read_checkpoint(run / "checkpoints/step-00000003"),
    )
    assert all(np.array_equal(before[name], values[0]) for name, values in saved.items())

    # Another instruction set rounds differently, but lost state would change the whole update.
    then, lines = (
        weights_in((run / "model").rename(stored / "then")),
        read_rows(run / "metrics.jsonl"),
    )
    headrace.train(stored / "source", stored / "data.jsonl", **job)
    now, resumed = weights_in(run / "model"), read_rows(run / "metrics.jsonl")
    assert resumed[:3] == lines[:3]
    assert references == {path: path.read_bytes() for path in references}
    assert resumed[3]["loss"] == pytest.approx(lines[3]["loss"], 1e-3)

    def distance(other):
        return sum(np.abs(then[name] - other[name]).sum() for name in then)

    assert distance(now) < 0.05 * distance(before)
