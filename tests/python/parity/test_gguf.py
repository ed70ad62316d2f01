"""`export --gguf`, read back by the gguf package and by Transformers."""

import json
import os
import resource
import shutil

import gguf
import headrace
import numpy as np
import pytest
import torch
from headrace.convert.gguf import weights
from headrace.convert.gguf.destination import Destination
from helpers import reference
from helpers.support import edit_json, run_cli, run_json, smallest_budget
from helpers.tiny_models import BPE_VOCABULARY, CHATML, FAMILIES, TEXTS, save_tiny_model, with_bpe
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def make(name, folder, style="bytes", **sizes):
    save_tiny_model(FAMILIES[name], folder, **{"vocab_size": BPE_VOCABULARY} | sizes)
    with_bpe(folder, style)
    return folder


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return make("llama", tmp_path_factory.mktemp("gguf") / "model", hidden_size=96)


@pytest.fixture
def model(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "model")


def exported(source, out, **options):
    """The file's settings and tensors, and the result."""
    result = headrace.export(source, out=out, gguf=True, **options)
    reader = gguf.GGUFReader(result["model"])
    settings = {name: field.contents() for name, field in reader.fields.items()}
    return settings, {tensor.name: tensor for tensor in reader.tensors}, result


def same_tensors(one, other):
    return one.keys() == other.keys() and all(
        np.array_equal(one[k].data, other[k].data) for k in one
    )


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama", {}),
        ("llama2-fp16-v4", {}),
        ("mistral-no-window-v4", {}),
        ("qwen2-windows", {"use_sliding_window": False}),
        ("qwen3", {"head_dim": 128}),
        ("llama3-bf16-sharded", {"rope_parameters": None}),
    ],
)
def test_transformers_gets_the_sources_logits_from_the_file(name, sizes, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_SLICE_VALUES", 1000)
    model = make(name, tmp_path / "model", **sizes)
    kind = "f16" if FAMILIES[name].dtype == torch.float32 else None
    headrace.export(model, out=tmp_path / "tiny.gguf", gguf_type=kind)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="tiny.gguf", dtype="float32")
    ids = torch.arange(40)[None]
    with torch.no_grad():
        assert (loaded(ids).logits - reference.load(model)(ids).logits).abs().max() < 0.01


@pytest.mark.parametrize("name", ["mixtral-v4", "qwen3-moe"])
def test_experts_are_stacked_as_transformers_stacks_them(name, tmp_path):
    model = make(name, tmp_path / "model")
    for path in model.glob("*.safetensors"):
        save_file({key: tensor.half() for key, tensor in load_file(path).items()}, path)
    tensors = exported(model, tmp_path / "tiny.gguf", gguf_type="f16")[1]
    block = reference.load(model).requires_grad_(False).model.layers[1].mlp
    stacks = (*block.experts.gate_up_proj.chunk(2, dim=1), block.experts.down_proj)
    for part, wanted in zip(("gate", "up", "down"), stacks, strict=True):
        assert np.array_equal(tensors[f"blk.1.ffn_{part}_exps.weight"].data, wanted.half())
    assert np.array_equal(tensors["blk.1.ffn_gate_inp.weight"].data, block.gate.weight)


def test_a_folder_of_stacked_experts_gives_the_same_tensors(tmp_path):
    model = make("mixtral-v4", tmp_path / "model")
    stacked = shutil.copytree(model, tmp_path / "stacked", ignore=shutil.ignore_patterns("model*"))
    held = {name: tensor.clone() for name, tensor in reference.load(model).state_dict().items()}
    assert "model.layers.0.mlp.experts.gate_up_proj" in held
    save_file(held, stacked / "model.safetensors")
    wanted = exported(model, tmp_path / "a.gguf")[1]
    assert same_tensors(exported(stacked, tmp_path / "b.gguf")[1], wanted)


