"""Mixtures of experts, beyond what test_families and test_generate check of every family."""

import dataclasses
import json
import re
import shutil
import time

import headrace
import pytest
import torch
from helpers import reference
from helpers.adapters import IDS, load_adapter, our_scores, save_adapter, scores_of
from helpers.greedy import GREEDY, assert_greedy, random_prompts
from helpers.rounding import BF16, INT8_INPUTS, assert_bf16_scores
from helpers.steps import RECIPE, assert_same_steps, train_both
from helpers.support import edit_json, random_rows, read_rows, result_of, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FP32 = {"precision": "fp32"}


def routes_of(model, ids):
    """For each layer, [tokens, chosen]."""
    with torch.no_grad():
        layers = model(torch.tensor([ids]), output_router_logits=True).router_logits
    return [logits.topk(model.config.num_experts_per_tok).indices for logits in layers]


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral-v4", "gpt-oss"])
def test_idle_experts_are_stepped_as_in_transformers(name, tmp_path):
    key = "num_experts" if name == "qwen3-moe" else "num_local_experts"
    model = save_tiny_model(FAMILIES[name], tmp_path / "source", **{key: 24})
    rows, recipe = random_rows(10, longest=4), RECIPE | {"batch_tokens": 4}
    source = reference.load(model)
    assert routes_of(source, rows[0]["input_ids"])[0].unique().numel() < 24
    actual, expected, trained = train_both(model, rows, tmp_path, recipe, **FP32)
    assert_same_steps(actual, expected)

    # One that is idle in a step still decays, and moves with its momentum.
    before, exported = source.state_dict(), reference.load(tmp_path / "run" / "model").state_dict()
    for tensor, wanted in trained.state_dict().items():
        if ".experts." in tensor:
            error = (exported[tensor] - wanted).flatten(1).norm(dim=1)
            moved = (wanted - before[tensor]).flatten(1).norm(dim=1)
            assert (error <= 0.01 * moved).all(), tensor


def test_stacked_experts_resume_to_the_same_bits_and_export_from_a_checkpoint(token_rows, tmp_path):
    model = save_tiny_model(FAMILIES["gpt-oss"], tmp_path / "source")
    recipe = RECIPE | {"steps": 4, "save_every": 2}
    headrace.train(model, token_rows, out=tmp_path / "run", **recipe)
    ignore = shutil.ignore_patterns("model", "result.json", "step-00000004")
    broken = shutil.copytree(tmp_path / "run", tmp_path / "broken", ignore=ignore)
    assert headrace.export(broken, out=tmp_path / "export")["step"] == 2
    reference.load(tmp_path / "export")
    headrace.train(model, token_rows, out=broken, **recipe)
    assert result_of(broken) == result_of(tmp_path / "run")


def test_mixtral_reads_the_stacks_that_transformers_holds(tmp_path):
    family = dataclasses.replace(FAMILIES["mixtral-v4"], as_in_memory=True)
    model = save_tiny_model(family, tmp_path / "model", sliding_window=5)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(model / "model.safetensors")
    with headrace.LLM(model, **FP32) as llm:
        assert our_scores(llm) == scores_of(reference.load(model))


