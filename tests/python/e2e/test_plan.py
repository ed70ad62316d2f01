"""`headrace plan`"""

import json

import headrace
import pytest
from helpers.support import random_rows, read_rows, run_cli, run_json, write_rows

GIB = 2**30
RATES = {"product_flops": 1e12, "attention_flops": 5e11, "values_per_second": 2e10}
MACHINE = {
    "device": {"bf16": RATES, "fp32": RATES},
    "host": {"memory": "64GiB", "threads": 16, "bytes_per_second": 4e10},
    "disk": {"size": "2TB", "read_bytes_per_second": 4e8, "write_bytes_per_second": 3e8},
}


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


@pytest.fixture
def config(tmp_path):
    """Of a billion parameters."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 14}
    rest = {"model_type": "llama", "vocab_size": 32000, "num_attention_heads": 32}
    return write_json(tmp_path / "config.json", sizes | rest)


@pytest.fixture
def machine(tmp_path):
    return write_json(tmp_path / "machine.json", MACHINE)


def test_a_config_alone_gives_bytes_by_purpose_that_add_up(config, machine):
    plan = run_json("plan", config, "--hardware", machine, "--ram", "2GiB", "--batch-tokens", 4096)
    for tier in ("ram_bytes", "vram_bytes", "disk_bytes"):
        assert plan[tier] == sum(sizes[tier] for sizes in plan["placement"].values())
    for purpose, per_weight in (("weights", 2), ("optimizer", 10)):
        held = sum(plan["placement"][purpose].values())
        assert held == pytest.approx(per_weight * plan["parameters"], rel=0.001)
    assert plan["checkpoint_bytes"] == pytest.approx(12 * plan["parameters"], rel=0.001)
    assert plan["ram_bytes"] <= 2 * GIB
    assert plan["limited_by"] == "disk"


def test_following_the_advice_gives_what_it_promised(config, machine):
    words = ["plan", config, "--hardware", machine, "--ram", "2GiB", "--batch-tokens", 2048]
    before = run_json(*words)
    after = run_json(*words, *before["advice"]["change"].split())
    gain = after["tokens_per_second"] / before["tokens_per_second"]
    assert gain == pytest.approx(before["advice"]["speed_up"], rel=0.06)
    assert gain > 1.3


def test_the_sweep_names_the_least_memory_that_costs_no_speed(config, machine):
    job = {"hardware": machine, "batch_tokens": 4096}
    whole = headrace.plan(config, sweep=True, **job)
    least, points = whole["sweep"]["least_ram_bytes"], whole["sweep"]["points"]
    assert points[0]["share_of_best"] < 0.5 < 0.99 < points[-1]["share_of_best"]
    assert least < 0.9 * whole["ram_bytes"]

    def slowdown(ram):
        return headrace.plan(config, ram=int(ram), **job)["step_seconds"] / whole["step_seconds"]

    assert slowdown(least) < 1.012
    assert slowdown(0.8 * least) > 1.012


def test_a_file_of_remote_memory_alone_adds_a_tier_to_this_machine(config, tmp_path):
    remote = {"memory": "1TB", "bytes_per_second": 1e11, "latency_seconds": 1e-6}
    path = write_json(tmp_path / "remote.json", {"remote": remote})
    plan = headrace.plan(config, hardware=path, ram="2GiB", batch_tokens=256)
    assert plan["remote_bytes"] > 10 * GIB
    assert plan["hardware"]["origin"] == "a file, and probes"


def test_with_data_it_gives_totals_and_warns_of_wear(config, machine, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"input_ids": [1] * 512}] * 16)
    job = {"hardware": machine, "ram": "2GiB", "batch_tokens": 2048}
    short, long = (headrace.plan(config, data, epochs=epochs, **job) for epochs in (1, 1000))
    assert (short["updates"], long["updates"]) == (4, 4000)
    assert long["hours"] == pytest.approx(4000 * long["step_seconds"] / 3600)
    assert 1 < long["terabytes_written"] * 1e12 / (4000 * long["step_written_bytes"]) < 1.1
    assert short["warnings"] == []
    assert "heavy SSD wear" in long["warnings"][0]


def test_train_executes_the_plan_that_plan_prints(tiny, token_rows, tmp_path):
    words = [tiny, token_rows, "--out", tmp_path / "run", "--epochs", 3]
    planned = run_json("plan", *words)
    said = run_cli("train", *words).stderr
    executed = json.loads((tmp_path / "run" / "plan.json").read_text())
    assert executed.keys() == planned.keys()
    for key in ("updates", "batch_tokens", "step_seconds", "block_activations"):
        assert executed[key] == planned[key]
    assert len(read_rows(tmp_path / "run" / "metrics.jsonl")) == planned["updates"]
    assert "the plan chose --batch-tokens 4096" in said
    assert "TB written" in said


def test_a_resume_keeps_the_batch_of_its_checkpoint(tiny, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", random_rows(200))
    run = tmp_path / "run"
    headrace.train(tiny, data, out=run, steps=3, save_every=2, batch_tokens=300)
    (run / "model").rename(tmp_path / "first")
    assert headrace.train(tiny, data, out=run, steps=3)["batch_tokens"] == 300


def test_rates_are_probed_once(config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert ["probing" in run_cli("plan", config).stderr for _ in range(2)] == [True, False]
    min((tmp_path / "cache").rglob("*.json")).write_text("{")
    again = run_cli("plan", config)
    assert (again.returncode, "probing" in again.stderr) == (0, True)


@pytest.mark.parametrize("name", ["rtx4090", "h100", "gh200"])
def test_shipped_profiles_are_marked_as_data_sheets(name, config):
    result = run_cli("plan", config, "--hardware", name, "--vram", "4GiB")
    assert "data sheets, not measured" in result.stdout
    assert "VRAM" in result.stdout
    assert 0 < headrace.plan(config, hardware=name, vram="4GiB")["vram_bytes"] <= 4 * GIB


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dsk": {}}, '"dsk" is {}\n  That key is not known'),
        ({"version": 2}, '"version" is 2'),
        ({"host": {"memory": "8GiB", "threads": 4}}, '"host.bytes_per_second" is missing'),
        ({"remote": {"memory": "lots", "bytes_per_second": 1e9}}, '"remote.memory" is "lots"'),
        ({"remote": {"memory": "1TB", "bytes_per_second": 0}}, '"remote.bytes_per_second" is 0'),
    ],
)
def test_a_bad_hardware_file_is_refused_by_key(changes, cause, config, tmp_path):
    with pytest.raises(headrace.InputError) as refusal:
        headrace.plan(config, hardware=write_json(tmp_path / "h.json", MACHINE | changes))
    assert f"h.json: {cause}" in str(refusal.value)
