"""Qwen3.5 and Gemma: their multimodal checkpoints, small budgets, and what they refuse."""

import json
import shutil

import headrace
import peft
import pytest
import torch
from helpers import reference
from helpers.adapters import WEIGHTS, load_adapter, our_scores, save_adapter, scores_of
from helpers.greedy import GREEDY, assert_greedy, random_prompts
from helpers.steps import RECIPE, assert_same_steps
from helpers.support import (
    edit_json,
    random_rows,
    read_rows,
    run_json,
    smallest_budget,
    write_rows,
)
from helpers.tiny_models import FAMILIES, save_tiny_model, with_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Too large for the few MiB that the smallest budget has to spare.
WIDE = {
    "qwen3.5": {"intermediate_size": 6001},
    "qwen3.5-moe": {"moe_intermediate_size": 501},
    "gemma3": {"intermediate_size": 6001},
    "gemma4-small": {"intermediate_size": 1501},
    "gemma4-moe": {"moe_intermediate_size": 701},
}


@pytest.mark.parametrize("name", WIDE)
def test_the_smallest_budget_trains_and_generates_as_transformers_does(name, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source", **WIDE[name])
    with_tokenizer(model)
    rows, run = random_rows(30), tmp_path / "run"
    job = ["train", model, write_rows(tmp_path / "data.jsonl", rows), "--out", run, "--no-shuffle"]
    recipe = RECIPE | {"steps": 4}
    job += [f"--{key.replace('_', '-')}={value}" for key, value in recipe.items()]
    job += ["--precision", "fp32", "--micro-batch-tokens", 90]
    least = smallest_budget(*job)
    assert run_json(*job, "--ram", f"{least}MiB")["peak_ram_bytes"] <= least * 2**20
    placed = json.loads((run / "plan.json").read_text())["placement"]
    assert all(placed[purpose]["disk_bytes"] > 0 for purpose in ("weights", "optimizer"))
    trained = reference.load(model)
    assert_same_steps(read_rows(run / "metrics.jsonl"), reference.train(trained, rows, **recipe))

    prompt = [max(token, 3) for token in random_prompts(80)[0]]
    words = ["generate", run / "model", " ".join(map(str, prompt)), "--max-tokens", 5]
    words += ["--temperature", 0, "--precision", "fp32", "--max-length", 96]
    words += ["--kv-dir", tmp_path / "kv", "--kv-load", "always"]
    words += ["--ram", f"{smallest_budget(*words)}MiB"]
    cold, restored = run_json(*words), run_json(*words)
    expected = trained.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
    assert cold["token_ids"] == restored["token_ids"] == expected[0, 80:].tolist()
    assert (cold["cached_tokens"], restored["cached_tokens"]) == (0, 64)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def add_tensors(folder, more):
    save_file(tensors_of(folder) | more, folder / "model.safetensors", {"format": "pt"})


def as_stored(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("qwen3.5", "mtp.fc.weight"),
        ("gemma3", "vision_tower.position_ids"),
        ("gemma4-small", "model.language_model.layers.4.self_attn.k_norm.weight"),
    ],
)
def test_every_export_has_the_unused_tensors_as_they_were(name, extra, token_rows, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source")
    add_tensors(model, {extra: torch.arange(-3, 4, dtype=torch.int16)})
    adapter = tmp_path / "lora" / "model"
    headrace.train(model, token_rows, out=adapter.parent, lora=2, steps=1)
    headrace.merge(model, adapter, out=tmp_path / "merged")
    headrace.train(model, token_rows, out=tmp_path / "run", steps=2, save_every=1)
    source = {key: tensor.clone() for key, tensor in tensors_of(model).items()}
    shutil.rmtree(model)
    headrace.export(tmp_path / "run", out=tmp_path / "exported")

    unused = {key for key in source if "language_model" not in key and "lm_head" not in key}
    assert len(unused) > 10
    for folder in (tmp_path / "run" / "model", tmp_path / "merged", tmp_path / "exported"):
        written = tensors_of(folder)
        assert written.keys() == source.keys()
        for key in unused | {extra}:
            assert as_stored(written[key]) == as_stored(source[key]), key


def test_an_export_passes_over_a_checkpoint_whose_unused_tensors_are_damaged(token_rows, tmp_path):
    model, run = save_tiny_model(FAMILIES["gemma3"], tmp_path / "source"), tmp_path / "run"
    headrace.train(model, token_rows, out=run, steps=2, save_every=1, keep_checkpoints=2)
    file = max((run / "checkpoints").iterdir()) / "unused.safetensors"
    whole = file.read_bytes()
    for number, damaged in enumerate([whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-9], b""]):
        file.write_bytes(damaged)
        assert headrace.export(run, out=tmp_path / f"export{number}")["step"] == 1


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model."])
def test_the_language_model_is_found_under_each_of_its_names(name, prefix, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source")
    expected = scores_of(reference.load(model))
    tensors = {
        key.replace("model.language_model.", "@")
        .replace("language_model.model.", "@")
        .replace("@", prefix): tensor.clone()
        for key, tensor in tensors_of(model).items()
    }
    save_file(tensors, model / "model.safetensors")
    with headrace.LLM(model, precision="fp32") as llm:
        assert our_scores(llm) == expected


def test_an_adapter_may_have_idle_parts_for_a_vision_tower_but_no_trained_ones(tmp_path):
    model = save_tiny_model(FAMILIES["gemma3"], tmp_path / "source")
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=["q_proj"])
    with pytest.raises(headrace.InputError, match=r"vision_tower.* has no place"):
        headrace.LLM(adapter)
    tensors = {
        key: tensor.zero_() if "vision" in key and "lora_B" in key else tensor
        for key, tensor in load_file(adapter / WEIGHTS).items()
    }
    save_file(tensors, adapter / WEIGHTS)
    with headrace.LLM(adapter, precision="fp32") as llm:
        assert our_scores(llm) == scores_of(load_adapter(model, adapter))


