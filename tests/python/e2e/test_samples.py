"""--sample-prompts"""

import json
from dataclasses import replace

import headrace
import pytest
import torch
from helpers.runs import meddling, press_ctrl_c
from helpers.support import call_json, read_rows, result_of, run_json, smallest_budget, write_rows
from helpers.tiny_models import BPE_VOCABULARY, FAMILIES, TEXTS, save_tiny_model, with_bpe

QUESTIONS = ["the wheel?", "Größere Räder " * 30, "水車 <b>"]
TRAINING = {"steps": 4, "batch_tokens": 200, "lr": 1e-2}


def chat_model(name, folder):
    sizes = {"vocab_size": BPE_VOCABULARY, "max_position_embeddings": 512}
    if name == "gemma4-small":
        sizes["vocab_size_per_layer_input"] = BPE_VOCABULARY
    # Training and inference would each round fp32 weights in their own way.
    save_tiny_model(replace(FAMILIES[name], dtype=torch.bfloat16), folder, **sizes)
    with_bpe(folder)
    return folder


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": text[:at], "completion": text[at:]} for text in TEXTS for at in (5, 9, 20)]
    return write_rows(tmp_path / "data.jsonl", rows)


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in QUESTIONS])


def answers_of(model, **options):
    with headrace.LLM(model, **options) as llm:
        chats = [[{"role": "user", "content": text}] for text in QUESTIONS]
        return [answer.text for answer in llm.chat_many(chats, temperature=0, max_tokens=20)]


def texts_at(run, step):
    return [line["text"] for line in read_rows(run / "samples.jsonl") if line["step"] == step]


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"lora": 4, "lora_dropout": 0.1}),
        ("llama", {"lora": 4, "weights": "int8"}),
        ("llama", {"device": "simulated", "precision": "fp32"}),
        ("gemma4-small", {}),
        ("qwen3.5-moe", {}),
    ],
)
def test_sampling_changes_no_bit_and_answers_as_the_export(name, options, data, prompts, tmp_path):
    model = chat_model(name, tmp_path / "model")
    plain, run = tmp_path / "plain", tmp_path / "run"
    headrace.train(model, data, out=plain, **TRAINING, **options)
    sampling = {"sample_prompts": prompts, "sample_tokens": 20, "eval_every": 3}
    headrace.train(model, data, out=run, **TRAINING, **options, **sampling)
    assert result_of(run) == result_of(plain)

    lines = read_rows(run / "samples.jsonl")
    assert [(line["step"], line["prompt"]) for line in lines] == [
        (step, text) for step in (0, 3, 4) for text in QUESTIONS
    ]
    same = {key: options[key] for key in options.keys() & {"weights", "precision"}}
    assert texts_at(run, 0) == answers_of(model, **same)
    assert texts_at(run, 4) == answers_of(run / "model", **same) != texts_at(run, 0)


def test_the_smallest_budget_holds_while_streamed_weights_answer(data, prompts, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "vocab_size": BPE_VOCABULARY}
    model = save_tiny_model(FAMILIES["llama"], tmp_path / "model", **sizes)
    with_bpe(model)
    job = ["train", model, data, "--out", tmp_path / "run", "--steps", 1]
    job += ["--sample-prompts", prompts, "--sample-tokens", 20]
    budget = smallest_budget(*job)
    assert run_json(*job, "--ram", f"{budget}MiB")["peak_ram_bytes"] <= budget * 2**20
    plan = json.loads((tmp_path / "run" / "plan.json").read_text())
    assert plan["placement"]["weights"]["disk_bytes"] > 0
    assert texts_at(tmp_path / "run", 1) == answers_of(tmp_path / "run" / "model")


def test_a_stop_while_sampling_resumes_to_the_same_file_and_the_report_shows_it(
    data, prompts, tmp_path
):
    model, run = chat_model("llama", tmp_path / "model"), tmp_path / "run"
    options = TRAINING | {"sample_prompts": prompts, "sample_tokens": 20, "eval_every": 2}
    headrace.train(model, data, out=tmp_path / "whole", **options)
    acts = (({"event": "step", "step": 1}, lambda: None), ({"phase": "sample"}, press_ctrl_c))
    with meddling(*acts), pytest.raises(KeyboardInterrupt, match="step 2 is saved"):
        headrace.train(model, data, out=run, **options)
    headrace.train(model, data, out=run, **options)
    assert result_of(run) == result_of(tmp_path / "whole")
    assert read_rows(run / "samples.jsonl") == read_rows(tmp_path / "whole" / "samples.jsonl")

    call_json("report", run)
    page = (run / "report.html").read_text()
    for text in ("Sample answers", "the answer changed", "Before training", "水車 &lt;b&gt;"):
        assert text in page


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffthe wheel?\r\n\r\nthe race\r\n"),
        ("a.csv", "Prompt,completion\nthe wheel?,x\nthe race,y\n"),
        ("a.csv", "```csv\nprompt\nthe wheel?\nthe race\n```\n"),
        (
            "a.json",
            '[{"question": "the wheel?"}, {"messages": [{"role": "user", "content": "the race"}]}]',
        ),
    ],
)
def test_prompts_come_as_people_keep_them(name, text, data, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    options = {"sample_prompts": tmp_path / name, "sample_tokens": 1, "steps": 1}
    headrace.train(chat_model("llama", tmp_path / "model"), data, out=tmp_path / "run", **options)
    shown = [line["prompt"] for line in read_rows(tmp_path / "run" / "samples.jsonl")]
    assert shown == ["the wheel?", "the race"] * 2


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "empty"),
        ([{"prompt": "a"}, {"id": 3}], r'prompts.jsonl:2: no "prompt"'),
        ([{"prompt": None}], "the prompt is empty"),
        ([{"prompt": "a", "temperature": 1}], '"temperature" is a setting'),
        ([{"prompt": "ä " * 600}], "prompts.jsonl:1: the maximum context length is 512"),
        ([{"prompt": "a"}] * 257, "limit of 256"),
    ],
)
def test_bad_prompts_are_refused_before_the_run(rows, cause, data, tmp_path):
    path, model = write_rows(tmp_path / "prompts.jsonl", rows), chat_model("llama", tmp_path / "m")
    with pytest.raises(headrace.InputError, match=cause):
        headrace.train(model, data, out=tmp_path / "run", sample_prompts=path)
    assert not (tmp_path / "run").exists()


def test_another_file_of_that_name_is_left_alone(data, prompts, tmp_path):
    model, run = chat_model("llama", tmp_path / "model"), tmp_path / "run"
    run.mkdir()
    own = write_rows(run / "samples.jsonl", [{"mine": 1}])
    with pytest.raises(headrace.InputError, match="no run wrote this"):
        headrace.train(model, data, out=run, sample_prompts=prompts)
    headrace.train(model, data, out=run, steps=1)
    assert read_rows(own) == [{"mine": 1}]
