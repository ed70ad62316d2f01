"""`headrace eval` against Transformers and the metrics' own libraries, and lm-eval's requests."""

import json
import math
from collections import Counter

import headrace
import pytest
import sacrebleu
import torch
from headrace.cli import main
from headrace.evaluation.choices import Choice, as_choice
from headrace.evaluation.overlap import Bleu, ExactMatch, Rouge
from headrace.evaluation.scripts import LETTER, ScriptShare
from headrace.infer.loaded import LoadedModel
from helpers import reference
from helpers.serving import serving
from helpers.support import random_rows, run_json, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoTokenizer

EXACT = {"precision": "fp32", "ram": "4GiB"}
QUESTIONS = [
    ("What drives a turbine?", ["moonlight", "falling water", "salt"], 1),
    ("What is frozen water called?", ["ice", "a cloud of vapour", "sand"], 0),
    ("Which river is in Asia?", ["the Nile", "Amazon", "the long Yangtze"], 2),
    ("What holds a lake back?", ["a dam of earth", "wind", "a net"], 0),
]


@pytest.fixture(scope="module")
def talker(small_model, tmp_path_factory):
    """A tiny model with a real tokenizer and template."""
    tokenizer, folder = AutoTokenizer.from_pretrained(small_model), tmp_path_factory.mktemp("talk")
    tokenizer.save_pretrained(folder)
    return save_tiny_model(FAMILIES["llama"], folder, vocab_size=len(tokenizer))


@torch.no_grad()
def logprob(model, ids, first):
    scores = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return sum(scores[i - 1, ids[i]].item() for i in range(first, len(ids)))


def judged(judge, *rows):
    for output, references in rows:
        judge.add(output, references)
    return judge.result(len(rows))


def test_perplexity_of_real_text_matches_transformers(small_model, shared, tmp_path):
    text = (shared / "eval" / "wikitext2_test.txt").read_text()[3:1000].strip()
    (tmp_path / "part.txt").write_text(text)
    result = headrace.evaluate(small_model, tmp_path / "part.txt", max_length=96, ram="4GiB")
    tokenizer, model = AutoTokenizer.from_pretrained(small_model), reference.load(small_model)
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    windows = [ids[at : at + 96] for at in range(0, len(ids) - 1, 95)]
    expected = math.exp(-sum(logprob(model, window, 1) for window in windows) / (len(ids) - 1))
    assert (result["examples"], result["scored_tokens"]) == (len(windows), len(ids) - 1)
    assert result["metrics"]["perplexity"] == pytest.approx(expected, rel=0.005)


def test_only_labels_count_few_requests_are_open_and_long_rows_are_reported(
    tiny, tmp_path, monkeypatch
):
    rows, open_counts, start = random_rows(40), [], LoadedModel.start
    monkeypatch.setattr(
        LoadedModel, "start", lambda *a: open_counts.append(a[0].open_count) or start(*a)
    )
    data = write_rows(tmp_path / "rows.jsonl", rows)
    limits = {"max_length": 50, "max_sequences": 2, "micro_batch_tokens": 16}
    result = headrace.evaluate(tiny, data, **limits, **EXACT)
    kept = [row for row in rows if len(row["input_ids"]) <= 50]
    with torch.no_grad():
        loss = reference.mean_loss(reference.load(tiny), kept)
    assert result["metrics"] == pytest.approx({"loss": loss, "perplexity": math.exp(loss)}, 1e-5)
    assert (result["examples"], result["skipped"]) == (len(kept), 40 - len(kept))
    assert f"too long for 50 tokens ({40 - len(kept)} rows in all)" in result["warnings"][0]
    assert max(open_counts) == 3


def test_choices_are_scored_as_with_transformers(talker, tmp_path):
    rows = [
        {"question": q, "choices": {"text": texts, "label": list("ABC")}, "answerKey": "ABC"[gold]}
        for q, texts, gold in QUESTIONS
    ]
    result = headrace.evaluate(talker, write_rows(tmp_path / "arc.jsonl", rows), show=4, **EXACT)
    tokenizer, model = AutoTokenizer.from_pretrained(talker), reference.load(talker)
    right = Counter()
    for (question, texts, gold), sample in zip(QUESTIONS, result["samples"], strict=True):
        context = f"Question: {question}\nAnswer:"
        first = len(tokenizer.encode(context))
        scores = [logprob(model, tokenizer.encode(f"{context} {text}"), first) for text in texts]
        assert sample["logprobs"] == pytest.approx(scores, abs=1e-3)
        normed = [score / len(text) for score, text in zip(scores, texts, strict=True)]
        right["accuracy"] += (scores[gold] == max(scores)) / 4
        right["accuracy_norm"] += (normed[gold] == max(normed)) / 4
    assert result["metrics"] == dict(right)


