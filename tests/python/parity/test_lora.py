"""LoRA against PEFT: training, adapters in both directions, merging and serving."""

import json
import shutil

import headrace
import peft
import pytest
import torch
from helpers import reference
from helpers.adapters import IDS, TOKENS, WEIGHTS, load_adapter, our_scores, save_adapter, scores_of
from helpers.serving import serving
from helpers.steps import RECIPE, assert_same_steps, column
from helpers.support import (
    edit_json,
    random_rows,
    read_rows,
    run_cli,
    run_json,
    smallest_budget,
    write_rows,
)
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"trainable_token_indices": TOKENS}),
        (
            "llama2-fp16-v4",
            {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [4, 5]}},
        ),
        ("llama-biases", {"target_modules": ["q_proj", "down_proj"], "r": 512}),
        ("mistral-window", {"layers_to_transform": [1], "target_modules": ["up_proj"], "r": 1}),
        ("qwen2-windows", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"0\.mlp\..*": 30}}),
        ("qwen3", {"use_rslora": True}),
        ("gpt2", {"trainable_token_indices": TOKENS}),
        ("qwen3.5", {"exclude_modules": ".*visual.*"}),
        ("gemma3", {"trainable_token_indices": TOKENS, "exclude_modules": ".*vision.*"}),
        ("gemma4-small", {"target_modules": ".*language_model.*(_proj|projection|gate)"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ten_fp32_steps_from_pefts_adapter_match_peft(name, settings, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source")
    start = save_adapter(model, tmp_path / "start", **settings)
    rows = random_rows(30)
    data = write_rows(tmp_path / "data.jsonl", rows)
    options = {"no_shuffle": True, "precision": "fp32", "micro_batch_tokens": 90}
    headrace.train(model, data, adapter=start, out=tmp_path / "run", **RECIPE, **options)
    trained = load_adapter(model, start, trainable=True)
    expected = reference.train(trained, rows, **RECIPE)
    assert_same_steps(read_rows(tmp_path / "run" / "metrics.jsonl"), expected)

    ours = tmp_path / "run" / "model"
    before, exported = load_file(start / WEIGHTS), load_file(ours / WEIGHTS)
    for key, wanted in peft.get_peft_model_state_dict(trained).items():
        assert (exported[key] - wanted).norm() < 2e-3 * (wanted - before[key]).norm(), key

    wanted = scores_of(load_adapter(model, ours))
    with headrace.LLM(ours, precision="fp32") as llm:
        assert our_scores(llm) == wanted
    headrace.merge(model, ours, out=tmp_path / "merged", precision="fp32")
    assert scores_of(reference.load(tmp_path / "merged")).expected == wanted


@pytest.mark.parametrize("name", ["llama", "gpt2-untied", "qwen3.5-moe", "gemma4-moe"])
def test_a_new_adapter_starts_as_pefts_does_and_trains_as_it_would(name, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "source")
    rows = random_rows(30)
    data = write_rows(tmp_path / "data.jsonl", rows)
    options = {"lora": 6, "lora_tokens": TOKENS, "no_shuffle": True, "precision": "fp32"}
    headrace.train(model, data, out=tmp_path / "start", steps=1, lr=0, **options)
    start = load_adapter(model, tmp_path / "start" / "model", trainable=True)
    assert scores_of(start).expected == scores_of(reference.load(model))
    for key, value in load_file(tmp_path / "start" / "model" / WEIGHTS).items():
        if "lora_A" in key:
            spread = value * value.shape[1] ** 0.5
            assert spread.abs().max() <= 1
            assert spread.std() == pytest.approx(3**-0.5, rel=0.15)

    headrace.train(model, data, out=tmp_path / "run", **RECIPE, **options)
    expected = reference.train(start, rows, **RECIPE)
    assert_same_steps(read_rows(tmp_path / "run" / "metrics.jsonl"), expected)
    # Transformers finds the model under it by itself.
    found = AutoModelForCausalLM.from_pretrained(
        tmp_path / "run" / "model", dtype=torch.float32, experts_implementation="eager"
    )
    assert scores_of(found).expected == scores_of(start)
    headrace.train(model, data, out=tmp_path / "bf16", **RECIPE, **options | {"precision": "bf16"})
    losses = column(read_rows(tmp_path / "bf16" / "metrics.jsonl"), "loss")
    tolerance = 3e-3 if FAMILIES[name].towers is None else 3e-2  # Those magnify any rounding.
    assert losses == pytest.approx(column(expected, "loss"), rel=tolerance)


def test_frozen_weights_stream_in_place_and_a_resume_gives_the_same_bits(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 2048, "num_hidden_layers": 6}
    model = save_tiny_model(FAMILIES["llama3-bf16-sharded"], tmp_path / "source", **sizes)
    data = write_rows(tmp_path / "data.jsonl", random_rows(12))
    job = ["train", model, data, "--lora", 4, "--lora-dropout", 0.1, "--lora-tokens", "5,6"]
    job += ["--steps", 4, "--batch-tokens", 100, "--micro-batch-tokens", 64, "--save-every", 2]
    whole, small = tmp_path / "whole", tmp_path / "small"
    run_json(*job, "--out", whole)
    (small / "checkpoints").mkdir(parents=True)
    (whole / "checkpoints" / "step-00000002").rename(small / "checkpoints" / "step-00000002")
    ram = smallest_budget(*job, "--out", small)
    summary = run_json(*job, "--out", small, "--ram", f"{ram}MiB")
    assert summary["peak_ram_bytes"] <= ram * 2**20
    plan = json.loads((small / "plan.json").read_text())
    assert plan["streamed_in_place_bytes"] > plan["parameters"]
    assert plan["checkpoint_bytes"] < plan["parameters"] // 4
    assert column(read_rows(small / "metrics.jsonl"), "step") == [3, 4]
    headrace.export(small, out=tmp_path / "exported")
    for folder in (small / "model", tmp_path / "exported"):
        for name in (WEIGHTS, "adapter_config.json"):
            assert (folder / name).read_bytes() == (whole / "model" / name).read_bytes()

    ram = smallest_budget("merge", small / "model", "--out", tmp_path / "merged")
    run_json("merge", small / "model", "--out", tmp_path / "merged", "--ram", f"{ram}MiB")
    merged = load_adapter(model, small / "model").merge_and_unload().state_dict()
    for key, value in load_file(tmp_path / "merged" / "model.safetensors").items():
        # One of the two bf16 values that are next to the sum.
        assert torch.allclose(value.float(), merged[key], rtol=2**-7, atol=1e-8), key

    changed = run_cli(*job, "--out", small, "--lora-alpha", 3)
    assert "The adapter's lora_alpha was 8, but is now 3" in changed.stderr


def test_a_server_answers_with_the_adapter_that_a_request_names(tiny, tmp_path):
    folders = {
        "first": save_adapter(tiny, tmp_path / "a", trainable_token_indices=TOKENS),
        "second": save_adapter(tiny, tmp_path / "b", seed=1, r=3),
    }
    flags = [word for name, at in folders.items() for word in ("--adapter", f"{name}={at}")]
    models = {name: load_adapter(tiny, at) for name, at in folders.items()}
    models["base"] = reference.load(tiny)
    with serving(tiny, *flags, "--precision", "fp32", "--served-model-name", "base") as server:
        assert [card.id for card in server.client.models.list()] == ["base", "first", "second"]
        for name, model in models.items():
            body = {"prompt": IDS, "max_tokens": 0, "echo": True, "logprobs": 0}
            answer = server.post("/v1/completions", model=name, **body)
            assert answer["model"] == name
            assert answer["choices"][0]["logprobs"]["token_logprobs"][1:] == scores_of(model)
        refusal = server.ask("/v1/completions", {"model": "third", "prompt": IDS})
        assert refusal.status == 404
        assert "second" in refusal.text
    with headrace.LLM(tiny, adapter=folders, precision="fp32") as llm:
        assert our_scores(llm, adapter="second") == scores_of(models["second"])
        assert our_scores(llm) == scores_of(models["base"])


def test_template_tokens_are_trained_and_the_adapter_brings_its_template(gpt2, tmp_path):
    model = save_tiny_model(FAMILIES["gpt2"], tmp_path / "source", vocab_size=50260)
    tokenizer = json.loads((gpt2 / "tokenizer.json").read_text())
    for number, name in enumerate(["<|turn|>", "<|unused|>", "<|done|>"], 50257):
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": number, "content": name}
        )
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    data = write_rows(tmp_path / "data.jsonl", [{"prompt": "Hello", "completion": "Hi"}])
    job = ["train", model, data, "--lora", 2, "--chat-template", template, "--lr", 0.05]
    assert "--lora-tokens template" in run_cli(*job, "--out", tmp_path / "without").stderr
    run_json(*job, "--out", tmp_path / "run", "--lora-tokens", "template", "--steps", 25)
    config = json.loads((tmp_path / "run" / "model" / "adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"wte": [50257, 50259]}
    answer = run_json("generate", model, "Hello", "--adapter", tmp_path / "run" / "model")
    assert (answer["token_ids"], answer["finish_reason"]) == ([17250, 50259], "stop")


def test_an_adapter_stands_for_its_model_and_takes_no_second_one(tiny, tmp_path, capsys):
    adapter = save_adapter(tiny, tmp_path / "adapter")
    shutil.copy(tiny / "config.json", adapter)  # As some trainers save it.
    with headrace.LLM(adapter, precision="fp32") as llm:
        assert our_scores(llm) == scores_of(load_adapter(tiny, adapter))
    with pytest.raises(headrace.InputError, match="is an adapter already"):
        headrace.LLM(adapter, adapter=adapter)
    assert "another model" not in capsys.readouterr().err
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/other-7b")
    headrace.merge(tiny, adapter, out=tmp_path / "merged")
    assert "org/other-7b, which may be another model" in capsys.readouterr().err


def change_tensor(folder, change):
    tensors = load_file(folder / WEIGHTS)
    change(tensors, next(iter(tensors)))
    save_file(tensors, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"use_dora": True}, '"use_dora" is true'),
        ({"peft_type": "IA3"}, "Supported: LORA"),
        ({"bias": "all"}, '"bias" is "all"'),
        ({"init_lora_weights": "pissa"}, '"init_lora_weights" is "pissa"'),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alpha_pattern": {"(": 3}}, "no regular expression"),
        ({"trainable_token_indices": [999]}, "outside the model's vocabulary"),
        ({"trainable_token_indices": [3]}, 'trainable_tokens_delta" is missing'),
        (lambda tensors, key: tensors.pop(key), "It has no tensors for model.layers.0"),
        (lambda tensors, key: tensors.update(more=torch.ones(1)), "has no place in this model"),
        (lambda tensors, key: tensors.update({key: torch.ones(5, 9)}), "for another model"),
        (lambda tensors, key: tensors[key].fill_(torch.nan), "NaN or infinite"),
        (lambda tensors, key: tensors.clear(), "has no tensors"),
    ],
)
def test_a_bad_adapter_is_refused_with_its_cause(damage, message, tiny, token_rows, tmp_path):
    adapter = save_adapter(tiny, tmp_path / "adapter")
    if isinstance(damage, dict):
        edit_json(adapter / "adapter_config.json", **damage)
    else:
        change_tensor(adapter, damage)
    with pytest.raises(headrace.InputError, match=message):
        headrace.train(tiny, token_rows, adapter=adapter, out=tmp_path / "run")
    with pytest.raises(headrace.InputError, match=message):
        headrace.merge(tiny, adapter, out=tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 513}, "from 1 to 512"),
        ({"beta": 0.5}, "--beta needs --objective dpo"),
        ({"lora_alpha": 4}, "--lora-alpha needs --lora"),
        ({"lora": 4, "lora_modules": "q_proj,query"}, 'no projection "query"\n  It has: down_proj'),
        ({"lora": 4, "adapter": True}, "--lora differs from the adapter"),
        ({"lora_modules": "q_proj", "adapter": True}, "--lora-modules differs"),
    ],
)
def test_flags_that_cannot_work_are_refused(options, message, tiny, token_rows, tmp_path):
    if "adapter" in options:
        options = options | {"adapter": save_adapter(tiny, tmp_path / "adapter")}
    with pytest.raises(headrace.InputError, match=message):
        headrace.train(tiny, token_rows, out=tmp_path / "run", **options)
