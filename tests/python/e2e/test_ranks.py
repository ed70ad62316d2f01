"""Training in several ranks, against one."""

import json
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import headrace
import pytest
import torch
from helpers.ranks import environments, forked_commands, rank_processes, torchrun, train_all
from helpers.steps import column
from helpers.support import (
    random_pairs,
    random_rows,
    read_rows,
    result_of,
    running,
    smallest_budget,
    steps_done,
    wait_until,
    write_rows,
)
from helpers.tiny_models import FAMILIES, save_tiny_model, with_tokenizer
from safetensors.torch import load_file

RECIPE = {
    "steps": 5,
    "batch_tokens": 230,
    "lr": 1e-3,
    "precision": "fp32",
    "micro_batch_tokens": 50,
}
RECIPE |= {"weight_decay": 0.1, "save_every": 0}
WIDE = {
    "wide": ("llama", {"intermediate_size": 40001, "num_hidden_layers": 1}),  # Three slices each.
    "wide-experts": ("mixtral-v4", {"intermediate_size": 4001}),
}
SEQUENCE, EXPERTS = {"sequence_parallel": True}, {"expert_parallel": True}
LORA = {"lora": 4, "lora_tokens": [3, 150, 210]}
# The family, what holds for one rank too, and how it is spread. True stands for all ranks.
JOBS = {
    "sharded": ("llama", {"eval_data": True}, {}),
    "slices": ("wide", {"steps": 2, "batch_tokens": 100}, {}),
    "fewer-examples-than-ranks": ("llama-biases", {"batch_tokens": 40}, {}),
    "on-a-device": ("qwen3", {}, {"device": "simulated"} | SEQUENCE),
    "sequence": ("mistral-window", {"eval_data": True}, SEQUENCE),
    "sequence-uneven-heads": ("gpt2", {}, SEQUENCE),
    "sequence-recomputed": ("qwen2-windows", {}, {"activations": "recompute"} | SEQUENCE),
    "sharded-experts": ("mixtral-v4", {}, {}),
    "experts": ("qwen3-moe-mixed-stacks", {"eval_data": True}, EXPERTS),
    "experts-idle-rank": ("qwen3-moe", {"batch_tokens": 40}, EXPERTS | {"device": "simulated"}),
    "experts-and-sequence": ("gpt-oss", {}, EXPERTS | SEQUENCE),
    "shared-experts": ("qwen3.5-moe", {"steps": 2}, EXPERTS),
    "bypasses": ("gemma4-small", {}, SEQUENCE),
    "lora": ("llama", LORA, SEQUENCE),
    "lora-experts": ("mixtral-v4", {"lora": 4}, EXPERTS),
    "dpo": ("llama", {"objective": "dpo", "eval_data": True}, {}),
    "dpo-sequence": ("llama", {"objective": "dpo"}, SEQUENCE),
    "rounds": (
        "llama",
        {"keep_if_better": True, "round_examples": 9, "eval_data": True, "lr": 0.01},
        {},
    ),
}


def tensors_of(folder):
    return {
        k: v.float() for path in folder.glob("*.safetensors") for k, v in load_file(path).items()
    }