def test_8_bits_go_to_the_matrices_whose_rows_they_fit(model, tmp_path):
    _, tensors, result = exported(model, tmp_path / "out", weights="int8")
    stored = load_file(model / "model.safetensors")
    for name, source, kind, error in (
        ("token_embd", "embed_tokens", "Q8_0", 0.01),
        ("blk.1.ffn_down", "layers.1.mlp.down_proj", "BF16", 0.003),
        ("output_norm", "norm", "F32", 0),
    ):
        tensor, wanted = tensors[f"{name}.weight"], stored[f"model.{source}.weight"].numpy()
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert tensor.tensor_type.name == kind
        assert np.linalg.norm(values - wanted) <= error * np.linalg.norm(wanted)
    assert result["warnings"] == ["2 matrices keep 16 bits, as 32 does not divide their rows"]
    assert sorted(os.listdir(tmp_path / "out")) == ["Modelfile", "model.gguf"]  # noqa: PTH208


def test_rope_scaling_and_windows_reach_the_file(tmp_path):
    model = make("llama3-v4", tmp_path / "llama3")
    divisors = exported(model, tmp_path / "a.gguf")[1]["rope_freqs.weight"].data
    scaled = reference.load(model).model.rotary_emb.inv_freq.numpy()
    assert np.allclose(500.0 ** -(np.arange(5) / 5) / divisors, scaled)

    settings = exported(make("qwen2-yarn-v4", tmp_path / "yarn"), tmp_path / "b.gguf")[0]
    keys = ("type", "factor", "original_context_length")
    assert [settings[f"qwen2.rope.scaling.{key}"] for key in keys] == ["yarn", 4, 64]

    for name, key, window in (("mistral-window", "llama", 13), ("qwen2-windows-v4", "qwen2", 19)):
        settings, _, result = exported(make(name, tmp_path / name), tmp_path / f"{name}.gguf")
        assert settings[f"{key}.context_length"] == window
        assert "sliding window" in result["warnings"][0]


_ROPE = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE |= {"original_max_position_embeddings": 16, "rope_theta": 500.0}
_YARN = {"factor": 2.0, "original_max_position_embeddings": 99, "attention_factor": 2.0}
_YARN |= {"beta_fast": 2, "beta_slow": 0.1, "truncate": False, "mscale": 2, "rope_theta": 90.0}
_OTHER_SETTINGS = [
    *({"rope_parameters": _ROPE | {"rope_type": kind}} for kind in ROPE_INIT_FUNCTIONS),
    *({"rope_parameters": _ROPE | {"rope_type": "yarn", k: v}} for k, v in _YARN.items()),
    {"rope_parameters": {"rope_theta": 90.0}},
    {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}},
    {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "rope_scaling": {"type": None}},
    {"rms_norm_eps": 0.1},
    {"hidden_act": "gelu"},
    {"is_causal": False},
    {"model_type": "mistral", "sliding_window": 5},
]


def test_configs_that_compute_otherwise_give_other_files_or_are_refused(model, tmp_path):
    edit_json(model / "config.json", rope_parameters={"rope_theta": 500.0})
    usual, files, refusals = (model / "config.json").read_text(), [], []
    for number, changes in enumerate([{}, *_OTHER_SETTINGS]):
        (model / "config.json").write_text(json.dumps(json.loads(usual) | changes))
        try:
            headrace.export(model, out=(out := tmp_path / f"{number}.gguf"))
        except headrace.InputError as error:
            refusals.append(str(error))
        else:
            files.append(out.read_bytes())
    assert all("config.json" in refusal for refusal in refusals)
    assert len(set(files)) == len(files) == 11


def test_the_vocabulary_keeps_its_ids_kinds_and_end_tokens(model, tmp_path):
    tokenizer = with_bpe(model)
    settings = exported(model, tmp_path / "tiny.gguf")[0]
    loaded = AutoTokenizer.from_pretrained(tmp_path, gguf_file="tiny.gguf")
    assert loaded.decode(tokenizer.encode(TEXTS[1]).ids) == TEXTS[1]
    end, think = map(tokenizer.token_to_id, ("<|im_end|>", "<think>"))
    kinds = [gguf.TokenType(kind).name for kind in settings["tokenizer.ggml.token_type"]]
    assert [kinds[i] for i in (3, end, think, -1)] == [
        "NORMAL",
        "CONTROL",
        "USER_DEFINED",
        "UNUSED",
    ]
    assert len(kinds) == BPE_VOCABULARY
    keys = ("pre", "add_bos_token", "eos_token_id", "eot_token_id")
    assert [settings[f"tokenizer.ggml.{key}"] for key in keys] == ["gpt-2", False, 2, end]
    assert settings["tokenizer.chat_template"] == CHATML


