"""Every family against Transformers."""

import dataclasses
import json

import headrace
import pytest
import torch
from helpers import reference
from helpers.checkpoints import read_checkpoint
from helpers.rounding import BF16, assert_bf16_steps, score_errors
from helpers.steps import RECIPE, assert_same_steps, column, train_both
from helpers.support import VOCABULARY, call_cli, random_rows, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.any_device
def test_ten_fp32_steps_match_transformers(name, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source")
    actual, expected, trained = train_both(
        model, random_rows(30), tmp_path, RECIPE, precision="fp32", micro_batch_tokens=90
    )
    assert_same_steps(actual, expected)
    assert max(column(expected, "grad_norm")) > RECIPE["clip"]

    before = reference.load(model).state_dict()
    exported = reference.load(tmp_path / "run" / "model").state_dict()
    for key, wanted in trained.state_dict().items():
        error, moved = exported[key] - wanted, wanted - before[key]
        if key.endswith("c_attn.bias"):
            # A key's bias cancels in the softmax, so Adam turns only rounding noise into its steps.
            error = error.view(3, -1)[::2]
        assert error.norm() <= 2e-3 * moved.norm(), key


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule": "linear", "warmup": 0, "clip": 0},
        {"schedule": "constant", "warmup": 3, "weight_decay": 0.0, "clip": 0.05},
    ],
    ids=["linear-unclipped", "constant-clipped"],
)
@pytest.mark.any_device
def test_schedules_and_clipping_match_transformers(changes, tiny, tmp_path):
    actual, expected, _ = train_both(
        tiny, random_rows(30), tmp_path, RECIPE | changes, precision="fp32"
    )
    assert_same_steps(actual, expected)


# Those with a wider tolerance magnify any rounding, in Transformers too.
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        *((name, 2e-3) for name in ("llama-biases", "mistral-window", "qwen3", "qwen3-yarn")),
        *(("gpt2", 2e-3), ("gpt-oss", 2e-3), ("gemma3", 3e-3), ("qwen3.5", 6e-3)),
    ],
)
@pytest.mark.any_device
def test_bf16_follows_the_fp32_loss(name, tolerance, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source")
    rows = random_rows(30)
    actual, expected, _ = train_both(model, rows, tmp_path, RECIPE)
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), rel=tolerance)
    narrow = reference.load(model, torch.bfloat16)
    theirs = reference.train(reference.load(model), rows, **RECIPE, narrow=narrow)
    assert_bf16_steps(actual, expected, theirs)


def first_gradients(model, rows, tmp_path):
    """By Transformers' names. After one step, Adam's first moment is a tenth of the gradient."""
    run, data = tmp_path / "run", write_rows(tmp_path / "data.jsonl", rows)
    headrace.train(model, data, out=run, steps=1, save_every=1, clip=0, batch_tokens=1000)
    tensors = load_file(run / "model" / "model.safetensors")
    for name, (_, _, first, _) in read_checkpoint(run / "checkpoints" / "step-00000001").items():
        tensors[name] = torch.tensor(10 * first).view(tensors[name].shape)
    save_file(tensors, run / "model" / "model.safetensors", {"format": "pt"})
    return reference.load(run / "model").state_dict()


@pytest.mark.parametrize(
    "name", ["llama-biases", "qwen3-yarn", "gpt2", "gpt-oss", "gemma3", "qwen3.5", "gemma4-small"]
)
@pytest.mark.any_device
def test_every_bf16_gradient_is_about_as_exact_as_that_of_transformers(name, tmp_path):
    family = dataclasses.replace(FAMILIES[name], dtype=torch.bfloat16)
    model, rows = save_tiny_model(family, tmp_path / "source"), random_rows(12)
    ours = first_gradients(model, rows, tmp_path)
    exact, mixed = reference.load(model), reference.load(model)
    reference.mean_loss(exact, rows)
    reference.mixed_loss(mixed, reference.load(model, torch.bfloat16), rows)
    wanted = {key: own.grad for key, own in exact.named_parameters() if own.grad is not None}
    theirs = {
        key: (mixed.get_parameter(key).grad - own).norm() / own.norm()
        for key, own in wanted.items()
    }
    usual = torch.stack(list(theirs.values())).median()
    for key, own in wanted.items():
        # The error of a handful of values may be small by luck.
        allowed = 2 * (theirs[key] if own.numel() > 16 else max(theirs[key], usual))
        assert (ours[key] - own).norm() / own.norm() < allowed, key


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "gemma4-small"])
@pytest.mark.any_device
def test_bf16_strays_from_fp32_about_as_far_as_that_of_transformers(name, tmp_path):
    folder = save_tiny_model(FAMILIES[name], tmp_path / "source")
    ids = torch.randint(VOCABULARY, (250,), generator=torch.Generator().manual_seed(0))
    ours, theirs = score_errors(folder, folder, ids)
    assert ours.norm() < BF16 * theirs.norm()


