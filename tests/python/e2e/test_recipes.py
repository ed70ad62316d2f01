"""The recipes of examples/ run as they stand, but for the size of the model."""

import shutil

import headrace
from helpers.support import ROOT
from helpers.tiny_models import FAMILIES, save_tiny_model

EXAMPLES = ROOT / "examples"


def test_each_recipe_trains_an_adapter_that_answers(small_model, tmp_path, monkeypatch):
    sizes = {"vocab_size": 49152, "max_position_embeddings": 1024}
    model = save_tiny_model(FAMILIES["llama"], tmp_path / "model", **sizes)
    for path in small_model.glob("tokenizer*"):
        shutil.copy(path, model)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    recipes = sorted(EXAMPLES.rglob("*.yaml"))
    assert len(recipes) == 5
    for recipe in recipes:
        goes_on = "model: runs/" in recipe.read_text()
        summary = headrace.train(None if goes_on else model, config=recipe, steps=3)
        with headrace.LLM(summary["model"]) as llm:
            assert llm.chat([{"role": "user", "content": "Hello"}], max_tokens=2).token_ids