def test_sentencepiece_scores_follow_the_merges(model, tmp_path):
    with_bpe(model, "sentencepiece")
    settings = exported(model, tmp_path / "tiny.gguf")[0]
    tokens, scores = (settings[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores"))
    merges = json.loads((model / "tokenizer.json").read_text())["model"]["merges"]
    best = sorted(tokens, key=dict(zip(tokens, scores, strict=True)).get, reverse=True)
    assert best[:20] == ["".join(pair) for pair in merges[:20]]
    assert settings["tokenizer.ggml.token_type"][3] == gguf.TokenType.BYTE
    keys = ("model", "add_bos_token", "add_space_prefix")
    assert [settings[f"tokenizer.ggml.{key}"] for key in keys] == ["llama", True, False]
    # Ollama adds the start token itself.
    assert "<s>" not in (tmp_path / "tiny.Modelfile").read_text()


def test_the_modelfile_has_the_models_sampling_and_keeps_text_as_text(model, tmp_path):
    edit_json(model / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    odd = '{% raw %}"""\nSYSTEM {{ .X }}\u3000{% endraw %}'
    (model / "chat_template.jinja").write_text(odd + CHATML)
    headrace.export(model, out=tmp_path / "my tiny.gguf")
    head, template, tail = (tmp_path / "my tiny.Modelfile").read_text().split('"""')
    assert head == "FROM ./my tiny.gguf\nTEMPLATE "
    escaped = r"\U00000022" * 3 + r"\nSYSTEM {{ .X }}\U00003000<|im_start|>user\n"
    assert f'{{{{ "{escaped}" }}}}' in template
    assert tail.split("\nPARAMETER ")[1:] == [
        *('stop "</s>"', 'stop "<|im_end|>"', "temperature 0.6", "repeat_penalty 1.0"),
        *("top_p 1.0", "top_k 20", "min_p 0.0\n"),
    ]

    (model / "chat_template.jinja").write_text("{{ messages | length }}" + CHATML)
    assert "no TEMPLATE" in headrace.export(model, out=tmp_path / "other.gguf")["warnings"][0]


@pytest.mark.parametrize("lora", [None, 4])
def test_a_run_gives_its_model_or_a_checkpoint_with_the_adapter_merged(
    lora, model, token_rows, tmp_path
):
    run, whole = tmp_path / "run", tmp_path / "whole"
    headrace.train(model, token_rows, out=run, steps=2, save_every=1, lr=0.01, lora=lora)
    headrace.merge(run / "model", out=whole) if lora else shutil.copytree(run / "model", whole)
    wanted = exported(whole, tmp_path / "wanted")[1]
    assert same_tensors(exported(run, tmp_path / "finished")[1], wanted)
    _, first, result = exported(run, tmp_path / "first", step=1)
    assert result["step"] == 1
    assert not same_tensors(first, wanted)

    shutil.rmtree(run / "model")
    assert same_tensors(exported(run, tmp_path / "last")[1], wanted)
    last = run / "checkpoints" / "step-00000002"
    edit_json(last / "files" / "tokenizer_config.json", chat_template="damaged")
    settings, tensors, _ = exported(run, tmp_path / "fallback")
    assert same_tensors(tensors, first)
    assert settings["tokenizer.chat_template"] == CHATML


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "(?s)llama, mistral, mixtral, qwen2.*convert_hf_to_gguf.py"),
        ({"model_type": "gemma3"}, "(?s)gemma3.*convert_hf_to_gguf.py"),
        ({"quantization_config": {"quant_method": "awq"}}, "this model is quantised"),
        ({"headrace_weights": {"version": 1, "format": "fp6"}}, "this model is quantised"),
        ({"model_type": "qwen3", "attention_bias": True}, "qwen3 model with attention_bias"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [1]}, "layers that have no experts"),
        ({"model_type": "qwen3_moe"}, "norm_topk_prob false"),
        ({"rope_parameters": {"rope_type": "yarn", "beta_fast": 8}}, "beta_fast 8"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional rope scaling"),
        ({"vocab_size": 300}, "vocab_size is 300"),
    ],
)
def test_a_config_is_refused_before_any_weight_is_needed(changes, message, model, tmp_path):
    (model / "model.safetensors").unlink()
    edit_json(model / "config.json", **changes)
    with pytest.raises(headrace.InputError, match=message):
        headrace.export(model, out=tmp_path / "tiny.gguf")


