"""`headrace.batch`, against single requests, Transformers and OpenAI's types."""

import json
import os
import random
import resource
import signal

import headrace
import pyarrow
import pyarrow.parquet
import pytest
import torch
from headrace.cli import main
from headrace.data.data_file import DataFile
from headrace.infer.batch.inputs import read_file
from headrace.infer.batch.template import Template
from headrace.options.training import TrainOptions
from helpers import reference
from helpers.support import VOCABULARY, read_rows, run_json, running, wait_until, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from transformers import AutoTokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch") / "model"
    return save_tiny_model(FAMILIES["llama"], folder, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def talker(small_model, tmp_path_factory):
    """A tiny model with a real tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("batch") / "talker"
    save_tiny_model(FAMILIES["llama"], folder, vocab_size=49152, max_position_embeddings=512)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(small_model / name)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def request(custom_id, url=TEXT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any"} | body}


def grouped(groups, each, prefix, suffix, **body):
    draw, ids = random.Random(0), range(VOCABULARY)
    starts = [draw.choices(ids, k=prefix) for _ in range(groups)]
    prompts = [start + draw.choices(ids, k=suffix) for start in starts for _ in range(each)]
    draw.shuffle(prompts)
    body = {"ignore_eos": True, "return_token_ids": True} | body
    return [request(str(i), prompt=prompt, **body) for i, prompt in enumerate(prompts)]


def choices_of(out):
    answered = [record for record in read_rows(out) if record["error"] is None]
    by_id = {record["custom_id"]: record["response"]["body"]["choices"] for record in answered}
    assert len(by_id) == len(answered)
    return by_id


def errors_of(out):
    return [(r["custom_id"], *r["error"].values()) for r in read_rows(out) if r["error"]]


@pytest.mark.any_device
def test_shuffled_groups_are_computed_once_in_room_for_two(model, tmp_path, out):
    rows = grouped(4, 16, 2000, 200, max_tokens=4)
    data, room = write_rows(tmp_path / "in.jsonl", rows), 2 * (2000 + 16 * 204)
    result = headrace.batch(model, data, out=out, precision="fp32", kv_tokens=room)
    assert (result["requests"], result["failed"], result["output_tokens"]) == (64, 0, 256)
    assert result["prompt_tokens"] == 64 * 2200
    assert 1 - result["computed_prompt_tokens"] / result["prompt_tokens"] > 0.8523 - 0.002
    assert result["plan"]["kv_tokens"] <= room
    answers, expected = choices_of(out), reference.load(model)
    with headrace.LLM(model, precision="fp32") as llm:
        for row in rows:
            [alone] = llm.generate(row["body"]["prompt"], max_tokens=4, ignore_eos=True)
            assert answers[row["custom_id"]][0]["token_ids"] == alone.token_ids
    with torch.no_grad():
        logits = expected(torch.tensor([row["body"]["prompt"] + alone.token_ids])).logits[0]
    assert logits[2199:-1].argmax(-1).tolist() == alone.token_ids


def test_records_have_openais_shapes_and_a_bad_line_gets_its_own(talker, tmp_path, out, shared):
    # A GPU host, which runs this file's any_device tests, need not have OpenAI's client.
    from helpers.serving import validate
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    hello = [{"role": "user", "content": "Grüß dich\u2028"}]
    rows = [
        request("chat", CHAT, messages=hello, max_tokens=5, logprobs=True, stream=True),
        request("many", prompt=["a b", "c"], n=2, temperature=1, seed=3),
        request("guided", CHAT, messages=hello, guided_choice=["red", "green"]),
        request("chat", CHAT, messages=hello),
        request("long", prompt="word " * 600),
        request("hot", prompt="a", temperature=-1),
        request("where", "/v1/embeddings", input="a"),
        request("outside", prompt=[10**6]),
        {"url": TEXT, "body": {"prompt": "a"}},
    ]
    lines = [json.dumps(row, ensure_ascii=False).encode() for row in rows]
    data = tmp_path / "in.jsonl"
    data.write_bytes(
        b"\xef\xbb\xbf" + b"\r\n".join([*lines, b"", b'{"custom_id": ', b"\xff", b"7"])
    )
    result = headrace.batch(talker, data, out=out)
    assert (result["requests"], result["failed"]) == (12, 9)
    errors = {int(text.split(":")[1]): (own, code, text) for own, code, text in errors_of(out)}
    assert errors[4][:2] == ("chat", "duplicate_custom_id")
    assert errors[5][:2] == ("long", "context_length_exceeded")
    causes = {
        6: "temperature",
        7: "embeddings",
        8: "vocabulary",
        9: "custom_id",
        11: "invalid JSON",
    }
    for line, cause in (causes | {12: "UTF-8", 13: "JSON object"}).items():
        assert cause in errors[line][2]
    bodies = {r["custom_id"]: r["response"]["body"] for r in read_rows(out) if not r["error"]}
    validate(shared, "CreateChatCompletionResponse", bodies["chat"])
    chat, many = ChatCompletion(**bodies["chat"]), Completion(**bodies["many"])
    assert bodies["guided"]["choices"][0]["message"]["content"] in ("red", "green")
    with headrace.LLM(talker) as llm:
        assert chat.choices[0].message.content == llm.chat(hello, max_tokens=5).text
        alone = llm.generate(["a b", "c"], n=2, temperature=1, seed=3, max_tokens=16)
    assert [choice.text for choice in many.choices] == [answer.text for answer in alone]


def test_prompt_files_and_tables_ask_the_same(talker, tmp_path):
    prompts = ['Say {"a": 1} to Ann, {now}', 'Say {"a": 1} to 李, {now}']
    template = 'Say {"a": 1} to {{ Name }}, {when}'
    files = {
        "in.txt": (f"{prompts[0]}\r\n\r\n{prompts[1]}", None),
        "in.json": (json.dumps([{"prompt": prompt} for prompt in prompts], indent=1), None),
        "in.csv": ("name;when;n\nAnn;{now}\n;;3\nCy;a;b;c\n李;{now}\n", template),
    }
    with headrace.LLM(talker) as llm:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        expected = sorted(answer.text for answer in llm.chat_many(chats, max_tokens=4))
    for name, (text, own) in files.items():
        (data := tmp_path / name).write_text(text)
        out = tmp_path / f"{name}.out"
        headrace.batch(talker, data, out=out, max_tokens=4, prompt_template=own)
        assert sorted(c[0]["message"]["content"] for c in choices_of(out).values()) == expected
    assert choices_of(out).keys() == {"line-2", "line-5"}
    [empty, wide] = errors_of(out)
    assert ("it names is empty" in empty[2], "in.csv:4: 4 cells" in wide[2]) == (True, True)
    with pytest.raises(headrace.InputError, match='"age" is not among'):
        headrace.batch(talker, data, out=tmp_path / "other", prompt_template="{age}")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("table", "template", "prompt"),
    [
        ("review,Price ($),Q/A?,2024\nok,3,x,y\n", "{review} {price ($)}{Q/A?}", "ok 3x"),
        ("Review Text,Price ($),Q?\nok,3,x\n", "{Review Text} {x + y}", "ok {x + y}"),
        ("sentence,kind\nWhy,question\n", "{sentence}", "Why"),
        ("text,note\nok,\n", "{text}[{note}]", "ok[]"),
        ('text,n\n"{""value"":3}",1\n', "{text}", '{"value":3}'),
        ("so good,5\n", "{2}: {1}", "5: so good"),
        (pyarrow.table({"p": pyarrow.array([0.1], pyarrow.float32())}), "{p}", "0.1"),
    ],
)
def test_a_template_takes_any_column_as_it_is_written(tmp_path, table, template, prompt):
    data = tmp_path / ("in.csv" if isinstance(table, str) else "in.parquet")
    data.write_text(table) if isinstance(table, str) else pyarrow.parquet.write_table(table, data)
    own = Template(template)
    file = DataFile(data, data.name, TrainOptions(), template_columns=frozenset(own.columns))
    assert list(map(own.fill, read_file(file))) == [prompt]


def test_a_bad_row_of_a_table_spoils_no_other(talker, tmp_path, out):
    data = tmp_path / "in.csv"
    data.write_bytes(b'prompt,n\n"Bad" he said,1\nGr\xfc\xdfe,2\n"a\nb",3\nc\0,4\nd,5\n')
    headrace.batch(talker, data, out=out, max_tokens=1)
    assert choices_of(out).keys() == {"line-4", "line-7"}
    causes = [text.partition("in.csv:")[2][:12] for _, _, text in errors_of(out)]
    assert causes == ["2: a quoted ", "3: not UTF-8", "6: not UTF-8"]


def test_a_rows_constraint_replaces_that_of_the_flags(talker, tmp_path, out):
    rows = [{"id": "flag", "prompt": "a"}, {"id": "own", "prompt": "a", "guided_choice": ["red"]}]
    headrace.batch(talker, write_rows(tmp_path / "in.jsonl", rows), out=out, regex="blue")
    answers = {name: own[0]["message"]["content"] for name, own in choices_of(out).items()}
    assert answers == {"flag": "blue", "own": "red"}


def test_a_folder_resumes_however_it_is_spelt(model, tmp_path, out, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        write_rows(folder / name, [{"prompt": [1, 2], "max_tokens": 1}])
    with pytest.raises(headrace.InputError, match="in the input's folder"):
        headrace.batch(model, folder, out=folder / "out.jsonl")
    headrace.batch(model, folder, out=out)
    monkeypatch.chdir(tmp_path)
    assert headrace.batch(model, "in", out=out)["resumed"] == 2
    assert choices_of(out).keys() == {"a.jsonl:1", "b.jsonl:1"}


def test_a_small_budget_names_the_longest_request(model, tmp_path, out):
    rows = [request(str(most), prompt=[1], max_tokens=most) for most in (2, 4000, 3)]
    with pytest.raises(headrace.InputError, match=r"in\.jsonl:2, which may reach 4,001 tokens"):
        headrace.batch(model, write_rows(tmp_path / "in.jsonl", rows), out=out, ram="64MiB")


@pytest.mark.any_device
@pytest.mark.parametrize("labels", [["yes", "no"], ["1", "10", "very glad indeed", "very sad"]])
def test_labels_have_the_probabilities_that_transformers_gives(talker, tmp_path, out, labels):
    prompts = [f"Review {i}: {'so ' * 9 * i}good. Verdict:" for i in range(6)]
    data = write_rows(tmp_path / "in.jsonl", [{"id": p, "prompt": p} for p in prompts])
    result = headrace.batch(talker, data, out=out, choices=labels, raw=True, precision="fp32")
    assert result["output_tokens"] == 0
    assert result["plan"]["kv_pool_layers"] == 1
    tokenizer, expected = AutoTokenizer.from_pretrained(talker), reference.load(talker)
    for prompt, [choice] in choices_of(out).items():
        weights, length = {}, len(tokenizer.encode(prompt))
        for label in labels:
            ids = torch.tensor(tokenizer.encode(f"{prompt} {label}"))
            with torch.no_grad():
                rows = expected(ids[None]).logits[0, length - 1 : -1].double().log_softmax(-1)
            weights[label] = rows.gather(1, ids[length:, None]).sum().exp().item()
        if "10" in labels:
            weights["1"] -= weights["10"]
        shares = {label: weight / sum(weights.values()) for label, weight in weights.items()}
        assert choice["probabilities"] == pytest.approx(shares, rel=2e-3, abs=0)
        assert choice["text"] == max(shares, key=shares.get)


def test_a_resume_from_any_byte_answers_each_request_once(model, tmp_path, out):
    rows = [*grouped(2, 3, 40, 5, max_tokens=3), request("bad", prompt=[])]
    data = write_rows(tmp_path / "in.jsonl", rows)
    headrace.batch(model, data, out=out)
    whole, expected = out.read_bytes(), choices_of(out)
    for cut in [3, len(whole) - 1, len(whole), *random.Random(0).sample(range(len(whole)), 5)]:
        out.write_bytes(whole[:cut] + b"\0" * (cut % 3))
        result = headrace.batch(model, data, out=out)
        assert (result["resumed"], result["failed"]) == (whole[:cut].count(b"\n"), 1)
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])
        assert (choices_of(out), len(errors_of(out))) == (expected, 1)


def test_a_changed_input_or_setting_loses_no_answer(model, tiny, tmp_path, out):
    rows = grouped(1, 3, 5, 5, max_tokens=2)
    data = write_rows(tmp_path / "in.jsonl", [*rows[:2], request("2", prompt=[])])
    headrace.batch(model, data, out=out)
    result = headrace.batch(model, write_rows(data, rows[::-1]), out=out)
    assert (result["resumed"], len(choices_of(out)), errors_of(out)) == (2, 3, [])
    before, given = out.read_bytes(), data.read_bytes()
    changed = write_rows(tmp_path / "changed.jsonl", [request("0", prompt=[1]), *rows[1:]])
    for cause, own, file, options in [
        ("other flags", model, data, {"out": out, "precision": "fp32"}),
        ("another model", tiny, data, {"out": out}),
        ('"0" has changed', model, changed, {"out": out}),
        ("is the input", model, data, {"out": data}),
        ("no result of", model, changed, {"out": data}),
    ]:
        with pytest.raises(headrace.InputError, match=cause):
            headrace.batch(own, file, **options)
        assert (out.read_bytes(), data.read_bytes()) == (before, given)


def test_a_full_disk_leaves_whole_records(model, tmp_path, out, capsys, monkeypatch):
    # Under the limit, Python would keep cut-off bytecode, which breaks every later import.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    data = write_rows(tmp_path / "in.jsonl", grouped(1, 30, 1, 2, max_tokens=2))
    words, limits = ["batch", *map(str, (model, data, "--out", out))], resource.RLIMIT_FSIZE
    usual = resource.getrlimit(limits)
    for size, cause in [(1000, "cannot keep the requests"), (12000, "the same command resumes")]:
        resource.setrlimit(limits, (size, usual[1]))
        try:
            status = main(words)
        finally:
            resource.setrlimit(limits, usual)
        assert status == 1
        assert cause in capsys.readouterr().err
    assert 0 < len(choices_of(out)) < 30
    assert main(words) == 0
    assert len(choices_of(out)) == 30


def test_ctrl_c_and_a_kill_are_resumed_inside_the_budget(model, tmp_path, out):
    data = write_rows(tmp_path / "in.jsonl", grouped(20, 10, 70, 9, max_tokens=8))
    words = ("batch", model, data, "--out", out, "--ram", "400MiB")
    for stop, status in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        size = out.stat().st_size if out.exists() else 0
        with running(*words, "--max-sequences", 1) as process:
            wait_until(lambda: out.exists() and out.stat().st_size > size, process)  # noqa: B023
            os.kill(process.pid, signal.SIGSTOP)
            with pytest.raises(headrace.InputError, match="another process"):
                headrace.batch(model, data, out=out)
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            assert process.wait() == status
            assert ("same command resumes" in process.stderr.read()) == (status == 130)
    result = run_json(*words)
    assert 0 < result["resumed"] < 200 == len(choices_of(out))
    assert result["peak_ram_bytes"] <= 400 * 2**20
