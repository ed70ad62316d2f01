"""Models with encoders train as in Transformers and PEFT, which load what they export."""

import json
from dataclasses import replace
from functools import cache

import headrace
import peft
import pytest
import torch
import transformers
from helpers import reference
from helpers.media_training import (
    assert_same_weights,
    load_whisper,
    reference_loss,
    token_rows,
    train_reference,
)
from helpers.speech import RATE, save_tiny_whisper, sound, write_sound
from helpers.steps import RECIPE, assert_same_steps
from helpers.support import read_rows, run_json, smallest_budget, write_rows
from helpers.vision import VISION, asking, inputs_of, picture, processor_of, save_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# By the starts of Transformers' names. The rest is the llm.
PARTS = {
    "projector": (
        "model.connector",
        "model.multi_modal",
        "model.embed_vision",
        "model.visual.merger",
    ),
    "encoder": ("model.vision", "model.visual", "model.encoder"),
}
OPTIONS = {"no_shuffle": True, "precision": "fp32", "micro_batch_tokens": 150, "save_every": 0}
WIDE = 4001  # Too large for the few MiB that the smallest budget has to spare.
# Their towers have so many patches that it is quicker to widen the language model.
WIDE_TEXT = {
    "gemma4-small": {"intermediate_size": 301},
    "gemma4-large": {"moe_intermediate_size": 151},
}


class Seeing:
    """A model with its rows, as we and as Transformers read them."""

    recipe, more_tokens = RECIPE | {"batch_tokens": 200}, 0
    load = staticmethod(reference.load)

    def __init__(self, name, folder, is_wide):
        family = VISION[name]["family"]
        text = WIDE_TEXT.get(name, {})
        wider = {"intermediate_size": WIDE} if is_wide and not text else {}
        towers = family.towers | {"vision_config": family.towers["vision_config"] | wider}
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(VISION[name], "family", replace(family, towers=towers))
            self.model = save_vision_model(name, folder / "source", **text)
        images = [picture(seed, size) for seed, size in enumerate([(70, 25), (30, 50), (33, 31)])]
        for at, image in enumerate(images):
            image.save(folder / f"{at}.png")
        processor, rows, self.inputs = processor_of(name), [], []
        for at, shown in enumerate([[0], [], [1, 2], [2], [0]]):
            question, answer = "What is it" + "?" * at, f"It is wheel {at}."
            files = [f"{each}.png" for each in shown]
            rows.append({"images": files, "prompt": question, "completion": answer})
            chat = [asking(*(images[each] for each in shown), question)]
            chat.append({"role": "assistant", "content": answer})
            self.inputs.append(inputs_of(processor, chat, prompt=False))
        self.data = write_rows(folder / "rows.jsonl", rows)
        self.rows = token_rows(self.model, self.data)
        for given, row, inputs in zip(rows, self.rows, self.inputs, strict=True):
            assert row["input_ids"] == inputs["input_ids"][0].tolist()
            learned = processor.decode([label for label in row["labels"] if label >= 0])
            assert given["completion"] in learned
            assert "What" not in learned


