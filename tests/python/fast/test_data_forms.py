"""Each form of row gives the ids and labels that its users expect."""

import json
import random
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import headrace
import pytest
from headrace.cli import main
from headrace.data.examples import ExampleReader
from headrace.data.forms import KNOWN_COLUMNS, Pair, understand
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.infer.prompts import Prompts
from headrace.infer.settings import ChatFields
from headrace.options.training import TrainOptions
from headrace.text import codec
from headrace.text.codec import Codec
from helpers.chats import (
    CHATS,
    REAL_TEMPLATES,
    TOOLS,
    TRL_TEMPLATES,
    byte_tokenizer,
    say,
    trained_pieces,
)
from helpers.support import read_rows, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

Q, A, B = say("user", "Q"), say("assistant", "A"), say("assistant", "B")
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def turn(speaker, value):
    return {"from": speaker, "value": value}


SHAREGPT_TOOLS = {
    "conversations": [
        turn("human", "Question one?"),
        turn("function_call", json.dumps(CALL)),
        turn("observation", "Drizzle"),
        turn("gpt", "Answer one."),
    ],
    "tools": json.dumps([TOOLS[0]["function"]]),
}


def reader_for(folder, **options):
    shape = SimpleNamespace(vocabulary=10**6, max_positions=10**5, task="generate")
    source = SimpleNamespace(codec=partial(Codec, folder), shape=shape, need=lambda *_: None)
    return ExampleReader(source, TrainOptions(**options))


def encoded(folder, rows, **options):
    reader = reader_for(folder, **options)
    examples = list(reader.read([write_rows(folder / "rows.jsonl", rows)]))
    return examples, "\n".join(reader.counts.warnings())


@pytest.fixture
def qwen3(tmp_path):
    return byte_tokenizer((TRL_TEMPLATES / "qwen3.jinja").read_text(), tmp_path, "<|im_end|>")


@pytest.mark.parametrize(
    ("row", "messages", "trained"),
    [
        ({"conversations": [turn("Human", "Q"), {"From": "GPT", "Value": "A"}]}, [Q, A], [1]),
        ({"messages": [say("user", [{"type": "text", "text": "Q"}]), A]}, [Q, A], [1]),
        ({"messages": json.dumps([Q, A]), "system": "S"}, [say("system", "S"), Q, A], [2]),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, [Q, A], [1]),
        ({"instruction": "Q", "context": "C", "response": "A"}, [say("user", "Q\n\nC"), A], [1]),
        ({"instruction": "Q", "output": "A", "history": [["Q", "B"]]}, [Q, B, Q, A], [3]),
        ({"input": "Q", "output": "A"}, [Q, A], [1]),
        ({"question": "Q", "answer": 18, "source": "web"}, [Q, say("assistant", "18")], [1]),
        ({"source": ["P. ", "Q."], "target": ["A", "B"]}, [say("user", "P. Q."), A], [1]),
    ],
)
def test_forms_become_chats(row, messages, trained):
    chat = understand(row)
    assert (chat.messages, chat.trained) == (messages, trained)
    assert chat.references == row.get("target", [messages[-1]["content"]])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": "Q", "chosen": [A], "rejected": [B]},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"question": "Q", "system": "", "chosen": "A", "rejected": "B"},
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        {"conversations": [turn("human", "Q")], "chosen": turn("gpt", "A"), "rejected": B},
    ],
)
def test_every_form_of_a_pair_is_the_same_pair(row):
    assert understand(row) == Pair(*(understand({"messages": [Q, side]}) for side in (A, B)))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Q", "answer": "A", "response": "B"}, "could be the completion"),
        ({"source": "web", "answer": "A"}, "cannot tell"),
        ({"prompt": "Q", "completion": "A", "label": "False"}, "must not be learned"),
        ({"text": "Q", "answer": "A"}, '"text" may be plain text, or the prompt'),
        ({"chosen": [Q, A], "rejected": [say("user", "R"), B]}, "the same prompt"),
        ({"messages": [say("user", [{"type": "image_url"}]), A]}, "must name one file"),
        ({"prompt": "Q", "completion": float("nan")}, "must be text"),
    ],
)
def test_an_ambiguous_row_is_refused(row, cause):
    with pytest.raises(InputError, match=cause):
        understand(row)


def test_any_values_under_known_keys_give_examples_or_a_message(qwen3, tmp_path):
    generator, read = random.Random(0), 0
    values = ["", " ", "x", 3, True, None, [], {}, [1, 2], ["a", "b"], [["a", "b"]], [None], Q]
    values += [[Q], [A], [Q, A], [A, Q], {"messages": [Q]}, {"messages": 1}, [turn("tool", "R")]]
    cores = [("prompt", "completion"), ("chosen", "rejected"), ("messages",), ("input_ids",)]
    readers = [reader_for(tmp_path), reader_for(tmp_path, objective="dpo")]
    for _ in range(500):
        keys = [*generator.choice(cores), *generator.sample(sorted(KNOWN_COLUMNS), 2)]
        data = write_rows(tmp_path / "d.jsonl", [{key: generator.choice(values) for key in keys}])
        try:
            read += len(list(generator.choice(readers).read([data])))
        except InputError as error:
            assert str(error).startswith(f"{data}:1: ")  # noqa: PT017
    assert read > 10


