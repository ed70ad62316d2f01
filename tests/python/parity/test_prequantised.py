"""Pre-quantised checkpoints. The reference is Transformers, on the values that they stand for.

stored/prequantised.tar.xz is never rewritten. It holds a tiny model with random weights as the
quantisers and packers of AutoAWQ 0.2.7 and AutoGPTQ 0.7.1 wrote it, the second with desc_act. Each
scores.json is from Transformers, with that library's own modules in place of the projections.
"""

import dataclasses
import json
import re
import shutil

import headrace
import pytest
import torch
from helpers import reference
from helpers.adapters import TOKENS, load_adapter, our_scores, save_adapter, scores_of
from helpers.greedy import GREEDY, assert_greedy, random_prompts
from helpers.prequantised import AWQ, FP8, GPTQ, save_prequantised
from helpers.steps import RECIPE, assert_same_steps
from helpers.support import (
    STORED,
    edit_json,
    random_rows,
    read_rows,
    run_json,
    smallest_budget,
    write_rows,
)
from helpers.tiny_models import FAMILIES, save_tiny_model, with_tokenizer
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The last group of inputs and the last panel of outputs are short.
SIZES = {"hidden_size": 72, "intermediate_size": 200, "head_dim": 12}
OWN_SIZES = {"gpt2": {"n_embd": 72}, "qwen3-moe": SIZES | {"moe_intermediate_size": 40}}
_RECURRENT = SIZES | {"head_dim": 24, "linear_key_head_dim": 12, "linear_value_head_dim": 38}
OWN_SIZES |= {
    "qwen3.5": _RECURRENT,
    "qwen3.5-moe-apart": _RECURRENT | {"moe_intermediate_size": 40},
}
UNQUANTISED = [".gate", "_gate", "in_proj_a", "in_proj_b"]
BLOCKS = FP8 | {"weight_block_size": [24, 64]}
REORDERED = GPTQ | {"group_size": 32, "desc_act": True, "sym": False}
MODULE = "model.layers.1.mlp.down_proj"


def make_prequantised(tmp_path, name, settings, sizes=None, **options):
    family = FAMILIES[name]
    if settings["quant_method"] != "fp8":
        family = dataclasses.replace(family, dtype=torch.float16)
    source = save_tiny_model(family, tmp_path / "source", **sizes or OWN_SIZES.get(name, SIZES))
    return save_prequantised(source, tmp_path / "checkpoint", settings, **options)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("qwen3", FP8, {"scale_type": torch.bfloat16}),
        ("qwen3-moe", BLOCKS, {}),
        ("qwen2-windows", AWQ | {"version": "GEMM"}, {"skipped": ["0.mlp.up_proj"]}),
        ("mixtral-v4", AWQ | {"group_size": 64}, {"scale_type": torch.bfloat16}),
        ("llama-biases", REORDERED, {}),
        ("llama", GPTQ | {"checkpoint_format": "gptq_v2", "sym": False, "group_size": 96}, {}),
        ("gpt2", GPTQ | {"group_size": -1}, {}),
        ("qwen3.5-moe-apart", BLOCKS, {"skipped": UNQUANTISED}),
        ("qwen3.5", GPTQ, {"skipped": UNQUANTISED}),
        ("gemma3", AWQ, {}),
    ],
)
def test_a_prequantised_model_generates_as_transformers_does_with_its_values(
    name, settings, options, tmp_path
):
    checkpoint, plain = make_prequantised(tmp_path, name, settings, **options)
    model, prompts = reference.load(plain), random_prompts(70, 1, 17)
    with headrace.LLM(checkpoint, precision="fp32") as llm:
        assert llm.plan["weights"] == settings["quant_method"]
        own = (p for key, p in model.named_parameters() if not re.search("vis|modal", key))
        assert llm.plan["parameters"] == sum(p.numel() for p in own)
        answers = llm.generate(prompts, max_tokens=4, **GREEDY)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer)
    with headrace.LLM(checkpoint) as llm:
        tolerance = 0.3 if "3.5" in name else 0.1
        assert our_scores(llm) == pytest.approx(scores_of(model).expected, abs=tolerance)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_the_files_of_a_formats_own_writer_give_its_scores(method, tmp_path):
    shutil.unpack_archive(STORED / "prequantised.tar.xz", tmp_path)
    expected = json.loads((tmp_path / method / "scores.json").read_text())
    with headrace.LLM(tmp_path / method, precision="fp32") as llm:
        assert our_scores(llm) == pytest.approx(expected, abs=2e-4)


