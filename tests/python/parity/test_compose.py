"""A composed model against PyTorch over Transformers' encoders, and through the other commands."""

import shutil

import headrace
import pytest
import torch
from helpers.media_training import (
    KEY_BIAS,
    Composed,
    assert_same_weights,
    reference_loss,
    save_composed,
    token_rows,
    train_reference,
    write_mixed_rows,
)
from helpers.ranks import train_all
from helpers.runs import train_and_stop
from helpers.speech import sound, write_sound
from helpers.steps import RECIPE, assert_same_steps, column
from helpers.support import read_rows, result_of, write_rows
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer

OPTIONS = {"no_shuffle": True, "precision": "fp32", "micro_batch_tokens": 90}
EVERYTHING = "projector,encoder,llm"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_composed(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_mixed_rows(tmp_path_factory.mktemp("data"))


def inputs_of(model, data):
    tokenizer, inputs = Tokenizer.from_file(str(model / "tokenizer.json")), []
    for row in read_rows(data):
        names = row.get("images") or [row[key] for key in ("image", "audio") if key in row]
        media = [
            Image.open(data.parent / name)
            if name.endswith("png")
            else sound(0.37 + 0.41 * int(name[0]), int(name[0]))
            for name in names
        ]
        rest = f"{row['prompt']}<|im_end|>\n<|im_start|>assistant\n{row['completion']}<|im_end|>\n"
        start, end = (tokenizer.encode(text).ids for text in ("<|im_start|>user\n", rest))
        inputs.append({"pieces": [start, *media, end]})
    return inputs


def tensors_of(folder):
    return load_file(next(folder.glob("*model.safetensors")))


def loss_of(model, data, **options):
    scores = headrace.evaluate(model, data, metrics="perplexity", precision="fp32", **options)
    return scores["metrics"]["loss"]


def test_the_parts_are_copied_and_the_seed_decides_the_projectors(model, tmp_path):
    ours, parts = tensors_of(model), model.parent
    whisper = {k.removeprefix("model."): v for k, v in tensors_of(parts / "whisper").items()}
    wanted = tensors_of(parts / "llm")
    wanted |= {f"audio_{k}": v for k, v in whisper.items() if k.startswith("encoder.")}
    wanted |= {f"image_encoder.{k}": v for k, v in tensors_of(parts / "dinov2").items()}
    assert all(torch.equal(v, wanted[k]) for k, v in ours.items() if "_projector." not in k)

    given = {"llm": parts / "llm", "audio_encoder": parts / "whisper", "projector_layers": 1}
    for seed in (0, 1):
        headrace.compose(**given, seed=seed, out=tmp_path / str(seed))
        key = "audio_projector.conv1.weight"
        assert torch.equal(tensors_of(tmp_path / str(seed))[key], ours[key]) == (seed == 0)


@pytest.mark.parametrize(("image", "tune"), [("dinov2", EVERYTHING), ("siglip", None)])
@pytest.mark.any_device
def test_ten_steps_match_pytorch(image, tune, model, data, tmp_path):
    model = model if image == "dinov2" else save_composed(tmp_path, image)
    run, trained = tmp_path / "run", Composed(model)
    headrace.train(model, data, out=run, tune=tune, **RECIPE | OPTIONS)
    for name, parameter in trained.named_parameters():
        parameter.requires_grad &= bool(tune) or "_projector." in name
    inputs, rows = inputs_of(model, data), token_rows(model, data)
    expected = train_reference(trained, inputs, rows, RECIPE)
    assert_same_steps(read_rows(run / "metrics.jsonl"), expected)
    assert_same_weights(Composed(run / "model"), trained, Composed(model))
    wanted = reference_loss(trained, inputs, rows)
    assert loss_of(run / "model", data) == pytest.approx(wanted, abs=1e-4)


def test_merging_and_quantising_keep_the_encoders_and_a_gguf_is_refused(model, data, tmp_path):
    adapter, merged, small = tmp_path / "run" / "model", tmp_path / "merged", tmp_path / "int8"
    before = loss_of(model, data)
    options = {"lora": 2, "tune": EVERYTHING, "steps": 5, "lr": 0.01, "precision": "fp32"}
    headrace.train(model, data, out=adapter.parent, **options)
    headrace.merge(adapter, out=merged, precision="fp32")
    wanted = reference_loss(Composed(merged), inputs_of(model, data), token_rows(model, data))
    assert loss_of(adapter, data) == pytest.approx(wanted, abs=1e-4)
    assert wanted < before - 0.5
    headrace.quantize(merged, weights="int8", out=small)
    assert loss_of(small, data) == pytest.approx(wanted, rel=0.01)
    headrace.train(small, data, out=tmp_path / "on", steps=1, lr=0)
    assert loss_of(tmp_path / "on" / "model", data) == pytest.approx(wanted, rel=0.01)
    for source in (merged, adapter):
        with pytest.raises(headrace.InputError, match="no place for its encoders"):
            headrace.export(source, out=tmp_path / "model.gguf")


@pytest.mark.parametrize("own", [{}, {"lora": 2, "tune": EVERYTHING}], ids=["projector", "lora"])
def test_a_run_resumes_and_exports_but_not_with_other_media(own, model, data, tmp_path):
    data = shutil.copytree(data.parent, tmp_path / "data") / data.name
    prompts = write_rows(data.with_name("prompts.jsonl"), [{"audio": "1.wav", "prompt": "the"}])
    options = own | {"steps": 4, "batch_tokens": 150, "lr": 1e-3, "save_every": 4}
    whole, run = tmp_path / "whole", tmp_path / "run"
    headrace.train(model, data, out=whole, sample_prompts=prompts, sample_tokens=4, **options)
    headrace.export(whole, out=tmp_path / "export")
    exported, finished = tensors_of(tmp_path / "export"), tensors_of(whole / "model")
    assert exported.keys() == finished.keys()
    assert all(torch.equal(exported[key], finished[key]) for key in finished)
    scores = headrace.evaluate(whole / "model", prompts, script="Latn", max_tokens=4)
    sample = read_rows(whole / "samples.jsonl")[-1]
    assert sample["prompt"] == scores["samples"][0]["prompt"] == "[audio: 1.wav]the"
    assert sample["text"] == scores["samples"][0]["output"]

    train_and_stop(model, data, out=run, **options)
    write_sound(data.with_name("0.wav"), 0.37, seed=9)
    with pytest.raises(headrace.InputError, match="media"):
        headrace.train(model, data, out=run, **options)
    write_sound(data.with_name("0.wav"), 0.37, seed=0)
    headrace.train(model, data, out=run, **options)
    assert result_of(run) == result_of(whole)


def test_two_and_three_ranks_match_one_process_on_mixed_rows(model, data, tmp_path):
    experts = save_composed(tmp_path, "siglip", "mixtral-v4")
    # A step has at most three rows, so a rank often has no row of some kind, or none at all.
    recipe = OPTIONS | {"data": data, "steps": 3, "batch_tokens": 170, "lr": 1e-3, "save_every": 0}
    jobs = {
        "all": recipe | {"model": model, "tune": EVERYTHING},
        "adapter": recipe | {"model": model, "lora": 2, "eval_data": data},
        "experts": recipe | {"model": experts, "tune": "projector,llm"},
    }
    for name, job in jobs.items():
        headrace.train(**job, out=tmp_path / name)
    spreads = {
        2: [("all", {"sequence_parallel": 2}), ("experts", {"expert_parallel": True})],
        3: [("all", {}), ("adapter", {"sequence_parallel": 3})],
    }
    for count, own in spreads.items():
        runs = [tmp_path / f"{count}-{at}" for at in range(len(own))]
        train_all(
            count, [jobs[n] | how | {"out": run} for (n, how), run in zip(own, runs, strict=True)]
        )
        for (name, _), run in zip(own, runs, strict=True):
            assert_same_run(run, tmp_path / name)


def assert_same_run(run, alone):
    ours, wanted = (read_rows(folder / "metrics.jsonl") for folder in (run, alone))
    for key in ("tokens", "loss", "grad_norm"):
        assert column(ours, key) == pytest.approx(column(wanted, key), rel=2e-4), run
    assert ours[-1].get("eval_loss", 0) == pytest.approx(wanted[-1].get("eval_loss", 0), rel=2e-4)
    weights = tensors_of(run / "model")
    for key, tensor in tensors_of(alone / "model").items():
        assert KEY_BIAS.search(key) or (weights[key] - tensor).square().mean().sqrt() < 1e-5, key


def test_the_plan_says_which_parts_learn(model, data):
    plan = headrace.plan(model, data, hardware="h100", lora=2, tune="encoder,projector")
    assert plan["tuning"] == {"encoder": "adapted", "projector": "trained", "llm": "frozen"}
    plan = headrace.plan(model, data, hardware="h100")
    own = [tensor for key, tensor in tensors_of(model).items() if "_projector." in key]
    assert plan["trained_parameters"] == sum(tensor.numel() for tensor in own)


def test_what_cannot_be_composed_is_refused(model, tmp_path):
    llm, whisper, dino = (model.parent / name for name in ("llm", "whisper", "dinov2"))
    bare = shutil.copytree(dino, tmp_path / "bare", ignore=shutil.ignore_patterns("prepro*"))
    for given, cause in [
        ({}, "--audio-encoder or --image-encoder is required"),
        ({"audio_encoder": dino}, "no audio encoder"),
        ({"image_encoder": bare}, "preprocessor_config.json: No such file"),
        ({"image_encoder": dino, "projector_layers": 2}, "needs --audio-encoder"),
        ({"llm": whisper, "image_encoder": dino}, "only transcribes"),
        ({"llm": model, "audio_encoder": whisper}, "already"),
        ({"audio_encoder": whisper, "out": whisper / "new"}, "never written"),
    ]:
        with pytest.raises(headrace.InputError, match=cause):
            headrace.compose(**{"llm": llm, "out": tmp_path / "out"} | given)
    assert not (tmp_path / "out").exists()
