"""A change far under one step of a 16-bit weight is still there after a merge or an export."""

import dataclasses
import json

import gguf
import headrace
import pytest
import torch
from helpers.adapters import WEIGHTS, load_adapter, save_adapter
from helpers.tiny_models import BPE_VOCABULARY, FAMILIES, save_tiny_model, with_bpe
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
SIZES = {"hidden_size": 144, "intermediate_size": 1024, "vocab_size": BPE_VOCABULARY}
TABLE, UP = "model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"
IN_GGUF = {TABLE: "token_embd.weight", UP: "blk.1.ffn_up.weight"}
UNTOUCHED = {"model.layers.0.mlp.down_proj.weight": "blk.0.ffn_down.weight"}


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def tuned(request, tmp_path_factory):
    """A model, an adapter that moves it by a twentieth of a step or so, and PEFT's sum in fp32."""
    folder, dtype = tmp_path_factory.mktemp("tuned"), DTYPES[request.param]
    family = dataclasses.replace(FAMILIES["llama"], dtype=dtype)
    model = save_tiny_model(family, folder / "model", **SIZES)
    with_bpe(model)
    step, tokens = torch.finfo(dtype).eps, list(range(BPE_VOCABULARY))
    settings = {"target_modules": ["up_proj"], "trainable_token_indices": tokens}
    adapter = save_adapter(model, folder / "adapter", lora_alpha=3 * step, **settings)
    tensors, table = load_file(adapter / WEIGHTS), weights_of(model)[TABLE].float()
    for name in tensors:
        if name.endswith("tokens_delta"):
            tensors[name] = table + step / 200 * torch.randn_like(table)
    save_file(tensors, adapter / WEIGHTS)
    return model, adapter, load_adapter(model, adapter).merge_and_unload().state_dict()


def assert_keeps_the_change(written, start, exact, dtype):
    change = exact - start.float()

    def share(values):
        return float(((values.float() - start.float()) * change).sum() / change.square().sum())

    assert share(written) == pytest.approx(1, abs=0.06)
    assert share(exact.to(start.dtype)) < 0.4
    limits = torch.finfo(dtype)
    assert ((written - exact).abs() <= limits.eps * exact.abs().clamp(min=limits.tiny)).all()


@pytest.mark.parametrize("tuned", DTYPES, indirect=True)
def test_a_merge_keeps_a_small_change_and_the_bits_of_all_else(tuned, tmp_path):
    model, adapter, exact = tuned
    headrace.merge(adapter, out=tmp_path / "one", threads=1)
    merged, start = weights_of(tmp_path / "one"), weights_of(model)
    dtype = start[UP].dtype
    assert f"torch.{json.loads((tmp_path / 'one' / 'config.json').read_text())['dtype']}" == str(
        dtype
    )
    for name, tensor in start.items():
        if name == TABLE or "up_proj" in name:
            assert_keeps_the_change(merged[name], tensor, exact[name], dtype)
        else:
            assert torch.equal(merged[name].view(torch.int16), tensor.view(torch.int16)), name

    headrace.merge(adapter, out=tmp_path / "three", threads=3, ram="64GiB")
    assert all(map(torch.equal, weights_of(tmp_path / "three").values(), merged.values()))


@pytest.mark.parametrize(
    ("tuned", "kind"), [("bf16", "bf16"), ("bf16", "f16"), ("f16", "f16")], indirect=["tuned"]
)
@pytest.mark.parametrize("given", ["adapter", "fp32 model"])
def test_a_16_bit_gguf_keeps_a_small_change(given, kind, tuned, tmp_path):
    model, source, exact = tuned
    start, dtype = weights_of(model), DTYPES[kind]
    if given == "fp32 model":
        source = headrace.merge(source, out=tmp_path / "exact", precision="fp32")["model"]
    headrace.export(source, out=tmp_path / "tuned.gguf", gguf_type=kind)
    written = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(tmp_path / "tuned.gguf").tensors
    }
    for name, own in IN_GGUF.items():
        assert_keeps_the_change(written[own], start[name], exact[name], dtype)
    for name, own in UNTOUCHED.items():
        assert torch.equal(written[own], start[name].to(dtype).float())


def test_a_tensor_in_another_type_than_its_models_is_copied(tmp_path):
    family = dataclasses.replace(FAMILIES["llama"], dtype=torch.bfloat16)
    model, name = (
        save_tiny_model(family, tmp_path / "model"),
        "model.layers.0.input_layernorm.weight",
    )
    start = weights_of(model)
    start[name] = start[name].float() + 1e-4
    save_file(start, model / "model.safetensors", {"format": "pt"})
    headrace.merge(save_adapter(model, tmp_path / "adapter"), out=tmp_path / "merged")
    merged = weights_of(tmp_path / "merged")
    assert merged.keys() == start.keys()
    assert all(torch.equal(merged[key], start[key]) != ("proj" in key) for key in start)


def test_a_sum_that_its_type_cannot_hold_is_refused(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path / "adapter", lora_alpha=1e9)
    with pytest.raises(headrace.InputError, match=r"too large for its type\n.*--precision fp32"):
        headrace.merge(adapter, out=tmp_path / "merged", precision="fp16")
    assert not (tmp_path / "merged").exists()
