"""The recipes of examples/ run as they stand, but for the size of the model."""

import itertools
import json
import math
import shutil
import subprocess
import sys

import headrace
import pytest
import torch
import yaml
from helpers import reference
from helpers.adapters import WEIGHTS, load_adapter, our_scores, scores_of
from helpers.speech import save_tiny_whisper, write_sound
from helpers.steps import column
from helpers.support import ROOT, call_cli, read_rows, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import load_file

# With the rank of each one's adapter.
RECIPES = {
    "chat-sft": 16,
    "tool-calling": 16,
    "language/1-pretrain": 64,
    "language/2-sft": 64,
    "language/3-dpo": 64,
}
SPEECH = ["speech/compose", "speech/1-tagged", "speech/2-requests", "speech/3-free-form"]
STEPS = 3
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def path_of(name):
    return ROOT / "examples" / f"{name}.yaml"


def stated_in(name):
    return yaml.safe_load(path_of(name).read_text())


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    """As the checkout is after every recipe has run, with the tiny model in `model`."""
    folder = tmp_path_factory.mktemp("recipes")
    sizes = {"vocab_size": 49152, "max_position_embeddings": 1024}
    model = save_tiny_model(FAMILIES["llama"], folder / "model", **sizes)
    for path in small_model.glob("tokenizer*"):
        shutil.copy(path, model)
    (folder / "examples").symlink_to(ROOT / "examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in RECIPES:
            goes_on = stated_in(name)["model"].startswith("runs/")
            headrace.train(None if goes_on else model, config=path_of(name), steps=STEPS)
    return folder


def run_of(folder, name):
    return folder / stated_in(name)["out"]


def test_every_recipe_is_run_here():
    assert set((ROOT / "examples").rglob("*.yaml")) == set(map(path_of, [*RECIPES, *SPEECH]))


def test_each_recipe_trains_as_it_says_and_its_adapter_answers_as_in_peft(folder):
    for name, rank in RECIPES.items():
        stated, run = stated_in(name), run_of(folder, name)
        metrics = read_rows(run / "metrics.jsonl")
        assert column(metrics, "step") == [1, 2, 3], name
        assert max(column(metrics, "learning_rate")) == pytest.approx(float(stated["lr"])), name
        assert 0 < max(column(metrics, "tokens")) <= stated["batch-tokens"], name
        assert ("eval_loss" in metrics[-1]) == ("eval-data" in stated), name
        config = json.loads((run / "model" / "adapter_config.json").read_text())
        assert config["r"] == rank, name

        start = folder / stated["model"]
        before = load_file(start / WEIGHTS) if start.exists() else {}
        for key, tensor in load_file(run / "model" / WEIGHTS).items():
            if "lora_B" in key:  # A new one starts at zero.
                moved = (tensor - before.get(key, 0)).abs().max()
                # Adam moves a weight by about the learning rate in a step, so a later stage
                # stays near the adapter that it was given.
                reach, rounding = sum(column(metrics, "learning_rate")), tensor.abs().max() / 2**7
                assert 0.3 * reach < moved < 1.1 * reach + rounding, (name, key)
        with headrace.LLM(run / "model", precision="fp32") as llm:
            assert our_scores(llm) == scores_of(load_adapter(folder / "model", run / "model")), name
            answer = llm.chat([{"role": "user", "content": "Hello"}], max_tokens=2, temperature=0)
        assert len(answer.token_ids) == 2, name


def test_each_recipe_trains_the_tokens_and_the_objective_that_it_is_for(folder):
    first = {name: read_rows(run_of(folder, name) / "metrics.jsonl")[0] for name in RECIPES}
    shares = {name: line["labels"] / line["tokens"] for name, line in first.items()}
    assert shares.pop("language/1-pretrain") > 0.95
    assert all(0 < share < 0.8 for share in shares.values()), shares
    # The stage before is DPO's reference, so no pair has a margin yet.
    assert first["language/3-dpo"]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    tools = json.loads((run_of(folder, "tool-calling") / "model/adapter_config.json").read_text())
    assert tools["trainable_token_indices"]


def test_the_chat_recipe_lowers_the_held_out_loss_that_transformers_finds(folder):
    model, held_out = folder / "model", folder / stated_in("chat-sft")["eval-data"]
    rows = list(map(json.loads, call_cli("data", model, held_out, "--json").stdout.splitlines()))
    run = run_of(folder, "chat-sft")
    with torch.no_grad():
        before = reference.mean_loss(reference.load(model), rows)
        after = reference.mean_loss(load_adapter(model, run / "model"), rows)
    summary = json.loads((run / "result.json").read_text())["summary"]
    assert after < before
    gain = summary["eval_loss_before"] - summary["eval_loss"]
    assert gain == pytest.approx(before - after, rel=0.1)


def test_the_speech_recipe_leaves_the_projector_alone_only_on_text(folder, monkeypatch):
    monkeypatch.chdir(folder)
    clips = [{"audio": write_sound(folder / "a.wav", 1).name, "text": "YES", "sex": "female"}] * 9
    script = ROOT / "examples" / "speech" / "prepare.py"
    subprocess.run([sys.executable, script, write_rows(folder / "clips.jsonl", clips)], check=True)
    parts = {"llm": "model", "audio_encoder": save_tiny_whisper(folder / "whisper")}
    headrace.compose(config=path_of(SPEECH[0]), **parts)
    for name in SPEECH[1:]:
        headrace.train(config=path_of(name), steps=2, batch_tokens=100)
    stages = [
        load_file(next(run_of(folder, name).rglob("*model.safetensors"))) for name in SPEECH[1:]
    ]
    assert stages[0].keys() == stages[1].keys()
    assert stages[2].keys() - stages[1].keys() == {k for k in stages[2] if "audio_encoder" in k}
    moved = [
        {"audio_projector" in key for key in old if not torch.equal(old[key], new[key])}
        for old, new in itertools.pairwise(stages)
    ]
    assert moved == [{False}, {False, True}]
    wordings = json.loads(script.with_name("requests.json").read_text()).values()
    taught = "".join((folder / stated_in(name)["data"]).read_text() for name in SPEECH[1:])
    assert not any(text in taught for task in wordings for text in task["held_out"])