def test_a_pair_is_a_choice_of_two_and_a_tie_loses(talker, tmp_path):
    short, long = "Yes", "Yes, and it goes on for many more tokens"
    sides = [(short, long), (short, long), (long, short), (short, short)]
    rows = [{"question": "Is it wet?", "chosen": a, "rejected": b} for a, b in sides]
    result = headrace.evaluate(talker, write_rows(tmp_path / "pairs.jsonl", rows), **EXACT)
    assert result["metrics"]["accuracy"] == 0.5
    assert [(s["reference"], s["output"]) for s in result["samples"]][2] == (long, short)


LETTERED = Choice("Why?\nA. up\nB. down\nAnswer:", ["A", "B"], 1)
CLOZE = Choice("Question: Why?\nAnswer:", ["up", "down"], 1)
ARC = [{"text": "up", "label": "A"}, {"text": "down", "label": "B"}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"choices": ["up", "down"], "answer": 1}, LETTERED),
        ({"choices": '["up", "down"]', "answer": "1"}, LETTERED),
        ({"options": ["up", "down"], "answer": "down"}, LETTERED),
        ({"a": "up", "b": " down ", "c": "", "answer": " b"}, LETTERED),
        ({"choices": {"text": ["up", "down"], "label": ["1", "2"]}, "answerkey": "2"}, CLOZE),
        ({"question": {"stem": "Why?", "choices": ARC}, "answerkey": "B"}, CLOZE),
        (
            {"activity_label": "Row", "ctx_a": "[header] Sit [title] Pull.", "ctx_b": "he"}
            | {"endings": ["rows [step] on", "sinks"], "label": "0"},
            Choice("Row: Sit. Pull. He", ["rows on", "sinks"], 0),
        ),
        ({"answer": "Because."}, None),
    ],
)
def test_the_usual_forms_of_multiple_choice_are_worded_as_in_lm_eval(fields, expected):
    assert as_choice({"question": "Why?"} | fields) == expected


def test_generation_is_greedy_and_the_result_is_saved(talker, tmp_path):
    chats = [[{"role": "user", "content": question}] for question, _, _ in QUESTIONS]
    with headrace.LLM(talker, system="Be brief.", **EXACT) as llm:
        outputs = [answer.text for answer in llm.chat_many(chats, max_tokens=6, temperature=0)]
    rows = [
        {"prompt": c[0]["content"], "target": ["no", o]}
        for c, o in zip(chats, outputs, strict=True)
    ]
    rows[1]["target"] = ["no"]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = ["--system", "Be brief.", "--max-tokens", 6, "--limit", 3, "--precision", "fp32"]
    result = run_json("eval", talker, data, *flags, "--ram", "900MiB", "--out", tmp_path)
    assert json.loads((tmp_path / "eval.json").read_text()) == result
    head = {"version": 1, "model": str(talker), "adapter": None, "data": [str(data)], "examples": 3}
    assert result.items() >= head.items()
    assert [sample["output"] for sample in result["samples"]] == outputs[:3]
    assert result["metrics"]["exact_match"] == pytest.approx(2 / 3)
    assert result["metrics"]["rougeL"] == pytest.approx(200 / 3)
    assert result["metrics"].keys() >= {"perplexity", "bleu", "rouge1", "rouge2"}
    assert result["bleu_signature"].startswith("nrefs:var|")
    assert "output cut" in result["warnings"][0]


