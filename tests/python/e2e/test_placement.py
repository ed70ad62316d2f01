"""Placement and splitting never change the answer, and budgets hold."""

import json
import re

import pytest
from helpers.support import random_rows, result_of, run_cli, run_json, smallest_budget, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model

RECIPE = ["--steps", 3, "--batch-tokens", 1200, "--micro-batch-tokens", 400, "--lr", 1e-3]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Large enough that the smallest budget puts most of it on disk."""
    folder = tmp_path_factory.mktemp("job")
    sizes = {"hidden_size": 264, "intermediate_size": 700, "num_hidden_layers": 12}
    model = save_tiny_model(FAMILIES["llama"], folder / "model", vocab_size=5000, **sizes)
    return ["train", model, write_rows(folder / "data.jsonl", random_rows(40, 300)), *RECIPE]


def outcome(job, out, *flags):
    """The run's plan, and all that must not depend on it."""
    run_json(*job, "--out", out, *flags)
    return json.loads((out / "plan.json").read_text()), result_of(out)


@pytest.fixture(scope="module")
def resident(job, tmp_path_factory):
    plan, result = outcome(job, tmp_path_factory.mktemp("run"))
    assert plan["disk_bytes"] == plan["recomputed_blocks"] == 0
    return result


@pytest.mark.parametrize("activations", ["spill", "recompute"])
def test_the_disk_gives_the_same_bits_as_ram(activations, job, resident, tmp_path):
    flags = ["--activations", activations]
    budget = smallest_budget(*job, "--out", tmp_path, *flags) + 40
    plan, result = outcome(job, tmp_path, "--ram", f"{budget}MiB", *flags)
    assert plan["placement"]["optimizer"]["disk_bytes"] > 0
    assert (plan["recomputed_blocks"] > 0) == (activations == "recompute")
    assert result == resident


def test_the_simulated_device_gives_the_same_bits_as_the_cpu(job, resident, tmp_path):
    plan, result = outcome(job, tmp_path, "--device", "simulated", "--vram", "64MiB")
    assert 0 < plan["vram_bytes"] <= 64 * 2**20
    assert result == resident


def test_the_number_of_threads_changes_no_bit(job, resident, tmp_path):
    assert outcome(job, tmp_path, "--threads", 3)[1] == resident


def test_the_smallest_budget_that_a_refusal_names_holds(job, tmp_path):
    budget = smallest_budget(*job, "--out", tmp_path)
    summary = json.loads(run_cli(*job, "--out", tmp_path, "--ram", f"{budget}MiB", "--json").stdout)
    assert 0.7 * budget * 2**20 < summary["peak_ram_bytes"] <= budget * 2**20
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "data.json",
        "metrics.jsonl",
        "model",
        "plan.json",
        "result.json",
    ]


def test_memory_does_not_grow_with_the_data_file(tiny, tmp_path):
    def peak(copies):
        data = write_rows(tmp_path / "data.jsonl", random_rows(100, 250) * copies)
        out = tmp_path / f"run{copies}"
        result = run_cli("train", tiny, data, "--out", out, "--steps", 1, "--json")
        return json.loads(result.stdout)["peak_ram_bytes"]

    # The larger file's ids and labels alone take 30 MB.
    assert peak(300) < peak(1) + 8 * 2**20


def test_a_huge_row_is_read_within_the_budget_that_its_refusal_names(tiny, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"input_ids": [1, 2] * 2_700_000}])
    job = ["train", tiny, data, "--out", tmp_path / "run", "--json"]
    refusal = run_cli(*job, "--ram", "250MiB").stderr
    budget = int(re.search(r"data.jsonl:1: a row of .*\n.*--ram (\d+)MiB", refusal)[1])
    peak = json.loads(run_cli(*job, "--ram", f"{budget}MiB").stdout)["peak_ram_bytes"]
    assert 250 * 2**20 < peak <= budget * 2**20