def assert_same_run(run, expected):
    ours, theirs = read_rows(run / "metrics.jsonl"), read_rows(expected / "metrics.jsonl")
    for key in ("tokens", "labels", "kept"):
        assert [line.get(key) for line in ours] == [line.get(key) for line in theirs]
    for key in ("loss", "grad_norm"):
        assert column(ours, key) == pytest.approx(column(theirs, key), rel=2e-4), run
    assert ours[-1].get("eval_loss", 0) == pytest.approx(theirs[-1].get("eval_loss", 0), rel=2e-4)
    weights, wanted = tensors_of(run / "model"), tensors_of(expected / "model")
    assert weights.keys() == wanted.keys()
    # Each weight moves by about the learning rate in each step. Where a gradient is nothing but
    # rounding, as that of a key's bias is, Adam follows the rounding.
    for key in wanted.keys() - {
        key for key in wanted if key.endswith(("k_proj.bias", "c_attn.bias"))
    }:
        assert (weights[key] - wanted[key]).square().mean().sqrt() < 1e-5, key


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Makes the arguments of a job."""
    folder = tmp_path_factory.mktemp("inputs")
    # A step of one label, on the first token, would have only rounding for a gradient of q and k.
    rows = [row for row in random_rows(32) if len(row["input_ids"]) > 4]
    rows = write_rows(folder / "rows.jsonl", rows)
    pairs = write_rows(folder / "pairs.jsonl", random_pairs(11))

    def arguments(family, own):
        model = folder / family
        if not model.exists():
            name, sizes = WIDE.get(family, (family, {}))
            save_tiny_model(FAMILIES[name], model, **sizes)
            with_tokenizer(model)
        data = pairs if own.get("objective") else rows
        return (
            RECIPE
            | own
            | {"model": model, "data": data, "eval_data": own.get("eval_data") and data}
        )

    return arguments


def check_jobs(count, sequence, names, inputs, folder):
    jobs = []
    for name in names:
        family, own, spread = JOBS[name]
        headrace.train(**inputs(family, own), out=folder / name)
        spread = spread | {"sequence_parallel": sequence if "sequence_parallel" in spread else 1}
        jobs.append(inputs(family, own) | spread | {"out": folder / f"{name}-{count}"})
    train_all(count, jobs)
    for name in names:
        assert_same_run(folder / f"{name}-{count}", folder / name)


def check_shares(count, folder):
    first_step = read_rows(folder / f"sharded-{count}" / "metrics.jsonl")[0]
    assert len({rank["tokens"] for rank in first_step["ranks"]}) > 1
    plans = [
        json.loads((folder / run / "plan.json").read_text())
        for run in ("slices", f"slices-{count}")
    ]
    for purpose in ("weights", "gradients", "optimizer"):
        alone, shared = (sum(plan["placement"][purpose].values()) for plan in plans)
        assert shared / alone == pytest.approx(1 / count, abs=0.11)  # That is less than one slice.


@pytest.mark.any_device
def test_two_ranks_match_one_with_every_kind_of_parallelism(inputs, tmp_path):
    if os.environ["HEADRACE_DEVICE"].startswith("cuda") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_jobs(2, 2, JOBS, inputs, tmp_path)
    check_shares(2, tmp_path)


def test_three_ranks_do_too(inputs, tmp_path):
    names = [
        "sharded",
        "slices",
        "fewer-examples-than-ranks",
        "sequence",
        "experts",
        "experts-and-sequence",
    ]
    check_jobs(3, 3, names, inputs, tmp_path)
    check_shares(3, tmp_path)


def test_two_pairs_that_split_sequences_do_too(inputs, tmp_path):
    check_jobs(4, 2, ["experts-and-sequence", "dpo-sequence"], inputs, tmp_path)


def rewound(run, copy, step):
    """A copy as it was after that step's checkpoint."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("model", "result.json"))
    for checkpoint in (copy / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    return copy


def test_a_checkpoint_resumes_on_any_number_of_ranks_and_damage_falls_back(inputs, tmp_path):
    saving = {"steps": 3, "save_every": 1, "keep_checkpoints": 3}
    kinds = {
        "slices": (inputs("wide", saving | {"batch_tokens": 100}), {}),
        "experts": (inputs("mixtral-v4", saving), EXPERTS),
    }
    lean = inputs(
        "wide", saving | {"precision": "bf16", "optimizer": "adamw-8bit", "batch_tokens": 100}
    )
    jobs = []
    for name, (job, spread) in kinds.items():
        headrace.train(**job, out=tmp_path / name)
        jobs.append(job | spread | {"out": rewound(tmp_path / name, tmp_path / f"{name}-3", 1)})
    train_all(3, [*jobs, lean | {"out": tmp_path / "lean"}])

    jobs = []
    for name, (job, _) in kinds.items():
        assert_same_run(tmp_path / f"{name}-3", tmp_path / name)
        headrace.train(**job, out=rewound(tmp_path / f"{name}-3", tmp_path / f"{name}-1", 2))
        assert_same_run(tmp_path / f"{name}-1", tmp_path / name)
        jobs.append(job | {"out": rewound(tmp_path / f"{name}-3", tmp_path / f"{name}-2", 3)})
    # Only one of the ranks reads this byte.
    with (tmp_path / "slices-2/checkpoints/step-00000003/tensors.bin").open("r+b") as file:
        file.seek(20_000_000)
        file.write(b"damage")
    log = train_all(2, jobs)
    assert "The checkpoint before it is used instead" in log
    assert "the number of ranks was 3 and is 2" in log
    for name in kinds:
        assert_same_run(tmp_path / f"{name}-2", tmp_path / name)
    # Each slice's rounding is its own, so the last checkpoint is the exported model to the bit.
    headrace.train(**lean, out=rewound(tmp_path / "lean", tmp_path / "lean-1", 3))
    assert result_of(tmp_path / "lean-1") == result_of(tmp_path / "lean")


def flags_of(job):
    words = ["train", job["model"], job["data"]]
    for key, value in job.items():
        if key not in ("model", "data") and value is not None:
            words += [f"--{key.replace('_', '-')}", *([] if value is True else [value])]
    return words


def test_a_rank_that_is_killed_again_and_again_is_named_and_changes_no_bit(inputs, tmp_path):
    job = inputs("llama", {"steps": 40, "save_every": 3, "precision": "bf16"})
    train_all(2, [job | {"out": tmp_path / "unbroken"}])
    run = tmp_path / "run"
    with torchrun(
        2, "-m", "headrace", *flags_of(job | {"out": run}), "--json", restarts=2
    ) as launcher:
        steps = 4
        for _ in range(2):
            wait_until(lambda steps=steps: steps_done(run) >= steps, launcher)
            os.kill(rank_processes(launcher)[1], signal.SIGKILL)
            # Rank 0 may yet finish a step, so only the next attempt gets further.
            steps = steps_done(run) + 3
        output, log = launcher.communicate(timeout=120)
    assert launcher.returncode == 0, log
    assert json.loads(output)["steps"] == 40
    assert result_of(run) == result_of(tmp_path / "unbroken")
    assert "resumed" in log
    assert f"warning     local rank 1 of {socket.gethostname()} has failed 2 times" in log


@pytest.mark.parametrize(
    ("family", "own"),
    [("wide", {"sequence_parallel": 2}), ("wide-experts", EXPERTS)],
    ids=["sequence", "experts"],
)
def test_the_smallest_budget_of_the_plan_holds_beside_a_rank_with_plenty(
    family, own, inputs, tmp_path
):
    job = inputs(family, {"steps": 2, "batch_tokens": 140, "micro_batch_tokens": None})
    headrace.train(**job, out=tmp_path / "alone")
    words = flags_of(job | own | {"out": tmp_path / "run"})
    least = smallest_budget("plan", *words[1:], "--ranks", 2)
    # They start afresh, as a fork would not count the libraries' pages that it has not touched.
    first, second = environments(2)
    with (
        running(*words, "--ram", f"{least}MiB", env=first) as tight,
        running(*words, env=second) as roomy,
    ):
        log = "".join(rank.communicate(timeout=120)[1] for rank in (tight, roomy))
    assert (tight.returncode, roomy.returncode) == (0, 0), log
    assert json.loads((tmp_path / "run/plan.json").read_text())["disk_bytes"] > 0
    assert read_rows(tmp_path / "run/metrics.jsonl")[-1]["peak_ram_bytes"] <= least * 2**20
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(
    ("frozen", "cause"),
    [(1, "rank 1 on {host} has"), (0, "rank 1 on {host}: torchrun's store on 127.0.0.1 has")],
    ids=["other", "with-the-store"],
)
def test_a_frozen_rank_ends_the_run_with_its_name(frozen, cause, inputs, tmp_path):
    words = flags_of(inputs("llama", {"steps": 10**5, "rank_timeout": 5, "out": tmp_path}))
    with forked_commands(words, words) as ranks:
        wait_until(lambda: steps_done(tmp_path) > 1, ranks[0])
        ranks[frozen].send_signal(signal.SIGSTOP)
        status, log = ranks[1 - frozen].finish()
    assert status == 1
    assert f"error: {cause.format(host=socket.gethostname())} not answered for 5 s" in log


def test_a_dead_rank_is_named_whenever_torchruns_sigterm_reaches_the_other(inputs, tmp_path):
    words = flags_of(inputs("llama", {"steps": 10**5, "out": tmp_path}))
    with forked_commands(words, words) as ranks:
        wait_until(lambda: steps_done(tmp_path) > 1, ranks[0])
        ranks[1].send_signal(signal.SIGKILL)
        ranks[1].finish()
        # Naming it takes over two seconds of silence.
        until = time.monotonic() + 1
        while time.monotonic() < until and ranks[0].poll() is None:
            ranks[0].send_signal(signal.SIGTERM)
            time.sleep(0.0002)
        status, log = ranks[0].finish()
    assert f"error: rank 1 on {socket.gethostname()} has died" in log
    assert status == 1


def test_a_signal_to_one_rank_saves_and_stops_all(inputs, tmp_path):
    words = flags_of(inputs("llama", {"steps": 10**5, "save_every": None, "out": tmp_path}))
    with forked_commands(words, words) as ranks:
        wait_until(lambda: steps_done(tmp_path) > 1, ranks[0])
        ranks[1].send_signal(signal.SIGTERM)
        statuses, logs = zip(*(rank.finish() for rank in ranks), strict=True)
    assert statuses == (130, 130)
    assert f"step {steps_done(tmp_path)} is saved" in logs[0]
    assert headrace.export(tmp_path, out=tmp_path / "exported")["step"] == steps_done(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lr": 0.5}, "this is not the run that rank 0 has:\n  --lr was 0.001"),
        ({"ram": "64MiB"}, "The smallest budget that works is --ram"),
        ({"out": "elsewhere"}, "--out must be on a file system that all hosts share"),
    ],
    ids=["options", "budget", "folder"],
)
def test_what_one_rank_refuses_is_reported_once_with_its_name(
    change, cause, inputs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    job = inputs("llama", {"out": "run"})
    with forked_commands(flags_of(job), flags_of(job | change)) as ranks:
        statuses, logs = zip(*(rank.finish() for rank in ranks), strict=True)
    assert statuses == (2, 2)
    log = "".join(logs)
    assert log.count("error: ") == log.count("error: rank 1 on ") == 1, log
    assert cause in log


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sequence_parallel": 2}, "Start several with torchrun"),
        ({"ranks": 3, "sequence_parallel": 2}, "does not divide the number of ranks, which is 3"),
        ({"ranks": 7, "sequence_parallel": 7}, "more than the model's 6 attention heads"),
        ({"ranks": 2, "expert_parallel": True}, "this model has no experts"),
    ],
)
def test_a_split_that_cannot_work_is_refused(options, cause, tiny):
    with pytest.raises(headrace.InputError, match=cause):
        headrace.plan(tiny, **options)


def test_the_plan_divides_the_state_and_sees_a_slow_network(shared, tmp_path):
    def plan(ranks, network=1e11):
        hardware = json.loads((Path(headrace.__file__).parent / "hardware/h100.json").read_text())
        path = tmp_path / "hardware.json"
        path.write_text(json.dumps(hardware | {"network": {"bytes_per_second": network}}))
        config = shared / "configs" / "qwen2.5_0.5b.json"
        return headrace.plan(config, hardware=path, ranks=ranks, batch_tokens=2**17)

    one, four = plan(1), plan(4)
    for purpose in ("weights", "gradients", "optimizer"):
        sizes = [sum(each["placement"][purpose].values()) for each in (one, four)]
        assert sizes[1] == pytest.approx(sizes[0] / 4, rel=0.06)
    assert 3.4 < four["tokens_per_second"] / one["tokens_per_second"] < 4.1
    assert plan(4, network=1e8)["limited_by"] == "network"
