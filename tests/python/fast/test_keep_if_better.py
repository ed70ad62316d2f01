"""Rounds that do not help are undone exactly."""

import shutil
import signal
from pathlib import Path

import headrace
import pytest
from helpers.steps import column
from helpers.support import (
    read_rows,
    result_of,
    run_json,
    running,
    steps_done,
    wait_until,
    write_rows,
)

ROUND = 4
RECIPE = {"lr": 3e-3, "schedule": "constant", "batch_tokens": 20, "no_shuffle": True}


def counting(first):
    return [{"input_ids": list(range(start, start + 20))} for start in range(first, first + ROUND)]


@pytest.fixture
def files(tmp_path):
    good, better = counting(0), counting(4)
    bad = [row | {"labels": [200] * 20} for row in counting(2)]
    return {
        "held": write_rows(tmp_path / "held.jsonl", counting(2)),
        "mixed": write_rows(tmp_path / "mixed.jsonl", bad + good + bad + bad + better + bad),
        "good": write_rows(tmp_path / "good.jsonl", good + better),
    }


@pytest.mark.parametrize(
    "options", [{}, {"lora": 8, "lora_dropout": 0.1}, {"optimizer": "adamw-8bit", "save_every": 1}]
)
def test_the_result_is_that_of_the_kept_rounds_alone(options, tiny, files, tmp_path):
    options = RECIPE | options | {"eval_data": files["held"]}
    rounds = {"keep_if_better": True, "round_examples": ROUND, "min_gain": 0.25}
    summary = headrace.train(tiny, files["mixed"], out=tmp_path / "a", **options, **rounds)
    plain = headrace.train(tiny, files["good"], out=tmp_path / "b", **options)
    ends = [line for line in read_rows(tmp_path / "a" / "metrics.jsonl") if "kept" in line]
    assert column(ends, "step") == [4, 8, 12, 16, 20, 24]
    assert column(ends, "kept") == [False, True, False, False, True, False], column(ends, "gain")
    assert (summary["rounds"], summary["kept_rounds"], summary["skipped_steps"]) == (6, 2, 0)
    assert summary["eval_loss"] == plain["eval_loss"]
    ours, theirs = (next((tmp_path / run / "model").glob("*.safetensors")) for run in "ab")
    assert ours.read_bytes() == theirs.read_bytes()


def test_with_no_round_kept_the_model_is_the_source(tiny, files, tmp_path):
    options = {"eval_data": files["held"], "precision": "fp32", "keep_if_better": True}
    summary = headrace.train(tiny, files["good"], out=tmp_path / "a", min_gain=99, **options)
    assert (summary["kept_rounds"], summary["eval_loss"]) == (0, summary["eval_loss_before"])
    headrace.train(tiny, files["good"], out=tmp_path / "b", lr=0, precision="fp32")
    assert result_of(tmp_path / "a")[1] == result_of(tmp_path / "b")[1]
    with pytest.raises(headrace.InputError, match="--keep-if-better needs --eval-data"):
        headrace.train(tiny, files["good"], out=tmp_path / "c", keep_if_better=True)


@pytest.mark.parametrize("options", [{}, {"lora": 4}, {"optimizer": "adamw-8bit"}])
def test_undone_rounds_are_not_repeated_by_a_resume(options, tiny, files, tmp_path):
    options = RECIPE | options | {"eval_data": files["held"], "keep_if_better": True}
    options |= {"round_examples": ROUND, "min_gain": 0.25, "save_every": 4, "keep_checkpoints": 9}
    headrace.train(tiny, files["mixed"], out=tmp_path / "a", **options)
    first = Path("checkpoints", "step-00000004")
    shutil.copytree(tmp_path / "a" / first, tmp_path / "b" / first)
    headrace.train(tiny, files["mixed"], out=tmp_path / "b", **options)
    assert read_rows(tmp_path / "b" / "metrics.jsonl")[0]["step"] == 5
    ours, theirs = (next((tmp_path / run / "model").glob("*.safetensors")) for run in "ab")
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_round_that_diverges_is_undone(tiny, files, tmp_path):
    options = RECIPE | {"lora": 4, "lora_alpha": 10**6, "lr": 10, "clip": 0, "epochs": 2}
    options |= {"eval_data": files["held"], "keep_if_better": True}
    summary = headrace.train(tiny, files["mixed"], out=tmp_path / "run", **options)
    assert summary["skipped_steps"] > 20
    assert (summary["rounds"], summary["kept_rounds"]) == (2, 0)


def test_a_run_that_is_stopped_or_killed_goes_on_to_the_same_result(tiny, files, tmp_path):
    job = ["train", tiny, files["mixed"], "--eval-data", files["held"], "--keep-if-better"]
    job += ["--round-examples", 3, "--batch-tokens", 20, "--epochs", 12, "--lr", 1e-3]
    job += ["--save-every", 10]
    summary = run_json(*job, "--out", tmp_path / "whole")
    assert 0 < summary["kept_rounds"] < summary["rounds"]
    run = tmp_path / "run"
    for steps, how in ((30, signal.SIGINT), (90, signal.SIGKILL), (150, signal.SIGTERM)):
        with running(*job, "--out", run) as process:
            wait_until(lambda steps=steps: steps_done(run) >= steps, process)
            process.send_signal(how)
            assert process.wait() != 0
    assert run_json(*job, "--out", run)["kept_rounds"] == summary["kept_rounds"]
    assert result_of(run) == result_of(tmp_path / "whole")