def test_rows_without_an_answer_are_dropped_and_counted(qwen3, tmp_path):
    answers = ["A", None, " ", ""]
    rows = [{"prompt": "Q", "completion": text, "note": "Two words"} for text in answers]
    examples, warnings = encoded(tmp_path, rows)
    assert len(examples) == 1
    assert "rows.jsonl:2: row dropped, as it has no trainable token (3 rows in all)" in warnings
    assert 'columns that are not used: ["note"]' in warnings


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_tool_turns_are_trained_as_they_are_served(name, shared, tmp_path):
    end, _ = REAL_TEMPLATES[name]
    template = (shared / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(template, tmp_path, end if end == "</s>" else "<eos>")
    (example,), warnings = encoded(tmp_path, [SHAREGPT_TOOLS])
    call, answer = trained_pieces(tokenizer, example.labels)
    assert ("Oslo" in call, "Answer one." in answer, warnings) == (True, True, "")
    assert "Drizzle" not in call + answer
    chat = understand(SHAREGPT_TOOLS)
    request = ChatFields(messages=chat.messages, tools=TOOLS, add_generation_prompt=False)
    served, *_ = Prompts(codec.Codec(tmp_path), 300, []).render(request)
    assert tokenizer.decode(example.ids) == served


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "qwen3", "gptoss"])
@pytest.mark.parametrize("file", ["sharegpt_identity.json", "alpaca_seed_tasks.json"])
def test_real_rows_get_the_masks_of_the_marked_templates(name, file, shared, tmp_path):
    template = (shared / "chat_templates" / f"trl-{name}_training.jinja").read_text()
    tokenizer = byte_tokenizer(template, tmp_path, "<eos>")
    rows = json.loads((shared / "finetune" / file).read_text())[:8]
    for row, example in zip(rows, encoded(tmp_path, rows)[0], strict=True):
        expected = tokenizer.apply_chat_template(
            understand(row).messages, return_assistant_tokens_mask=True
        )
        assert example.ids == expected["input_ids"]
        assert [int(label != -100) for label in example.labels] == expected["assistant_masks"]


def test_lost_reasoning_is_reported_and_splitting_keeps_it(qwen3, tmp_path):
    first, second = (say("assistant", n, reasoning_content=f"Why {n}") for n in "12")
    rows = [{"messages": [Q, first, Q, second]}]
    assert "--split-turns" in encoded(tmp_path, rows)[1]
    examples, warnings = encoded(tmp_path, rows, split_turns=True)
    assert [trained_pieces(qwen3, example.labels) for example in examples] == [
        [f"<think>\nWhy {n}\n</think>\n\n{n}<|im_end|>\n"] for n in "12"
    ]
    assert not warnings


def test_pairs_get_the_tokens_of_trl(small_model, shared, tmp_path):
    from datasets import Dataset
    from trl import DPOTrainer
    from trl.trainer import dpo_trainer

    tokenizer = PreTrainedTokenizerFast.from_pretrained(small_model)
    real = read_rows(shared / "finetune" / "openai_preference.jsonl")[:20]
    keys = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
    chats = [{"prompt": r["input"]["messages"]} | {k: r[v] for k, v in keys.items()} for r in real]
    history = CHATS["several turns"][:4]
    for ours, theirs in [
        (real, chats),
        ([{"chosen": [*history, A], "rejected": [*history, B]}], None),
        ([{"prompt": "The sky is ", "chosen": "blue.", "rejected": "7 km up."}], None),
        ([{"chosen": "The sky is blue.", "rejected": "The sky is green."}], None),
    ]:
        trainer = SimpleNamespace(_tokenizer=tokenizer)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dpo_trainer, "global_then_local_main_first", nullcontext)
            patch.setattr(dpo_trainer.logger, "warning_once", print)
            settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
            rows = Dataset.from_list(theirs or ours)
            rows = DPOTrainer._prepare_dataset(trainer, rows, tokenizer, settings, "train")
        expected = [
            (row["prompt_ids"] + row[side], [-100] * len(row["prompt_ids"]) + row[side])
            for row in rows
            for side in ("chosen_ids", "rejected_ids")
        ]
        for given in (ours, list(rows)):
            reader = reader_for(small_model, objective="dpo")
            examples = reader.read([write_rows(tmp_path / "d.jsonl", given)])
            assert [(example.ids, example.labels) for example in examples] == expected


