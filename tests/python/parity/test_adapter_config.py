"""Every key of adapter_config.json, the names in an adapter, and PEFT's copies of the tables."""

import dataclasses
import json
import shutil

import headrace
import peft
import pytest
import torch
from helpers import reference
from helpers.adapters import TOKENS, WEIGHTS, load_adapter, our_scores, save_adapter, scores_of
from helpers.support import STORED, edit_json, random_rows, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = "adapter_config.json"
# For each of PEFT's keys, a value other than the adapter's own.
LOADED = {
    "lora_alpha": 3,
    "lora_dropout": 0.5,
    "use_rslora": True,
    "alpha_pattern": {r"1\.mlp\..*": 30},
    "init_lora_weights": "gaussian",
    "base_model_name_or_path": "tiny",
    "revision": "main",
    "task_type": None,
    "auto_mapping": {"base_model_class": "LlamaForCausalLM", "parent_library": "transformers"},
    "peft_version": "0.1.0",
    "inference_mode": False,
    "runtime_config": {"ephemeral_gpu_offload": True},
    "megatron_config": {"tensor_model_parallel_size": 1},
    "megatron_core": "megatron.other",
    "fan_in_fan_out": True,
    "layers_pattern": "layers",
    "layers_to_transform": [0, 1],
    "ensure_weight_tying": True,
    "loftq_config": {"loftq_bits": 4},
    "eva_config": {"rho": 2},
    "corda_config": {"corda_method": "ipm"},
    "astra_config": {"verbose": True},
    "lora_ga_config": {"scale": "stable"},
    "qalora_group_size": 4,
}
REFUSED = [
    ("peft_type", "LOHA"),
    ("r", 4),
    ("rank_pattern", {"q_proj": 2}),
    ("target_modules", ["q_proj"]),
    ("target_modules", ".*(?<!k)_proj"),
    ("target_modules", r"(?!.*mlp).*"),
    ("target_modules", "(.*)*" * 40 + "x"),
    ("exclude_modules", ["layers.1.mlp.up_proj"]),
    ("exclude_modules", ".*mlp.*"),
    ("layers_to_transform", 1),
    ("bias", "lora_only"),
    ("init_lora_weights", "olora"),
    ("trainable_token_indices", "all"),
    ("modules_to_save", ["norm"]),
    ("target_parameters", ["mlp.up_proj.weight"]),
    ("layer_replication", [[0, 2], [1, 2]]),
    ("alora_invocation_tokens", [5]),
    *((key, True) for key in ("lora_bias", "use_dora", "use_qalora")),
    *((key, {"on": 1}) for key in ("use_bdlora", "arrow_config", "kasa_config")),
    *((key, {"on": 1}) for key in ("monteclora_config", "velora_config")),
    ("a_later_feature", 0.5),
]


def scores(model, adapter):
    with headrace.LLM(model, adapter=adapter, precision="fp32") as llm:
        return our_scores(llm)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = save_tiny_model(FAMILIES["llama"], tmp_path_factory.mktemp("plain") / "tiny")
    return model, save_adapter(
        model, model.with_name("adapter"), target_modules=["q_proj", "up_proj"]
    )


def test_every_key_of_pefts_is_tried():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= {
        *LOADED,
        *dict(REFUSED),
    }


def test_the_keys_that_load_give_pefts_scores(plain, tmp_path):
    model, adapter = plain[0], shutil.copytree(plain[1], tmp_path / "adapter")
    edit_json(adapter / CONFIG, **LOADED | {"megatron_config": None})  # PEFT would import Megatron.
    expected = scores_of(load_adapter(model, adapter))
    edit_json(adapter / CONFIG, **LOADED, off=False, empty=[], absent=None)
    assert scores(model, adapter) == expected


def test_the_other_keys_are_refused_by_name(plain, tmp_path):
    for key, value in REFUSED:
        adapter = shutil.copytree(plain[1], tmp_path / "adapter", dirs_exist_ok=True)
        edit_json(adapter / CONFIG, **{key: value})
        with pytest.raises(headrace.InputError, match=f'{CONFIG}: "{key}" is'):
            headrace.merge(adapter, out=tmp_path / "merged")


