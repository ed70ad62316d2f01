"""Sentence embeddings, against Transformers with the pooling written out."""

import json
import shutil

import headrace
import pytest
import torch
from helpers.sentences import TEXTS, expected, save_tiny_bert
from helpers.support import download, edit_json

MODULE = "sentence_transformers.models."


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def own(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "own")


def assert_embeds(folder, wanted, texts=TEXTS, **fields):
    with headrace.Embedder(folder, precision="fp32") as embedder:
        assert len(embedder.embed(iter(["a", "b"]))) == 2
        vectors = torch.from_numpy(embedder.embed(texts, **fields))
    torch.testing.assert_close(vectors, wanted, atol=2e-5, rtol=0)


def test_minilm_matches_transformers():
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    texts = [*TEXTS, "Größere RÄDER, 水車", "the river " * 200]
    assert_embeds(folder, expected(folder, texts, most=256), texts, truncate=True)


@pytest.mark.parametrize(
    ("stated", "pooling"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode": "max"}, "max"),
        ({"pooling_mode": "lasttoken"}, "last"),
    ],
)
def test_each_pooling_matches(own, stated, pooling):
    (own / "1_Pooling" / "config.json").write_text(json.dumps(stated))
    assert_embeds(own, expected(own, TEXTS, pooling))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_a_model_that_lists_no_modules_gets_the_mean_of_its_tokens(tmp_path, family):
    (save_tiny_bert(tmp_path, family) / "modules.json").unlink()
    assert_embeds(tmp_path, expected(tmp_path, TEXTS, normalises=False))


def test_the_folders_prompts_case_and_length_are_followed(own):
    prompts = {"prompts": {"query": "q ", "passage": "p "}, "default_prompt_name": "passage"}
    (own / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    edit_json(own / "sentence_bert_config.json", do_lower_case=True, max_seq_length=9)
    for name, prompt in ((None, "p "), ("query", "q ")):
        wanted = expected(own, [prompt + text.lower() for text in TEXTS], most=9)
        assert_embeds(own, wanted, prompt_name=name, truncate=True)
    with headrace.Embedder(own) as embedder, pytest.raises(ValueError, match="length of 9 tokens"):
        embedder.embed(TEXTS)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", [{"type": f"{MODULE}Dense", "path": "2_Dense"}], "Dense"),
        ("modules.json", [{"type": "custom.Transformer", "path": ""}], "custom.Transformer"),
        ("modules.json", {"a": 1}, "expected a list of modules"),
        ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, r"cls\+mean"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, 'no prompt "x"'),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(own, file, content, cause):
    (own / file).write_text(json.dumps(content))
    with pytest.raises(headrace.InputError, match=cause):
        headrace.Embedder(own)
