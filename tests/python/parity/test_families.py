"""Every family against Transformers."""

import json

import headrace
import pytest
import torch
from headrace.options.training import TrainOptions
from headrace.training.running import finished_run
from helpers import reference
from helpers.steps import RECIPE, assert_same_steps, column, train_both
from helpers.support import VOCABULARY, random_rows, run_cli, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM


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
        elif key.endswith("k_proj.bias"):
            error = error * 0.1  # With rope, its slowest frequencies nearly cancel.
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


# Those with a wider tolerance magnify any rounding, as the next test shows.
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
    actual, expected, _ = train_both(model, random_rows(30), tmp_path, RECIPE)
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), rel=tolerance)
    # The norm of linear attention's gradient has spikes, which rounding moves.
    spread = 0.3 if name == "qwen3.5" else 15 * tolerance
    assert column(actual, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=spread)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "gemma4-small"])
@pytest.mark.any_device
def test_bf16_strays_from_fp32_about_as_far_as_that_of_transformers(name, tmp_path):
    folder = save_tiny_model(FAMILIES[name], tmp_path / "source")
    ids = torch.randint(VOCABULARY, (250,), generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def scores(model):
        return model(ids[None]).logits[0].float().log_softmax(-1)[range(249), ids[1:]]

    model = reference.load(folder)
    exact, rounded = scores(model), scores(model.from_pretrained(folder, dtype=torch.bfloat16))
    with headrace.LLM(folder) as llm:
        [answer] = llm.generate(ids.tolist(), max_tokens=0, echo=True, logprobs=0)
    ours = torch.tensor([token.logprob for token in answer.logprobs[1:]])
    assert (ours - exact).norm() < 1.4 * (rounded - exact).norm()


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


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gpt2-untied"])
@pytest.mark.any_device
def test_the_reloaded_export_gives_the_live_logits(name, precision, token_rows, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source")
    ids = list(range(3, 43))

    def live_logits(source, out, **recipe):
        options = TrainOptions(**recipe | {"out": out, "precision": precision})
        with finished_run(options, source, [token_rows]) as (run, _):
            return torch.frombuffer(bytearray(run.logits(ids)), dtype=torch.float32).view(40, -1)

    live = live_logits(model, tmp_path / "run", **RECIPE)
    export = tmp_path / "run" / "model"
    assert torch.equal(live_logits(export, tmp_path / "again", lr=0), live)
    with torch.no_grad():
        reloaded = reference.load(export)(torch.tensor([ids])).logits[0]
        source = reference.load(model)(torch.tensor([ids])).logits[0]
    allowed = 1e-4 if precision == "fp32" else 0.1
    assert (live - reloaded).abs().max() < allowed < (live - source).abs().max() / 2


def tokenised(model, data):
    return [json.loads(line) for line in run_cli("data", model, data, "--json").stdout.splitlines()]


def test_the_small_model_follows_transformers_on_real_chats(small_model, shared, tmp_path):
    rows = tokenised(small_model, shared / "finetune" / "openai_messages_train.jsonl")
    recipe = RECIPE | {"batch_tokens": 300, "lr": 2e-5, "schedule": "linear", "warmup": 0}
    actual, expected, _ = train_both(small_model, rows, tmp_path, recipe)
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), rel=0.01)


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
        model = AutoModelForCausalLM.from_config(config.get_text_config())
    assert headrace._engine.ModelShape(path).parameters == model.num_parameters()