def test_a_pair_is_kept_or_dropped_whole_and_dpo_takes_nothing_else(tmp_path):
    good = {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}
    examples, warnings = encoded(tmp_path, [good | {"rejected_ids": []}, good], objective="dpo")
    assert [example.labels for example in examples] == [[-100, 2], [-100, 3]]
    assert "rows.jsonl:1: row dropped" in warnings
    examples, warnings = encoded(tmp_path, [good])
    assert ([example.ids for example in examples], "--objective dpo" in warnings) == (
        [[1, 2]],
        True,
    )
    with pytest.raises(InputError, match=r"rows\.jsonl:2: --objective dpo needs pairs"):
        encoded(tmp_path, [good, {"input_ids": [1, 2]}], objective="dpo")


@pytest.mark.parametrize("seed", range(6))
def test_long_text_predicts_each_token_of_the_whole_once(seed, tmp_path):
    generator = random.Random(seed)
    words = ["the", "them", " ", " ", "\n", "\n\n", "12", "字", "🙂", "é", ". "]
    text = "x" + "".join(generator.choices(words, k=30_000)) + "x"
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if framed := seed % 2:  # As SentencePiece does it: a start token, and no split into words.
        tokenizer.pre_tokenizer, tokenizer.normalizer = None, normalizers.Prepend("▁")
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=["<s>", "</s>"])
    tokenizer.train_from_iterator([text[:3000]], trainer)
    if framed:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(tmp_path)
    (tmp_path / "d.txt").write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-16"))
    length = generator.choice([2, 100, 1000])
    for data in (tmp_path / "d.txt", write_rows(tmp_path / "d.jsonl", [{"text": text}])):
        reader = reader_for(tmp_path, max_length=length)
        windows = [example.labels for example in reader.read([data])]
        assert [t for w in windows for t in w[1:]] == [*tokenizer.encode(text).ids[1:], 1]
        starts = [0 if framed else before[-1] for before in windows[:-1]]
        assert [window[0] for window in windows[1:]] == starts
        assert (reader.counts.longest, reader.counts.warnings()) == (length, [])


@pytest.fixture(scope="module")
def tiny_chat(small_model, tmp_path_factory):
    """A tiny model with a real tokenizer."""
    folder = tmp_path_factory.mktemp("chat")
    save_tiny_model(FAMILIES["llama"], folder, vocab_size=49152, max_position_embeddings=4096)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((small_model / name).read_bytes())
    return folder


def test_every_real_file_is_read_whole_and_trains(tiny_chat, shared, tmp_path):
    for data in [*(shared / "finetune").iterdir(), *(shared / "multilingual").glob("*.tsv")]:
        run, text = tmp_path / data.name, data.read_text()
        summary = headrace.train(tiny_chat, data, out=run, steps=2, batch_tokens=64, save_every=0)
        account = json.loads((run / "data.json").read_text())
        rows = json.loads(text) if data.suffix == ".json" else text.strip().split("\n")
        assert (summary["steps"], account["examples"]) == (2, len(rows)), data.name
        assert not [text for text in account["warnings"] if "row cut" in text or "leaves" in text]


def test_a_recipe_names_model_data_and_columns_and_the_run_keeps_an_account(tiny_chat, tmp_path):
    (tmp_path / "a.csv").write_text(f"Frage;Antwort\n{'word ' * 900};Yes\n")
    (tmp_path / "b.txt").write_text("Some text.")
    data = [str(tmp_path / "a.csv"), str(tmp_path / "b.txt")]
    recipe = {"model": str(tiny_chat), "data": data, "out": str(tmp_path / "run"), "steps": 1}
    columns = {"prompt": "Frage", "completion": "Antwort"}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"columns": columns}))
    assert main(["train", "--config", str(tmp_path / "recipe.yaml")]) == 0
    account = json.loads((tmp_path / "run" / "data.json").read_text())
    (prompt, answer), prose = account.pop("samples")
    assert len(prompt[0]) < 3000
    assert (prompt[0].endswith("assistant\n"), prompt[1]) == (True, False)
    assert answer == ["Yes<|im_end|>\n", True]
    assert prose == [["Some", False], [" text.<|im_end|>", True]]
    examples = ExampleReader(ModelSource(tiny_chat), TrainOptions(columns=columns))
    tokens = sum(len(e.ids) for e in examples.read([tmp_path / "a.csv", tmp_path / "b.txt"]))
    counted = {"examples": 2, "tokens": tokens, "labels": 6, "warnings": []}
    assert account == {"version": 1, "model": str(tiny_chat), "files": data, **counted}


def test_data_prints_the_distribution_and_needs_its_arguments(tiny, tmp_path, capsys):
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": [1] * n} for n in range(2, 22)])
    assert main(["data", str(tiny), str(data), "--show", "0", str(data)]) == 0
    tokens, labels = (line.split()[1:] for line in capsys.readouterr().out.splitlines()[-2:])
    assert tokens == ["2", "6", "11", "16", "20", "21", "21"]
    assert labels == [str(int(count) - 1) for count in tokens]
    assert main(["data", str(tiny)]) == 2
    assert "DATA is required" in capsys.readouterr().err