def test_the_perplexity_of_a_chat_is_that_of_its_answer(talker, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(talker)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A river?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode("The Nile.<|im_end|>\n")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "A river?", "completion": "The Nile."}])
    result = headrace.evaluate(talker, data, metrics="perplexity", system="Be brief.", **EXACT)
    expected = -logprob(reference.load(talker), prompt + answer, len(prompt)) / len(answer)
    assert result["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", '{"prompt": "One"}\n{"messages": [{"role": "user", "content": "Two"}]}\n'),
        ("rows.csv", "question\nOne\nTwo\n"),
        ("lines.txt", "One\n\nTwo\n"),
    ],
)
def test_prompts_alone_do_for_script_adherence(talker, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    result = headrace.evaluate(talker, tmp_path / name, script="Thai", regex="ab น้ำ กขค", **EXACT)
    assert [(s["prompt"], s["reference"]) for s in result["samples"]] == [("One", ""), ("Two", "")]
    assert result["metrics"] == {"script": 6 / 8}


@pytest.mark.parametrize(
    ("script", "text", "share"),
    [
        ("Hant", "這條河流到台北，有三公里。", 1),  # noqa: RUF001
        ("Hans", "這條河流到台北，有三公里。", 0),  # noqa: RUF001
        ("hant", "这条河流到台北", 0),
        ("Hans", "这条河流到乾隆的家", 1),
        ("Hant", "這条河 abc", 0.25),
        ("Hant", "山水人口", 0),
        ("Cyrillic", "река 12, ab!", 4 / 6),
        ("Jpan", "川のダムー", 1),
        ("Latn", "", 0),
    ],
)
def test_characters_of_both_chinese_scripts_earn_nothing_by_themselves(script, text, share):
    assert judged(ScriptShare(script), (text, [])) == {"script": pytest.approx(share)}


def test_real_chinese_and_thai_are_told_apart(shared):
    files = {"Hant": "zh_hant_sentences.txt", "Hans": "mgsm_zh_hans.tsv", "Thai": "mgsm_th.tsv"}
    for script in files:
        for own, name in files.items():
            text = (shared / "multilingual" / name).read_text()
            share = judged(ScriptShare(script), (text, []))["script"]
            assert share == pytest.approx(float(script == own), abs=0.03)


@pytest.mark.parametrize(
    ("extract", "output", "expected", "matches"),
    [
        (None, " Paris\n", "Paris", 1),
        (None, "paris", "Paris", 0),
        ("number", "First 3, then $1,250.00.", "2 + 3 = <<5>>\n#### 1250", 1),
        ("number", "答案是-3。", "-3", 1),
        ("number", "16-3", "-3", 0),
        ("number", "ได้ ๑๘ บาท", "18", 1),
        ("#### (.+)", "#### 18", "18", 1),
        ("#### (.+)", "18", "18", 0),
    ],
)
def test_exact_match_compares_the_last_matches(extract, output, expected, matches):
    assert judged(ExactMatch(extract), (output, ["other", expected])) == {"exact_match": matches}


@pytest.mark.parametrize(
    ("tokenize", "outputs", "references"),
    [
        ("13a", ["The dam's gate is open now.", ""], ["The dam's gate is shut now.", "It rains."]),
        ("zh", ["這條河流到大海。", "今天下雨"], ["這條河流到湖裡。", "今天下大雨"]),
        ("char", ["แม่น้ำไหลลงทะเล", "ฝนตก"], ["แม่น้ำไหลลงบึง", "ฝนตกหนัก"]),
    ],
)
def test_bleu_is_that_of_the_corpus_with_a_tokenizer_for_its_script(tokenize, outputs, references):
    rows = [(outputs[0], [references[0], "now"]), (outputs[1], references[1:])]
    bleu = Bleu(Counter(LETTER.findall("".join(references))))
    expected = sacrebleu.corpus_bleu(outputs, [references, ["now", None]], tokenize=tokenize).score
    assert judged(bleu, *rows)["bleu"] == pytest.approx(expected)
    assert expected > 10
    assert f"tok:{tokenize}" in bleu.signature


def test_rouge_is_the_library_s_for_english_and_sees_other_scripts():
    output, references = "The dam's 2 gates_are OPEN.", ["A wall.", "Open the dam's 2 gates"]
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score_multi(references, output)
    scores = judged(Rouge(), (output, references))
    assert scores == pytest.approx({name: 100 * score.fmeasure for name, score in expected.items()})
    assert judged(Rouge(), ("今天下雨", ["今天下雪"]))["rouge1"] == 75
    assert Rouge.tokenize("น้ำ2 Über река") == ["น้", "ำ", "2", "über", "река"]


ANSWERED = {"prompt": "Why?", "completion": "So."}
ASKED = {"question": "Why?", "choices": ["1", "0"]}


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (ANSWERED, {"metrics": "blue"}, "--metrics: unknown metric 'blue'"),
        (ANSWERED, {"metrics": "script"}, "needs --script"),
        (ANSWERED, {"script": "Klingon"}, "unknown script 'Klingon'"),
        (ANSWERED, {"extract": "("}, "--extract: not a regular expression"),
        (ANSWERED, {"metrics": "bleu,choice"}, "no row has the form that choice needs"),
        (ANSWERED, {"max_length": 4}, "rows.jsonl:1: row skipped, as it is too long"),
        (ANSWERED, {"out": "rows.jsonl"}, "is the data"),
        (ANSWERED, {"out": "none/eval.json"}, "no such folder"),
        ({"a": "1", "b": None, "c": "3"}, {}, "rows.jsonl:1: the choices must be a list of"),
        (ASKED, {}, "rows.jsonl:1: this row has choices, but no"),
        (ASKED | {"answer": 2}, {}, "rows.jsonl:1: the answer 2 is none of the choices"),
        (ASKED | {"answer": "0"}, {}, "both a choice's text and another's number"),
        ({"input_ids": [1, 10**6]}, {}, "rows.jsonl:1: token id 1000000 is outside"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, {}, "each label must be its own token"),
    ],
)
def test_bad_input_is_named_before_the_model_loads(
    talker, tmp_path, monkeypatch, row, options, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(LoadedModel, "__init__")
    with pytest.raises(headrace.InputError, match=message):
        headrace.evaluate(talker, write_rows(tmp_path / "rows.jsonl", [row]), **options)


def test_the_server_answers_what_lm_eval_asks(talker):
    """As its local-completions and local-chat-completions send and read them."""
    tokenizer, model = AutoTokenizer.from_pretrained(talker), reference.load(talker)
    context, common = tokenizer.encode("A river"), {"temperature": 0, "seed": 1234}
    likeliest = model.generate(torch.tensor([context]), do_sample=False, max_new_tokens=3)
    prompts = [likeliest[0].tolist(), tokenizer.encode("A river runs dry")]
    until = {"model": str(talker), "max_tokens": 3, "stop": ["\n\n", "<|im_end|>"], **common}
    with serving(talker, "--precision", "fp32") as server:
        scoring = {"max_tokens": 1, "logprobs": 1, "echo": True, **common}
        scored = server.post("/v1/completions", model=str(talker), prompt=prompts, **scoring)
        written = server.post("/v1/completions", prompt=[context], **until)
        said = server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": "A"}], **until
        )
    greedy = []
    for choice, ids in zip(scored["choices"], prompts, strict=True):
        own, top = (
            choice["logprobs"][key][len(context) : -1] for key in ("token_logprobs", "top_logprobs")
        )
        assert sum(own) == pytest.approx(logprob(model, ids, len(context)), abs=1e-3)
        greedy.append(own == [max(each.values()) for each in top])
    assert greedy == [True, False]
    assert written["choices"][0]["text"] == tokenizer.decode(prompts[0][len(context) :])
    assert said["choices"][0]["message"]["content"] != ""


