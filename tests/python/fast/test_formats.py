"""What earlier versions stored still opens, and is what docs/run-folder.md says.

The archives in stored/ are never rewritten. Each holds a tiny model with random weights, random
token rows, and a finished run of four steps for each format, with its checkpoint of step 3.
That of version 2 has one run instead, of DPO in rounds with an adapter. That of version 3 has one
of an image encoder and its projector, in front of a frozen model.
"""

import json
import shutil

import headrace
import numpy as np
import pytest
import torch
from helpers.checkpoints import read_checkpoint
from helpers.support import STORED, read_rows
from safetensors.torch import load_file
from xxhash import xxh3_64_hexdigest

RECIPE = {"steps": 4, "batch_tokens": 100, "lr": 1e-3, "schedule": "constant", "save_every": 3}
FORMATS = [("bf16", "adamw"), ("bf16", "adamw-bf16"), ("bf16", "adamw-8bit"), ("fp32", "adamw")]
each_format = pytest.mark.parametrize(("precision", "optimizer"), FORMATS)


def weights_in(folder):
    tensors = load_file(next(folder.glob("*model.safetensors")))
    return {name: tensor.float().flatten().numpy() for name, tensor in tensors.items()}


@each_format
def test_the_documented_state_is_that_of_torchs_adamw(
    precision, optimizer, tiny, token_rows, tmp_path
):
    options = {"precision": precision, "optimizer": optimizer, "lr": 1e-3, "clip": 0}
    headrace.train(tiny, token_rows, out=tmp_path / "run", steps=1, save_every=1, **options)
    stored = read_checkpoint(tmp_path / "run" / "checkpoints" / "step-00000001", xxh3_64_hexdigest)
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
SEEING = {"tune": "projector,encoder"}
FIRST = [(1, "-".join(pair), {"precision": pair[0], "optimizer": pair[1]}) for pair in FORMATS]


@pytest.mark.parametrize(
    ("version", "name", "options"), [*FIRST, (2, "run", ROUNDS), (3, "run", SEEING)]
)
def test_a_stored_run_exports_and_resumes(version, name, options, tmp_path, monkeypatch):
    stored = tmp_path
    archive = STORED / f"runs-v{version}.tar.xz"
    shutil.unpack_archive(archive, stored, filter="data")
    monkeypatch.chdir(stored)
    run = stored / name
    if version == 3:  # It names the frozen model's folder, which was then elsewhere.
        manifest = run / "checkpoints/step-00000003/checkpoint.json"
        manifest.write_text(manifest.read_text().replace("/srv/stored", str(stored)))
        manifest.with_suffix(".sum").write_text(xxh3_64_hexdigest(manifest.read_bytes()))
    job = RECIPE | {"out": run} | options
    references = {path: path.read_bytes() for path in run.glob("references*")}
    summary = headrace.train(stored / "source", stored / "data.jsonl", **job)
    assert summary["seconds"] == json.loads((run / "result.json").read_text())["summary"]["seconds"]

    headrace.export(run, out=stored / "export")
    before, saved = (
        weights_in(stored / "export"),
        read_checkpoint(run / "checkpoints/step-00000003", xxh3_64_hexdigest),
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