@pytest.mark.parametrize("optimizer", ["adamw-bf16", "adamw-8bit"])
@pytest.mark.any_device
def test_lean_optimizers_follow_torch_adamw(optimizer, tiny, tmp_path):
    recipe = RECIPE | {"steps": 30, "lr": 3e-3}
    actual, expected, _ = train_both(tiny, random_rows(10), tmp_path, recipe, optimizer=optimizer)
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), rel=0.01)
    assert expected[-1]["loss"] < 0.7 * expected[0]["loss"]


@pytest.mark.any_device
def test_an_mlp_in_chunks_matches_transformers(tiny, tmp_path):
    options = {"precision": "fp32", "micro_batch_tokens": 11}
    assert_same_steps(*train_both(tiny, random_rows(30), tmp_path, RECIPE, **options)[:2])


@pytest.mark.any_device
def test_held_out_loss_is_that_of_the_source_and_of_the_export(tiny, token_rows, tmp_path):
    rows = random_rows(9, seed=1)
    options = {"eval_data": write_rows(tmp_path / "held.jsonl", rows), "precision": "fp32"}
    summary = headrace.train(tiny, token_rows, out=tmp_path / "run", **RECIPE, **options)
    with torch.no_grad():
        before = reference.mean_loss(reference.load(tiny), rows)
        after = reference.mean_loss(reference.load(summary["model"]), rows)
    assert summary["eval_loss_before"] == pytest.approx(before, abs=1e-5)
    assert summary["eval_loss"] == pytest.approx(after, abs=1e-5)
    assert abs(after - before) > 1e-3


def tokenised(model, data):
    return [
        json.loads(line) for line in call_cli("data", model, data, "--json").stdout.splitlines()
    ]


def test_the_small_model_follows_transformers_on_real_chats(small_model, shared, tmp_path):
    # Every step has the same two chats, so its loss shows what the ones before have learned.
    rows = tokenised(small_model, shared / "finetune" / "openai_messages_train.jsonl")[:2]
    recipe = RECIPE | {"steps": 3, "batch_tokens": 300, "lr": 2e-5, "warmup": 0}
    actual, expected, _ = train_both(small_model, rows, tmp_path, recipe)
    first, second, third = losses = column(expected, "loss")
    assert column(actual, "loss") == pytest.approx(losses, rel=0.01)
    assert third < 0.95 * second < 0.95**2 * first


def test_the_real_gpt2_checkpoint_matches_transformers(gpt2, tmp_path):
    rows = random_rows(4, vocabulary=50257)
    recipe = RECIPE | {"steps": 3, "batch_tokens": 70, "lr": 1e-5, "warmup": 0}
    actual, expected, _ = train_both(gpt2, rows, tmp_path, recipe, precision="fp32")
    assert_same_steps(actual, expected)
    reference.load(tmp_path / "run" / "model")


@pytest.mark.parametrize(
    "name",
    [
        *("llama3_1_8b", "llama3_2_1b", "mistral_7b", "qwen2.5_0.5b", "qwen3_0.6b", "qwen3_8b"),
        *("mixtral_8x7b", "qwen3_30b_a3b", "qwen3_32b_fp8"),
        *("gemma3", "qwen3.5_27b", "qwen3.5_35b_a3b"),
    ],
)
def test_real_configs_give_the_parameter_count_of_transformers(name, shared):
    path = shared / "configs" / f"{name}.json"
    with torch.device("meta"):
        config = AutoConfig.for_model(**json.loads(path.read_text()))
        has_tower = hasattr(config, "vision_config")
        kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        model = kind.from_config(config)
    assert headrace._engine.ModelShape(path).parameters == model.num_parameters()