def test_a_folders_test_split_is_the_held_out_one(tiny, tmp_path):
    (tmp_path / "data").mkdir()
    for name, length in (("train", 9), ("test", 5)):
        (tmp_path / "data" / f"{name}.jsonl").write_text(f'{{"input_ids": {list(range(length))}}}')
    scores = headrace.evaluate(tiny, tmp_path / "data", precision="fp32")
    assert scores["scored_tokens"] == 4
    options = {"eval_data": tmp_path / "data", "precision": "fp32", "out": tmp_path / "run"}
    summary = headrace.train(tiny, tmp_path / "data", **options)
    assert summary["tokens"] == 9
    assert abs(summary["eval_loss_before"] - scores["metrics"]["loss"]) < 1e-5


def test_scores_that_cannot_be_stored_are_printed(tiny, token_rows, tmp_path, monkeypatch, capsys):
    def fill_disk(*_):
        raise headrace.Error("No space left on device")

    earlier = headrace.evaluate(tiny, token_rows, out=tmp_path)
    monkeypatch.setattr("headrace.evaluation.running.write_object", fill_disk)
    assert main(["eval", str(tiny), str(token_rows), "--out", str(tmp_path), "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["metrics"] == earlier["metrics"]
    assert "eval.json is not stored: No space left on device" in printed.err
    assert json.loads((tmp_path / "eval.json").read_text()) == earlier


def test_out_keeps_earlier_results_and_other_files(tiny, token_rows, tmp_path):
    for limit in (1, 2, 3):
        headrace.evaluate(tiny, token_rows, out=tmp_path, limit=limit)
    stored = {p.stem: json.loads(p.read_text())["examples"] for p in tmp_path.glob("*eval*")}
    assert stored == {"eval-1": 1, "eval-2": 2, "eval": 3}
    (tmp_path / "taken" / "eval.json").mkdir(parents=True)
    for out in (tiny / "config.json", tmp_path / "taken"):
        with pytest.raises(headrace.InputError, match="is not a result"):
            headrace.evaluate(tiny, token_rows, out=out)
