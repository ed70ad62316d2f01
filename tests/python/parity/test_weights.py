"""int8, FP6 and int4 weights. The reference is Transformers, on what a folder's bytes stand for.

stored/weights-v1.tar.xz and weights-int4-v1.tar.xz are never rewritten. Each holds a tiny model
with random weights, as it was and quantised.
"""

import collections
import shutil
from pathlib import Path

import headrace
import ml_dtypes
import numpy
import pytest
import torch
from helpers import reference
from helpers.adapters import TOKENS, load_adapter, our_scores, save_adapter, scores_of
from helpers.greedy import GREEDY, assert_greedy, random_prompts
from helpers.rounding import INT8_INPUTS, assert_bf16_scores
from helpers.steps import RECIPE, assert_same_steps
from helpers.support import STORED, edit_json, random_rows, read_rows, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import load_file, save_file

FORMATS = ["int8", "fp6", "int4"]
LEVELS = torch.tensor([-64, -47, -36, -28, -21, -14, -8, -3, 2, 8, 14, 20, 27, 35, 45, 56.0])
# By the lines of a slab: the format, and the most that its values may be off.
BY_LINES = {17: ("int8", 0.007), 13: ("fp6", 0.03), 9: ("int4", 0.09)}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def decode(data, rows, cols):
    """As docs/weights.md lays it out. It also returns the error that it allows."""
    lines = data.view(-(-rows // 16), -(-cols // 64), -1, 16, 4)
    scales = lines[:, :, 0].contiguous().view(torch.bfloat16).float()
    codes = lines[:, :, 1:]
    weights, error = BY_LINES[lines.shape[2]]
    if weights == "int4":
        values = LEVELS[torch.cat([codes & 15, codes >> 4], 2).long()]
    elif weights == "fp6":
        low, middle, high = (codes >> 6).split(4, 2)
        codes = torch.cat([codes & 63, low | middle << 2 | high << 4], 2)
        values = torch.from_numpy(codes.numpy().view(ml_dtypes.float6_e2m3fn).astype(numpy.float32))
    else:
        values = codes.float() - 128
    groups = values.permute(0, 3, 1, 2, 4).reshape(-1, 32) * scales.transpose(1, 2).reshape(-1, 1)
    return groups.view(len(lines) * 16, -1)[:rows, :cols], error


def save_decoded(source, quantised, folder):
    """A plain model with the values of the quantised one, which are near the source's."""
    originals, parts = reference.load(source).state_dict(), collections.defaultdict(dict)
    for label, data in load_file(quantised / "model.safetensors").items():
        name, _, rows = label.removesuffix("]").partition("[")
        rows = slice(*map(int, rows.split(":"))) if rows else slice(0, None)
        original = originals[name][rows]
        if data.dtype == torch.uint8:
            turned = ".c_" in name  # GPT-2's projections
            data, error = decode(data, *(original.T if turned else original).shape)
            data = data.T if turned else data
            assert (data - original).norm() < error * original.norm()
        else:
            assert torch.equal(data.float(), original)
        parts[name][rows.start] = data.float()
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    tensors = {name: torch.cat([own[at] for at in sorted(own)]) for name, own in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def make_models(tmp_path, name, weights, **sizes):
    source = save_tiny_model(FAMILIES[name], tmp_path / "source", **sizes)
    headrace.quantize(source, weights=weights, out=tmp_path / weights)
    return source, tmp_path / weights, save_decoded(source, tmp_path / weights, tmp_path / "plain")


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("name", ["llama", "llama2-fp16-v4", "qwen3", "gpt2-untied"])
def test_a_quantised_model_generates_as_transformers_does_with_its_values(name, weights, tmp_path):
    source, quantised, plain = make_models(tmp_path, name, weights)
    model, prompts = reference.load(plain), random_prompts(70, 1, 33)
    for folder, options in ((quantised, {}), (source, {"weights": weights})):
        with headrace.LLM(folder, precision="fp32", **options) as llm:
            assert llm.plan["weights"] == weights
            answers = llm.generate(prompts, max_tokens=6, **GREEDY)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(model, prompt, answer)
    with headrace.LLM(quantised) as llm:
        assert our_scores(llm) == pytest.approx(scores_of(model).expected, abs=0.1)
    assert_bf16_scores(quantised, plain, INT8_INPUTS)


@pytest.mark.parametrize("weights", FORMATS)
def test_neither_the_place_of_the_weights_nor_the_batch_changes_a_bit(weights, tmp_path):
    # Its matrices are loaded in several slices.
    source = save_tiny_model(FAMILIES["llama"], tmp_path / "source", intermediate_size=40_000)
    sizes = headrace.quantize(source, weights=weights, out=tmp_path / weights)
    assert sizes["bytes"] / sizes["parameters"] == pytest.approx(
        # In int4, the down projections of the first layer and of the last are in FP6.
        {"int8": 8.5, "fp6": 6.5, "int4": (2 * 4.5 + 6.5) / 3}[weights] / 8 * 64 / 60,
        rel=0.01,
    )
    prompts = random_prompts(40, 1, 9)
    with headrace.LLM(source, weights=weights) as llm:
        alone = [llm.generate(prompt, max_tokens=3, **GREEDY)[0].logprobs for prompt in prompts]
    small = {"device": "simulated", "max_length": 64, "micro_batch_tokens": 8}
    for folder, options in ((tmp_path / weights, {}), (tmp_path / weights, small), (source, small)):
        if options:
            with pytest.raises(headrace.InputError, match="smallest budget") as refusal:
                headrace.LLM(folder, weights=weights, vram="1KiB", **options)
            options = options | {
                "vram": str(refusal.value).rpartition("--vram ")[2].split()[0].strip(".")
            }
        with headrace.LLM(folder, weights=weights, **options) as llm:
            together = llm.generate(prompts, max_tokens=3, **GREEDY)
        assert [answer.logprobs for answer in together] == alone


@pytest.mark.parametrize(
    ("name", "weights"), [("llama", "fp6"), ("gpt2", "int8"), ("qwen3", "int4")]
)
def test_an_adapter_trains_over_quantised_weights_as_pefts_does(name, weights, tmp_path):
    source, quantised, plain = make_models(tmp_path, name, weights)
    start = save_adapter(plain, tmp_path / "start", trainable_token_indices=TOKENS)
    rows = random_rows(30)
    data = write_rows(tmp_path / "data.jsonl", rows)
    expected = reference.train(load_adapter(plain, start, trainable=True), rows, **RECIPE)
    options = {"adapter": start, "no_shuffle": True, "weights": weights, **RECIPE}
    headrace.train(quantised, data, out=tmp_path / "exact", precision="fp32", **options)
    assert_same_steps(read_rows(tmp_path / "exact" / "metrics.jsonl"), expected)
    with headrace.LLM(tmp_path / "exact" / "model", precision="fp32") as llm:
        assert our_scores(llm) == scores_of(load_adapter(plain, tmp_path / "exact" / "model"))

    losses = []
    for folder in (quantised, source):
        headrace.train(folder, data, out=f"{folder}-run", **options)
        losses.append([line["loss"] for line in read_rows(Path(f"{folder}-run/metrics.jsonl"))])
    assert losses[0] == losses[1] == pytest.approx([line["loss"] for line in expected], rel=0.01)
    with pytest.raises(headrace.InputError, match=f"--weights was {weights}"):
        headrace.train(source, data, out=f"{source}-run", **options | {"weights": "bf16"})


def test_each_format_has_a_lasting_cache_of_its_own(tiny, tmp_path):
    def cached(weights):
        with headrace.LLM(tiny, weights=weights, kv_dir=tmp_path / "kv", kv_load="always") as llm:
            return llm.generate(list(range(70)), max_tokens=1)[0].cached_tokens

    assert [cached(weights) for weights in ("bf16", "int8", "fp6", "int8")] == [0, 0, 0, 64]


@pytest.mark.parametrize("weights", FORMATS)
def test_a_stored_folder_still_opens(weights, tmp_path):
    archive = "weights-int4-v1.tar.xz" if weights == "int4" else "weights-v1.tar.xz"
    shutil.unpack_archive(STORED / archive, tmp_path)
    plain = save_decoded(tmp_path / "source", tmp_path / weights, tmp_path / "plain")
    with headrace.LLM(tmp_path / weights, precision="fp32") as llm:
        assert our_scores(llm) == scores_of(reference.load(plain))


def test_what_cannot_be_done_with_quantised_weights_is_refused(tiny, token_rows, tmp_path):
    folder, out = tmp_path / "fp6", tmp_path / "out"
    headrace.quantize(tiny, weights="fp6", out=folder)
    adapter = save_adapter(tiny, tmp_path / "adapter")

    def refused(cause, function, *arguments, **options):
        with pytest.raises(headrace.InputError, match=cause):
            function(*arguments, **options)
        assert not list(tmp_path.glob("out*/model*"))

    refused("--weights int8 or", headrace.quantize, tiny, out=out)
    refused("already there", headrace.quantize, tiny, weights="int8", out=folder)
    refused("smallest budget", headrace.quantize, tiny, weights="int8", out=out, ram="1MiB")
    refused("quantised already", headrace.quantize, folder, weights="fp6", out=out)
    refused("adapter cannot be quantised", headrace.quantize, adapter, weights="fp6", out=out)
    refused("Leave out --weights", headrace.LLM, folder, weights="int8")
    refused("Give --lora", headrace.train, folder, token_rows, out=out)
    refused("Give --lora", headrace.train, tiny, token_rows, out=out, weights="int8")
    refused("cannot be merged", headrace.merge, folder, adapter, out=out)
    edit_json(folder / "config.json", headrace_weights={"format": "int8", "version": 1})
    refused("implies .* in int8", headrace.LLM, folder)
    edit_json(folder / "config.json", headrace_weights={"format": "fp6", "version": 2})
    refused("A later Headrace", headrace.LLM, folder)

    tensors = load_file(tiny / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 7] = torch.nan
    save_file(tensors, tiny / "model.safetensors")
    refused("up_proj.weight.* holds NaN", headrace.quantize, tiny, weights="fp6", out=out)


@pytest.mark.parametrize("weights", FORMATS)
def test_new_trained_tokens_start_as_a_quantised_folders_rows(weights, token_rows, tmp_path):
    _, quantised, plain = make_models(tmp_path, "llama", weights)
    options = {"lora": 2, "lora_tokens": TOKENS, "steps": 1, "lr": 0, "precision": "fp32"}
    headrace.train(quantised, token_rows, out=tmp_path / "run", **options)
    adapted = load_adapter(plain, tmp_path / "run" / "model")
    assert scores_of(adapted).expected == scores_of(reference.load(plain))