@pytest.mark.any_device
@pytest.mark.parametrize("writer", [None, "gptqmodel:0.9.0", ["optimum:1.24", "gptqmodel:2.2.0"]])
def test_a_zero_point_of_0_is_read_as_its_writer_stored_it(writer, tmp_path):
    source = save_tiny_model(FAMILIES["llama"], tmp_path / "source", **SIZES)
    # A group without a negative weight has that zero point.
    edit_tensors(source, lambda own: own[f"{MODULE}.weight"][::3, :64].abs_())
    settings = GPTQ | {"group_size": 32, "sym": False}
    settings |= {"meta": {"quantizer": writer}} if writer else {}
    checkpoint, plain = save_prequantised(source, tmp_path / "checkpoint", settings)
    expected = scores_of(reference.load(plain))
    with headrace.LLM(checkpoint, precision="fp32") as llm:
        assert our_scores(llm) == expected
    with headrace.LLM(checkpoint) as llm:
        assert our_scores(llm) == pytest.approx(expected.expected, abs=0.1)


def test_the_smallest_budget_streams_a_prequantised_model_from_its_files_alone(tmp_path):
    # Its matrices are loaded in several slices.
    sizes = SIZES | {"intermediate_size": 60_008, "num_hidden_layers": 3, "vocab_size": 90_000}
    checkpoint, _ = make_prequantised(tmp_path, "llama-biases", AWQ, sizes)
    with_tokenizer(checkpoint)
    words = ["generate", checkpoint, "5 9 17", "--max-tokens", 4, "--temperature", 0]
    words += ["--disk-size", "1KiB", "--micro-batch-tokens", 4, "--max-length", 32]
    least = smallest_budget(*words)
    streamed, resident = run_json(*words, "--ram", f"{least}MiB"), run_json(*words)
    assert streamed["token_ids"] == resident["token_ids"]
    assert streamed["peak_ram_bytes"] <= least * 2**20 < resident["peak_ram_bytes"]


@pytest.mark.parametrize(("name", "settings"), [("llama", REORDERED), ("qwen3-moe", BLOCKS)])
def test_an_adapter_trains_over_a_prequantised_model_as_pefts_does(name, settings, tmp_path):
    checkpoint, plain = make_prequantised(tmp_path, name, settings)
    modules = ["q_proj", "o_proj"] if "moe" in name else "all-linear"
    start = save_adapter(
        plain, tmp_path / "start", target_modules=modules, trainable_token_indices=TOKENS
    )
    rows = random_rows(30)
    data = write_rows(tmp_path / "data.jsonl", rows)
    expected = reference.train(load_adapter(plain, start, trainable=True), rows, **RECIPE)
    options = {"adapter": start, "no_shuffle": True, **RECIPE}
    headrace.train(checkpoint, data, out=tmp_path / "exact", precision="fp32", **options)
    assert_same_steps(read_rows(tmp_path / "exact" / "metrics.jsonl"), expected)
    with headrace.LLM(tmp_path / "exact" / "model", precision="fp32") as llm:
        assert our_scores(llm) == scores_of(load_adapter(plain, tmp_path / "exact" / "model"))
    headrace.train(checkpoint, data, out=tmp_path / "usual", **options)
    losses = [line["loss"] for line in read_rows(tmp_path / "usual" / "metrics.jsonl")]
    assert losses == pytest.approx([line["loss"] for line in expected], rel=0.01)


def test_what_old_writers_add_or_leave_out_changes_nothing(tmp_path):
    checkpoint, plain = make_prequantised(tmp_path, "llama", REORDERED)
    edit_json(checkpoint / "config.json", quantization_config=REORDERED | {"desc_act": False})
    edit_tensors(checkpoint, lambda own: own.update({f"{MODULE}.bias": torch.zeros(72).half()}))
    expected = scores_of(reference.load(plain))
    with headrace.LLM(checkpoint, precision="fp32") as llm:
        assert our_scores(llm) == expected
    with headrace.LLM(checkpoint, weights="int8") as llm:
        assert llm.plan["weights"] == "gptq+int8"
        assert our_scores(llm) == pytest.approx(expected.expected, abs=0.1)


def test_a_lasting_cache_knows_the_scales_of_a_prequantised_model(tmp_path):
    checkpoint, _ = make_prequantised(tmp_path, "llama", AWQ)

    def cached():
        with headrace.LLM(checkpoint, kv_dir=tmp_path / "kv", kv_load="always") as llm:
            return llm.generate(list(range(70)), max_tokens=1)[0].cached_tokens

    assert [cached(), cached()] == [0, 64]
    edit_tensors(checkpoint, lambda own: own[f"{MODULE}.scales"][-1, -1].mul_(2))
    assert cached() == 0