class Hearing:
    recipe, more_tokens = RECIPE | {"batch_tokens": 3100}, 1500
    load = staticmethod(load_whisper)

    def __init__(self, name, folder, is_wide):
        wider = {"decoder_ffn_dim": WIDE} if is_wide else {}
        self.model = save_tiny_whisper(folder / "source", encoder_layers=1, **wider)
        processor = transformers.WhisperProcessor.from_pretrained(self.model)
        rows, self.inputs, self.rows = [], [], []
        for at, (text, language) in enumerate([("Ein Rad", "german"), ("", "en"), ("水車", "zh")]):
            write_sound(folder / f"{at}.wav", 0.5 + at, at)
            rows.append({"audio": f"{at}.wav", "text": text, "language": language})
            processor.tokenizer.set_prefix_tokens(language, "transcribe", False)
            ids = processor.tokenizer(text).input_ids
            inputs = processor(sound(0.5 + at, at), sampling_rate=RATE, return_tensors="pt")
            self.inputs.append({**inputs, "decoder_input_ids": torch.tensor([ids])})
            self.rows.append({"labels": ids})
        self.data = write_rows(folder / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    @cache
    def make(name, is_wide=False):
        kind = Hearing if name == "whisper" else Seeing
        return kind(name, tmp_path_factory.mktemp(name), is_wide)

    return make


def part_of(name):
    name = name.removeprefix("base_model.model.")
    return next((part for part, starts in PARTS.items() if name.startswith(starts)), "llm")


def check_run(job, run, load, start, tuned=None):
    """`load` makes the reference of a folder. `tuned` are the parts that it does not freeze."""
    trained = load(start)
    for name, parameter in trained.named_parameters():
        parameter.requires_grad &= tuned is None or part_of(name) in tuned
    expected = train_reference(trained, job.inputs, job.rows, job.recipe, job.more_tokens)
    assert_same_steps(read_rows(run / "metrics.jsonl"), expected)
    assert_same_weights(load(run / "model"), trained, load(start))
    return trained


@pytest.mark.parametrize("name", [*VISION, "whisper"])
def test_every_part_trains_as_in_transformers_under_the_smallest_budget(name, job_of, tmp_path):
    job, run = job_of(name, is_wide=True), tmp_path / "run"
    tune = "encoder,llm" if name == "whisper" else "projector,encoder,llm"
    config = tmp_path / "recipe.yaml"
    config.write_text(json.dumps(job.recipe | OPTIONS | {"tune": tune}))
    words = ["train", job.model, job.data, "--config", config, "--out", run]
    least = smallest_budget(*words)
    assert run_json(*words, "--ram", f"{least}MiB")["peak_ram_bytes"] <= least * 2**20
    assert json.loads((run / "plan.json").read_text())["placement"]["optimizer"]["disk_bytes"] > 0
    check_run(job, run, job.load, job.model)


@pytest.mark.parametrize(
    ("name", "tune", "tuned"),
    [
        ("smolvlm", None, "projector,llm"),
        ("qwen3.5", "projector", "projector"),
        ("whisper", "llm", "llm"),
    ],
)
@pytest.mark.any_device
def test_the_parts_that_are_not_listed_stay_frozen(name, tune, tuned, job_of, tmp_path):
    job = job_of(name)
    headrace.train(job.model, job.data, out=tmp_path, tune=tune, **job.recipe | OPTIONS)
    check_run(job, tmp_path, job.load, job.model, tuned.split(","))


@pytest.mark.parametrize(
    ("name", "tune", "adapted", "saved"),
    [
        ("smolvlm", None, {"llm"}, set()),
        ("smolvlm", "encoder:full,projector:lora", {"projector"}, {"encoder"}),
        ("gemma3", "projector,encoder,llm", {"encoder", "llm"}, {"projector"}),
        ("qwen3.5", "projector,llm", {"llm"}, {"projector"}),
        ("whisper", None, {"encoder", "llm"}, set()),
    ],
)
@pytest.mark.any_device
def test_an_adapter_trains_as_in_peft_and_merges(name, tune, adapted, saved, job_of, tmp_path):
    job, start, run = job_of(name), tmp_path / "start", tmp_path / "run"
    options = OPTIONS | {"tune": tune, "lora": 3, "lora_tokens": None if tune else "none"}
    headrace.train(job.model, job.data, out=start, steps=1, lr=0, **options)
    headrace.train(job.model, job.data, out=run, **job.recipe | options)

    def load(folder):
        return peft.PeftModel.from_pretrained(job.load(job.model), folder, is_trainable=True)

    trained = check_run(job, run, load, start / "model")
    learning = [key for key, parameter in trained.named_parameters() if parameter.requires_grad]
    assert {part_of(key) for key in learning if "lora_" in key} == adapted
    assert {part_of(key) for key in learning if "modules_to_save" in key} == saved

    headrace.merge(run / "model", out=tmp_path / "merged", precision="fp32")
    wanted = reference_loss(trained, job.inputs, job.rows)
    merged = reference_loss(job.load(tmp_path / "merged"), job.inputs, job.rows)
    assert merged == pytest.approx(wanted, abs=1e-4)
    if name != "whisper":
        scores = headrace.evaluate(run / "model", job.data, metrics="perplexity", precision="fp32")
        assert scores["metrics"]["loss"] == pytest.approx(wanted, abs=1e-4)


def test_whispers_error_rate_is_that_of_the_transcripts_of_transformers(job_of, tmp_path):
    job = job_of("whisper")
    model, tokenizer = job.load(job.model), transformers.AutoTokenizer.from_pretrained(job.model)
    rows = read_rows(job.data)
    for row, inputs in zip(rows, job.inputs, strict=True):
        # Else it would go on from the timestamps that a random model writes unasked.
        own = {"language": row["language"], "force_unique_generate_call": True}
        ids = model.generate(inputs["input_features"], **own, max_new_tokens=60)
        row["audio"] = str(job.data.parent / row["audio"])
        row["text"] = tokenizer.decode(ids[0], skip_special_tokens=True)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    assert headrace.evaluate(job.model, data, precision="fp32")["metrics"] == {"wer": 0}
    assert headrace.evaluate(job.model, job.data, precision="fp32")["metrics"]["wer"] >= 1
