"""DPO against TRL, and its reference."""

import json
import math
import shutil

import headrace
import pytest
import torch
from datasets import Dataset
from headrace.data.forms import Chat, understand
from helpers import reference
from helpers.adapters import load_adapter, save_adapter
from helpers.steps import column
from helpers.support import PAIR_TOKENS, random_pairs, read_rows, result_of, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model, with_tokenizer
from trl import DPOConfig, DPOTrainer

PAIRS_IN_A_STEP = 3
RECIPE = {"objective": "dpo", "beta": 0.3, "steps": 10, "lr": 1e-3, "no_shuffle": True}
RECIPE |= {"batch_tokens": PAIRS_IN_A_STEP * PAIR_TOKENS}
IN_TRL = {
    "loss": "loss",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "reward_margin": "rewards/margins",
    "reward_accuracy": "rewards/accuracies",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def as_ids(rows):
    def ids(row, key):
        return [*map(int, row[key].split()), *([] if key == "prompt" else [2])]

    return [{f"{key}_ids": ids(row, key) for key in row} for row in rows]


def train_in_trl(model, tokenizer, rows, folder, frozen):
    config = DPOConfig(
        folder,
        beta=RECIPE["beta"],
        learning_rate=RECIPE["lr"],
        max_steps=RECIPE["steps"],
        per_device_train_batch_size=PAIRS_IN_A_STEP,
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = DPOTrainer(
        model, frozen, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[: RECIPE["steps"]]


@pytest.mark.parametrize(("name", "adapts"), [("llama", False), ("qwen3", True), ("gpt2", False)])
def test_ten_fp32_steps_match_trl(name, adapts, tmp_path):
    source = save_tiny_model(FAMILIES[name], tmp_path / "source")
    tokenizer = with_tokenizer(source)
    rows = random_pairs(4 * PAIRS_IN_A_STEP)
    data = write_rows(tmp_path / "pairs.jsonl", as_ids(rows))
    # The reference includes the adapter that the run starts from, and its dropout is off.
    adapter = save_adapter(source, tmp_path / "sft", lora_dropout=0.3) if adapts else None
    options = {"precision": "fp32", "micro_batch_tokens": 70, "adapter": adapter}
    headrace.train(source, data, out=tmp_path / "run", **RECIPE, **options)
    actual = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert actual[0]["loss"] == pytest.approx(math.log(2), abs=1e-12)

    if adapts:
        config = json.loads((tmp_path / "run" / "model" / "adapter_config.json").read_text())
        assert config["lora_dropout"] == 0.3
        model, frozen = load_adapter(source, adapter, trainable=True), None
    else:
        model, frozen = reference.load(source), reference.load(source)
    expected = train_in_trl(model, tokenizer, rows, tmp_path / "trl", frozen)
    for ours, theirs in IN_TRL.items():
        assert column(actual, ours)[1:] == pytest.approx(column(expected, theirs)[1:], abs=2e-3), (
            ours
        )
    assert column(actual, "grad_norm") == pytest.approx(
        column(expected, "grad_norm"), rel=3e-3, abs=1e-4
    )
    assert actual[-1]["reward_margin"] > 1


@pytest.fixture
def job(tiny, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", as_ids(random_pairs(9)))
    held_out = write_rows(tmp_path / "held.jsonl", as_ids(random_pairs(4, seed=1)))
    options = RECIPE | {"no_shuffle": False, "steps": 5, "save_every": 2, "eval_data": held_out}
    return lambda out, **more: headrace.train(tiny, data, out=tmp_path / out, **options | more)


def test_in_bf16_the_first_losses_are_ln_2_and_rewards_are_logged(job, tmp_path):
    summary = job("run", lora=4)
    first = read_rows(tmp_path / "run" / "metrics.jsonl")[0]
    assert first["loss"] == summary["eval_loss_before"] == pytest.approx(math.log(2), abs=1e-12)
    assert (first["reward_chosen"], first["reward_rejected"]) == (0, 0)
    margin = summary["eval_reward_chosen"] - summary["eval_reward_rejected"]
    assert summary["eval_reward_margin"] == pytest.approx(margin)
    assert margin != 0


@pytest.mark.parametrize("fate", ["kept", "removed", "damaged"])
def test_a_resume_has_the_starting_models_reference(fate, job, tmp_path):
    job("whole")
    run = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints" / "step-00000004")
    references = run / "references.bin"
    before = references.read_bytes(), references.stat().st_mtime_ns
    if fate == "removed":
        references.unlink()
    elif fate == "damaged":
        references.write_bytes(before[0][:40] + bytes(16) + before[0][56:-3])
    job("resumed")
    assert result_of(run) == result_of(tmp_path / "whole")
    assert references.read_bytes() == before[0]
    assert (references.stat().st_mtime_ns == before[1]) == (fate == "kept")


def test_a_short_run_scores_only_the_pairs_that_it_takes(job, tmp_path):
    job("run", steps=1, no_shuffle=True)
    stored = (tmp_path / "run" / "references.bin").read_bytes()
    assert (stored[:16], len(stored)) == (b"headrace refs 1\n", 16 + 16 * 2 * PAIRS_IN_A_STEP)
    first = json.loads((tmp_path / "pairs.jsonl").read_text().splitlines()[0])
    ids = first["prompt_ids"] + first["chosen_ids"]
    labels = [-100] * len(first["prompt_ids"]) + first["chosen_ids"]
    with torch.no_grad():
        loss = reference.mean_loss(
            reference.load(tmp_path / "tiny"), [{"input_ids": ids, "labels": labels}]
        )
    value = torch.frombuffer(bytearray(stored[16:24]), dtype=torch.float64).item()
    assert value == pytest.approx(-loss * len(first["chosen_ids"]), rel=0.01)


def test_a_blank_system_cell_does_not_change_a_pairs_form():
    row = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    assert [type(understand(row | {"system": text}).chosen) for text in ("S", "")] == [Chat, Chat]