def save_mxfp4(folder):
    """A gpt-oss with random codes, and the same model as Transformers widens it."""
    sizes = {"hidden_size": 96, "intermediate_size": 32}
    plain = save_tiny_model(FAMILIES["gpt-oss"], folder / "plain", **sizes)
    packed = shutil.copytree(plain, folder / "packed")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    tensors = load_file(plain / "model.safetensors")
    codes = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = codes.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = codes[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = codes[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    for path, own in ((plain, tensors), (packed, codes)):
        save_file(own, path / "model.safetensors", {"format": "pt"})
    return packed, plain


def save_as_int8(plain, folder, experts):
    """With the values that `--weights int8` gives: codes up to 127, and a scale for 32 inputs."""

    def rounded(group):
        scale = (group.abs().amax(-1, keepdim=True) / 127).bfloat16().float().clamp(min=1e-30)
        return (group / scale).round().clamp(-127, 127) * scale

    tensors = load_file(plain / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("_proj.weight", "embed_tokens.weight", "lm_head.weight")):
            tensors[name] = torch.cat([rounded(group) for group in tensor.split(32, -1)], -1)
        elif experts and name.endswith("_proj"):  # [experts, inputs, outputs]
            tensors[name] = torch.cat([rounded(group.mT).mT for group in tensor.split(32, 1)], 1)
    shutil.copytree(plain, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_mxfp4_experts_generate_as_transformers_widens_them(tmp_path):
    packed, plain = save_mxfp4(tmp_path)
    model, prompts = reference.load(plain), random_prompts(70, 1)
    with headrace.LLM(packed, **FP32) as llm:
        answers = llm.generate(prompts, max_tokens=6, **GREEDY)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer)
    assert_bf16_scores(packed, plain, BF16)
    for folder in (packed, plain):
        values = save_as_int8(plain, tmp_path / f"{folder.name}-int8", experts=folder == plain)
        assert_bf16_scores(folder, values, INT8_INPUTS, weights="int8")


def test_lora_over_mxfp4_experts_matches_peft(tmp_path):
    packed, plain = save_mxfp4(tmp_path)
    start = save_adapter(plain, tmp_path / "start", target_modules=["q_proj", "v_proj", "o_proj"])
    rows, recipe = random_rows(12, longest=30), RECIPE | {"steps": 4, "batch_tokens": 60}
    data = write_rows(tmp_path / "data.jsonl", rows)
    with pytest.raises(headrace.InputError, match="--lora"):
        headrace.train(packed, data, out=tmp_path / "whole")
    run = tmp_path / "run"
    headrace.train(packed, data, adapter=start, out=run, no_shuffle=True, **recipe, **FP32)
    trained = load_adapter(plain, start, trainable=True)
    assert_same_steps(read_rows(run / "metrics.jsonl"), reference.train(trained, rows, **recipe))
    headrace.merge(packed, run / "model", out=tmp_path / "merged", **FP32)
    for folder, options in ((packed, {"adapter": run / "model"}), (tmp_path / "merged", {})):
        with headrace.LLM(folder, **options, **FP32) as llm:
            assert our_scores(llm) == scores_of(trained)


def test_a_new_adapter_leaves_experts_and_routers_alone_and_says_so(token_rows, tmp_path):
    model = save_tiny_model(FAMILIES["mixtral-v4"], tmp_path / "source")
    edit_json(model / "config.json", output_router_logits=True, router_jitter_noise=0.1)
    run = tmp_path / "run"
    headrace.train(model, token_rows, lora=4, out=run, steps=2, lr=0.01, **FP32)
    notes = " ".join(json.loads((run / "plan.json").read_text())["notes"])
    assert all(word in notes for word in ("routers", "output_router_logits", "router_jitter_noise"))
    assert all(
        "self_attn" in name for name in load_file(run / "model" / "adapter_model.safetensors")
    )
    headrace.merge(model, run / "model", out=tmp_path / "merged", **FP32)
    with headrace.LLM(tmp_path / "merged", **FP32) as llm:
        assert our_scores(llm) == scores_of(load_adapter(model, run / "model"))
        assert our_scores(llm) != scores_of(reference.load(model))


def test_a_small_budget_reads_just_the_experts_that_transformers_routes_to(tmp_path):
    sizes = {"hidden_size": 120, "moe_intermediate_size": 400, "num_experts": 48}
    folder = save_tiny_model(
        dataclasses.replace(FAMILIES["qwen3-moe"], dtype=torch.float32, sharded=False),
        tmp_path / "model",
        **sizes,
    )
    expert_bytes, prompt = 3 * 120 * 400 * 4, IDS[:2]
    options = {"max_length": 32, "max_sequences": 1, "micro_batch_tokens": 8, **FP32}
    options |= {"speculate": "off"}
    model = reference.load(folder)
    with pytest.raises(headrace.InputError) as refusal:
        headrace.LLM(folder, ram="1KiB", **options)
    least = int(re.search(r"--ram (\d+)MiB", str(refusal.value))[1])
    with headrace.LLM(folder, ram=f"{least + 20}MiB", **options) as llm:
        cached = llm.plan["experts_cached_in_ram"]
        loaded_bytes = llm.statistics()["weight_read_bytes"]
        [answer] = llm.generate(prompt, max_tokens=3, **GREEDY)
        figures = llm.statistics()
    read_bytes = figures["weight_read_bytes"] - loaded_bytes
    assert_greedy(model, prompt, answer)
    # The last layer takes only the rows that need logits.
    first, last = routes_of(model, prompt + answer.token_ids[:-1])
    used = first.unique().numel() + last[len(prompt) - 1 :].unique().numel()
    assert used <= cached < 2 * 48
    unused = figures["experts_read_ahead"] - figures["experts_foreseen"]
    assert used <= read_bytes // expert_bytes <= used + unused

    # The next start finds the hot ones, and reads them before it is asked.
    with headrace.LLM(folder, ram=f"{least + 20}MiB", **options) as llm:
        deadline = time.monotonic() + 30
        while llm.statistics()["weight_read_bytes"] < loaded_bytes + used * expert_bytes:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert llm.generate(prompt, max_tokens=3, **GREEDY) == [answer]
        assert llm.statistics()["expert_reads"] <= 1


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral-v4", {"num_experts_per_tok": 6}, "Expected at most the 5 experts"),
        ("mixtral-v4", {"num_local_experts": 4}, r"gate.weight\" has shape \[5, 60\]"),
        ("qwen3-moe-mixed-stacks", {"moe_intermediate_size": 36}, r"implies \[9, 72, 60\]"),
        ("qwen3-moe", {"mlp_only_layers": "all"}, "Expected a list of whole numbers"),
        ("qwen3-moe", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "Supported: mxfp4"),
        ("gpt-oss", {"quantization_config": {"quant_method": "mxfp4"}}, "a multiple of 32"),
        ("gpt-oss", {"layer_types": ["chunked_attention"] * 2}, "Supported: full_attention"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(name, changes, cause, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "model")
    edit_json(model / "config.json", **changes)
    with pytest.raises(headrace.InputError, match=cause):
        headrace.LLM(model)


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("gpt_oss_20b", 20.9, 4.2),
        ("gpt_oss_120b", 116.8, 5.7),
        ("mixtral_8x7b", 46.7, 12.9),
        ("qwen3_30b_a3b", 30.5, 3.4),
        ("qwen3_235b_a22b", 235.1, 22.2),
    ],
)
def test_real_configs_have_their_published_sizes(name, billions, active, shared):
    """OpenAI leaves the embedding's 0.58B out of its active figures."""
    shape = headrace._engine.ModelShape(shared / "configs" / f"{name}.json")
    assert round(shape.parameters / 1e9, 1) == billions
    assert round(shape.active_parameters / 1e9, 1) == active
