"""KTO against TRL, and the rows that it reads."""

import shutil

import headrace
import pytest
from datasets import Dataset
from headrace.data.forms import Chat, Judged, Pair, Text, judgement_of
from helpers import reference
from helpers.adapters import load_adapter, save_adapter
from helpers.steps import column
from helpers.support import random_pairs, read_rows, result_of, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model, with_tokenizer
from trl import KTOConfig, KTOTrainer

IN_A_STEP, TOKENS = 4, 20
RECIPE = {"objective": "kto", "beta": 0.3, "steps": 10, "lr": 1e-3, "no_shuffle": True}
RECIPE |= {"batch_tokens": IN_A_STEP * TOKENS, "desirable_weight": 1.25, "undesirable_weight": 2}
IN_TRL = {
    "loss": "loss",
    "kl": "kl",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "reward_margin": "rewards/margins",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def judged_rows(count, seed=0):
    """Of one length, so that a step has a fixed number, but with prompts of many."""
    rows = []
    for index, pair in enumerate(random_pairs(count, seed=seed)):
        words = ("".join(pair.values()).split() * 2)[: TOKENS - 1]
        cut = 3 + index % 7
        prompt, completion = " ".join(words[:cut]), " " + " ".join(words[cut:])
        rows.append({"prompt": prompt, "completion": completion, "label": index % 3 > 0})
    return rows


def as_ids(row):
    prompt, answer = [*map(int, row["prompt"].split())], [*map(int, row["completion"].split()), 2]
    labels = [-100] * len(prompt) + answer
    return {"input_ids": prompt + answer, "labels": labels, "label": row["label"]}


def train_in_trl(model, tokenizer, rows, folder, frozen):
    config = KTOConfig(
        folder,
        **{key: RECIPE[key] for key in ("beta", "desirable_weight", "undesirable_weight")},
        learning_rate=RECIPE["lr"],
        max_steps=RECIPE["steps"],
        per_device_train_batch_size=IN_A_STEP,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = KTOTrainer(
        model, frozen, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[: RECIPE["steps"]]


@pytest.mark.parametrize(("name", "adapts"), [("llama", False), ("qwen3", True)])
def test_ten_fp32_steps_match_trl(name, adapts, tmp_path, monkeypatch):
    # TRL shuffles the rows once, whatever its sampler.
    monkeypatch.setattr(Dataset, "shuffle", lambda self, **_: self)
    source = save_tiny_model(FAMILIES[name], tmp_path / "source")
    tokenizer = with_tokenizer(source)
    rows = judged_rows(3 * IN_A_STEP)
    data = write_rows(tmp_path / "rows.jsonl", map(as_ids, rows))
    adapter = save_adapter(source, tmp_path / "sft", lora_dropout=0.3) if adapts else None
    options = {"precision": "fp32", "micro_batch_tokens": 50, "adapter": adapter}
    headrace.train(source, data, out=tmp_path / "run", **RECIPE, **options)
    actual = read_rows(tmp_path / "run" / "metrics.jsonl")

    if adapts:
        model, frozen = load_adapter(source, adapter, trainable=True), None
    else:
        model, frozen = reference.load(source), reference.load(source)
    expected = train_in_trl(model, tokenizer, rows, tmp_path / "trl", frozen)
    for ours, theirs in IN_TRL.items():
        assert column(actual, ours) == pytest.approx(column(expected, theirs), abs=2e-3), ours
    assert column(actual, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=3e-3)
    assert max(column(actual, "kl")) > 0.1
    assert actual[-1]["reward_margin"] > 1


def test_a_shuffled_run_resumes_to_the_same_bits_and_knows_its_labels(tiny, tmp_path):
    rows = [as_ids(row) for row in judged_rows(9)]
    held_out = write_rows(tmp_path / "held.jsonl", map(as_ids, judged_rows(5, seed=1)))
    options = RECIPE | {"no_shuffle": False, "steps": 7, "save_every": 2, "eval_data": held_out}

    def train(out):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        return headrace.train(tiny, data, out=tmp_path / out, lora=4, **options)

    summary = train("whole")
    assert summary["eval_loss_before"] == pytest.approx((3 * 1.25 + 2 * 2) / 5 / 2, abs=1e-12)
    run = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints" / "step-00000006")
    (run / "references.bin").unlink()
    train("resumed")
    assert result_of(run) == result_of(tmp_path / "whole")
    rows[0]["label"] = True
    with pytest.raises(headrace.InputError, match="The data file"):
        train("whole")


def test_a_mismatch_is_cut_to_the_context(tmp_path):
    model = save_tiny_model(FAMILIES["llama"], tmp_path / "model", max_position_embeddings=64)
    rows = [
        {"input_ids": [5] * 60, "labels": [-100] * prompt + [5] * (60 - prompt), "label": good}
        for prompt, good in [(55, "yes"), (3, "no")]
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    summary = headrace.train(model, data, out=tmp_path / "run", objective="kto", steps=1)
    assert summary["loss"] == 0.5


def test_rows_are_read_as_trl_and_llama_factory_write_them():
    def read(**row):
        return judgement_of(row, print)

    assert read(prompt="Q", completion=" A", label="FALSE") == Judged(Text("Q A", "Q"), False)
    assert isinstance(read(question="Q", answer="A", label=1.0).answer, Chat)
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
    judged = read(messages=turns, kto_tag=True)
    assert (judged.answer.trained, judged.is_desirable) == ([3], True)
    assert isinstance(read(prompt="Q", chosen="A", rejected="B"), Pair)
    for row, cause in [
        ({"prompt": "Q", "completion": "A"}, "has none"),
        ({"prompt": "Q", "completion": "A", "label": 3}, "has 3"),
        ({"text": "Q A", "label": True}, "a prompt and its answer"),
    ]:
        with pytest.raises(headrace.InputError, match=cause):
            read(**row)