def test_a_damaged_checkpoint_and_what_cannot_be_done_with_one_are_refused(token_rows, tmp_path):
    checkpoint, plain = make_prequantised(tmp_path, "llama", REORDERED)
    adapter, out = save_adapter(plain, tmp_path / "adapter"), tmp_path / "out"
    for cause, call in {
        "Give --lora": lambda: headrace.train(checkpoint, token_rows, out=out),
        "cannot be merged": lambda: headrace.merge(checkpoint, adapter, out=out),
        "quantised already": lambda: headrace.quantize(checkpoint, weights="fp6", out=out),
    }.items():
        with pytest.raises(headrace.InputError, match=cause):
            call()

    def refused(cause, settings=REORDERED, **changes):
        folder = shutil.copytree(checkpoint, tmp_path / "damaged", dirs_exist_ok=True)
        edit_json(folder / "config.json", quantization_config=settings)
        tensors = load_file(checkpoint / "model.safetensors")
        tensors |= {f"{MODULE}.{key}": value for key, value in changes.items()}
        kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        save_file(kept, folder / "model.safetensors")
        with pytest.raises(headrace.InputError, match=cause):
            headrace.LLM(folder)

    refused('down_proj.scales" is missing', scales=None)
    refused('down_proj.g_idx" is missing', g_idx=None)
    refused("has type F32\n  Supported: F16, BF16", scales=torch.ones(7, 72))
    refused("does not put the inputs into groups of 32", g_idx=torch.arange(200).int() % 7)
    refused('down_proj.bias" has no place', bias=torch.ones(72))
    refused(r"has shape \[3, 9\], but .* \[2, 9\] in gptq", REORDERED | {"group_size": 64})
    refused(r"has shape \[9, 72\], but .* \[72, 9\] in awq", AWQ)
    refused("no matrix is in fp8", FP8)
    refused('has no "quantization_config"', None)


@pytest.fixture
def plan_of(tmp_path):
    """From a config alone."""

    def plan(settings, **sizes):
        config = {"model_type": "llama", "vocab_size": 8, "hidden_size": 1024}
        config |= {"intermediate_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8}
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config | sizes | {"quantization_config": settings}))
        return headrace.plan(path, lora=1, hardware="h100")

    return plan


@pytest.mark.parametrize(
    ("settings", "plain_matrices"),
    [
        (FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.1", "mlp.gate"]}, 7),
        (FP8 | {"ignored_layers": ["model.language_model.layers.3.mlp.up_proj"]}, 1),
        (AWQ | {"modules_to_not_convert": ["self_attn", "model.layers.*.mlp.up_proj"]}, 60),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, r"-:model\.layers\.1\..*": {}}}, 51),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}, 60),
    ],
)
def test_a_plan_leaves_out_the_modules_that_a_config_lists(settings, plain_matrices, plan_of):
    each = 1 if settings["quant_method"] == "fp8" else 0.52
    placed = plan_of(settings)["placement"]["weights"]
    total = placed["ram_bytes"] + placed["vram_bytes"]
    expected = plain_matrices * 2 + (84 - plain_matrices) * each
    assert total / 2**20 == pytest.approx(expected + 0.75, abs=0.45)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "Supported: fp8 .*, awq and gptq"),
        ({"quant_method": "fp8"}, 'weight_block_size" is missing\n  Supported: FP8 with'),
        (FP8 | {"weight_block_size": [128, 16]}, "a multiple of 32"),
        (FP8 | {"fmt": "e5m2"}, "Supported: e4m3"),
        (FP8 | {"activation_scheme": "static"}, "Supported: dynamic"),
        (AWQ | {"version": "gemv"}, "Supported: gemm"),
        (AWQ | {"zero_point": False}, "Only true"),
        (GPTQ | {"bits": 8}, "Supported: 4"),
        (GPTQ | {"group_size": 16}, "multiples of 32, and -1"),
        (GPTQ | {"checkpoint_format": "marlin"}, "Supported: gptq, gptq_v2"),
        (GPTQ | {"lm_head": True}, "Only false"),
        (GPTQ | {"dynamic": {"+:.*down.*": {"bits": 8}}}, "for all modules alike"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_from_its_config_alone(settings, cause, plan_of):
    with pytest.raises(headrace.InputError, match=cause):
        plan_of(settings)