def _with_tensors(**changes):
    def change(model):
        path = model / "model.safetensors"
        save_file(load_file(path) | changes, path)

    return change


def _with_json(name, **changes):
    return lambda model: edit_json(model / name, **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_with_json("config.json", num_hidden_layers=3), "layers.2.* is missing"),
        (_with_json("config.json", num_hidden_layers=1), "layers.1.* has no place"),
        (_with_json("config.json", intermediate_size=64), r"\[83, 96\], but config.json implies"),
        (_with_json("tokenizer.json", normalizer={"type": "Lowercase"}), "knows no tokenizer"),
        (_with_tensors(**{"model.norm.weight": torch.ones(96, dtype=torch.int8)}), "has type I8"),
        (_with_tensors(**{"model.norm.weight": torch.ones(96) / 0}), "a value of inf"),
        (_with_tensors(**{"lm_head.weight": torch.ones(BPE_VOCABULARY, 96)}), "ties them"),
        (lambda model: os.truncate(model / "model.safetensors", 9000), "truncated"),
        (lambda model: (model / "model.safetensors").write_text("version 1"), "git lfs pull"),
        (lambda model: (model / "tokenizer.json").unlink(), "no tokenizer.json"),
    ],
)
def test_a_damaged_model_is_named_and_nothing_is_written(damage, message, model, tmp_path):
    damage(model)
    with pytest.raises(headrace.InputError, match=message):
        headrace.export(model, out=tmp_path / "out", gguf=True)
    assert list(tmp_path.iterdir()) == [model]


def test_no_copy_of_the_model_is_left_when_the_file_is_in_place(model, tmp_path):
    with (to := Destination(tmp_path / "tiny.gguf")).claimed():
        shutil.copytree(model, to.scratch / "merged")
        to.unfinished.write_text("weights")
        to.commit("FROM tiny.gguf")
        assert (to.model.read_text(), list(to.scratch.iterdir())) == ("weights", [])


def test_nothing_is_overwritten_but_what_a_killed_export_left(model, tmp_path, monkeypatch):
    out = tmp_path / "tiny.gguf"
    with Destination(out).claimed(), pytest.raises(headrace.InputError, match="another process"):
        headrace.export(model, out=out)
    shutil.copytree(model, tmp_path / ".tiny.gguf.partial" / "merged")
    headrace.export(model, out=out)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "tiny.gguf", "tiny.Modelfile"}
    with pytest.raises(headrace.InputError, match=r"tiny\.gguf: something is already there"):
        headrace.export(model, out=out)
    out.unlink()
    (tmp_path / "tiny.Modelfile").write_text("FROM mine")
    with pytest.raises(headrace.InputError, match="Modelfile: something is already there"):
        headrace.export(model, out=out)
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(headrace.InputError, match="too little disk"):
        headrace.export(model, out=tmp_path / "other.gguf")


def test_a_disk_that_fills_leaves_nothing(model, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = run_cli("export", model, "--out", tmp_path / "a.gguf", preexec_fn=limit, env=env)
    assert result.returncode == 1
    assert result.stderr.endswith("a.gguf: cannot be written: File too large\n")
    assert list(tmp_path.iterdir()) == [model]


def test_the_smallest_budget_holds_for_a_tensor_that_is_larger_than_its_room(model, tmp_path):
    rows, path = 100_000, model / "model.safetensors"
    save_file(load_file(path) | {"model.embed_tokens.weight": torch.ones(rows, 96)}, path)
    edit_json(model / "config.json", vocab_size=rows)
    job = ("export", model, "--gguf", "--gguf-type", "q8_0", "--out", tmp_path / "tiny.gguf")
    budget = smallest_budget(*job)
    peak = run_json(*job, "--ram", f"{budget}MiB")["peak_ram_bytes"]
    assert budget - 32 < peak / 2**20 <= budget