@pytest.mark.parametrize(
    ("name", "tokens"), [("llama", None), ("llama", TOKENS), ("llama2-fp16-v4", None)]
)
def test_copies_of_the_tables_load_unless_they_differ(name, tokens, tmp_path):
    model, adapter = save_tiny_model(FAMILIES[name], tmp_path / "model"), tmp_path / "adapter"
    settings = {"init_lora_weights": False, "trainable_token_indices": tokens}
    adapted = peft.get_peft_model(reference.load(model), peft.LoraConfig(**settings))
    adapted.save_pretrained(adapter, save_embedding_layers=True)
    assert scores(model, adapter) == scores_of(adapted)

    tensors = load_file(adapter / WEIGHTS)
    copies = [key for key in tensors if key.endswith("weight") and "lora" not in key]
    assert len(copies) == 2
    for key in copies:
        trained = tensors[key].clone()
        trained[-1, -1] += 1e-6
        for other in (trained, torch.cat([tensors[key], trained[:1]])):
            save_file(tensors | {key: other}, adapter / WEIGHTS)
            with pytest.raises(headrace.InputError, match=f'{key}" differs from the model'):
                headrace.merge(adapter, out=tmp_path / "merged")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    data = write_rows(folder / "data.jsonl", random_rows(4))
    return save_tiny_model(FAMILIES["qwen3.5"], folder / "model"), data


def loaded_by_peft(adapter):
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)


def test_a_new_adapter_for_qwen3_5_loads_as_its_task_type_says(qwen, tmp_path):
    options = {"lora": 2, "lora_tokens": TOKENS, "steps": 2, "lr": 0.03, "precision": "fp32"}
    headrace.train(*qwen, out=tmp_path, **options)
    ours = scores(qwen[0], tmp_path / "model")
    assert ours == scores_of(loaded_by_peft(tmp_path / "model"))
    assert ours != scores_of(reference.load(qwen[0]))
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(reference.load(qwen[0]), tmp_path / "model")


def test_patterns_match_the_names_of_the_adapters_own_class_which_it_keeps(qwen, tmp_path):
    alone = AutoModelForCausalLM.from_pretrained(qwen[0], dtype=torch.float32)
    patterns = {"alpha_pattern": {"^model.layers.0.mlp.up_proj": 40}}
    patterns["rank_pattern"] = {r"^model\.layers\.2\..*": 3}
    config = peft.LoraConfig(
        "CAUSAL_LM", target_modules=["up_proj"], init_lora_weights=False, **patterns
    )
    adapted = peft.get_peft_model(alone, config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert scores(qwen[0], tmp_path / "adapter") == scores_of(adapted)

    headrace.train(tmp_path / "adapter", qwen[1], out=tmp_path / "run", lr=0, precision="fp32")
    assert scores_of(loaded_by_peft(tmp_path / "run" / "model")).expected == scores_of(adapted)


def test_an_adapter_with_other_names_than_the_models_keeps_its_alphas(plain, token_rows, tmp_path):
    model, adapter = plain[0], shutil.copytree(plain[1], tmp_path / "adapter")
    edit_json(adapter / CONFIG, alpha_pattern={"^model.layers.1.mlp.up_proj": 40})
    expected = scores_of(load_adapter(model, adapter))
    edit_json(adapter / CONFIG, alpha_pattern={"^language_model.model.layers.1.mlp.up_proj": 40})
    tensors = load_file(adapter / WEIGHTS).items()
    renamed = {key.replace("model.layers", "language_model.model.layers"): t for key, t in tensors}
    save_file(renamed, adapter / WEIGHTS)
    headrace.train(adapter, token_rows, out=tmp_path / "run", lr=0, precision="fp32")
    assert scores(model, tmp_path / "run" / "model") == expected


def test_a_run_with_the_multimodal_names_exports_and_resumes(tmp_path):
    """stored/qwen3_5-adapter-run.tar.xz is never rewritten: b839aa7 wrote its DPO run."""
    shutil.unpack_archive(STORED / "qwen3_5-adapter-run.tar.xz", tmp_path)
    model, run = tmp_path / "model", tmp_path / "run"
    headrace.export(run, out=tmp_path / "first")
    assert scores(model, tmp_path / "first") == scores_of(load_adapter(model, tmp_path / "first"))

    options = json.loads((tmp_path / "options.json").read_text())
    headrace.train(model, tmp_path / "pairs.jsonl", out=run, **options)
    assert (run / "metrics.jsonl").read_text().count("\n") == 1
    assert scores_of(loaded_by_peft(run / "model")).expected == scores_of(
        load_adapter(model, tmp_path / "finished")
    )