def test_an_adapter_for_the_language_model_alone_fits_the_multimodal_one(tmp_path):
    model = save_tiny_model(FAMILIES["qwen3.5"], tmp_path / "source")
    alone = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(alone, config)
    adapted.save_pretrained(tmp_path / "adapter")
    with headrace.LLM(model, adapter=tmp_path / "adapter", precision="fp32") as llm:
        assert our_scores(llm) == scores_of(adapted)


@pytest.mark.parametrize(
    ("model_type", "text", "cause"),
    [
        ("gemma3n", {}, "Supported: llama, .* qwen3_5, qwen3_5_moe, gemma3, gemma4"),
        ("qwen3_5", {"linear_key_head_dim": 256}, "linear_key_head_dim.* 128"),
        ("qwen3_5", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim.* 4"),
        ("qwen3_5", {"linear_num_key_heads": 5}, "a divisor of linear_num_value_heads"),
        ("qwen3_5", {"layer_types": ["mamba"] * 6}, "full_attention, linear_attention"),
        ("qwen3_5_moe", {"hidden_act": "relu"}, "Supported: silu"),
        ("gemma3", {"attn_logit_softcapping": 50}, "Only null"),
        ("gemma3", {"use_bidirectional_attention": True}, "Only false"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "Supported: vision"),
        ("gemma4", {"num_kv_shared_layers": 1}, "an earlier one of its shape"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 9}}}, "its own head_dim"),
    ],
)
def test_what_is_not_supported_is_refused_from_the_config_alone(model_type, text, cause, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6}
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "gemma4", "text_config": sizes}))
    assert headrace._engine.ModelShape(path).parameters > 0
    edit_json(path, model_type=model_type, text_config=sizes | text)
    with pytest.raises(headrace.InputError, match=f"(?s){cause}"):
        headrace.plan(path, hardware="h100")


def test_a_plan_refuses_to_split_the_sequences_of_recurrent_layers(tmp_path):
    model = save_tiny_model(FAMILIES["qwen3.5"], tmp_path / "source")
    with pytest.raises(headrace.InputError, match="cannot split this model's recurrent layers"):
        headrace.plan(model, ranks=2, sequence_parallel=2, hardware="h100")


def test_a_plan_has_a_state_for_each_sequence_that_it_runs(shared):
    def planned(**options):
        config = shared / "configs" / "qwen3.5_27b.json"
        plan = headrace.plan(config, task="serve", hardware="rtx4090", max_length=512, **options)
        held = plan["placement"]["kv cache"]["vram_bytes"]
        room = (held - plan["kv_tokens"] * plan["kv_token_bytes"]) // plan["state_bytes"]
        assert plan["sequences"] < room
        return plan["sequences"]

    assert planned(max_sequences=40) == 40 > planned() >= 7


def test_the_cache_of_gemma_4_31b_grows_by_its_full_layers_alone(tmp_path):
    sizes = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256}
    full = {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
    rest = {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
    AutoConfig.for_model("gemma4_text", **sizes, **heads, **full, **rest).save_pretrained(tmp_path)

    def planned(tokens):
        options = {"hardware": "gh200", "max_sequences": 1, "max_length": tokens}
        plan = headrace.plan(tmp_path, task="serve", **options)
        assert plan["kv_token_bytes"] == 10 * 2 * 4 * 512 * 2
        assert plan["window_bytes"] == 50 * 2 * 16 * 256 * 2 * (1024 + 32)
        return plan["placement"]["kv cache"]["vram_bytes"]

    assert planned(65536) - planned(32768) == 32768 * 80 * 1024


@pytest.mark.any_device
def test_windows_that_reuse_their_slots_answer_as_transformers_does(tmp_path):
    """The prompt is longer than the windows' pool."""
    sizes = {"sliding_window": 45, "max_position_embeddings": 8192}
    folder = save_tiny_model(FAMILIES["gemma4-moe"], tmp_path / "model", **sizes)
    model, [prompt] = reference.load(folder), random_prompts(4400)
    options = {"precision": "fp32", "kv_dir": tmp_path / "kv", "kv_load": "always"}
    for length, cached in [(4400, 0), (4400, 4384), (700, 672)]:
        with headrace.LLM(folder, max_sequences=1, **options) as llm:
            [answer] = llm.generate(prompt[:length], max_tokens=40, **GREEDY)
        assert answer.cached_tokens == cached
        assert_greedy(model, prompt[:length], answer, tolerance=1e-3)


def test_a_quantisation_is_also_read_from_the_text_config(tmp_path):
    text = {"hidden_size": 64, "quantization_config": {"quant_method": "compressed-tensors"}}
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    with pytest.raises(headrace.InputError, match=r"text_config\.quantization_config.*\n.*fp8"):
        headrace.plan(path, hardware="h100")
