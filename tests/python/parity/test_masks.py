"""Which tokens of a chat are trained, against Transformers' rendering and TRL's masks."""

import json
import re

import pytest
from headrace.text.codec import Codec
from headrace.text.fitting import spell_out_calls, spell_out_tools
from headrace.text.messages import clean_messages
from helpers.chats import (
    CALL,
    CHATS,
    REAL_TEMPLATES,
    SPECIAL,
    TOOLS,
    TRL_TEMPLATES,
    byte_tokenizer,
    say,
    trained_pieces,
)
from helpers.support import read_rows, run_cli, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from transformers import AutoTokenizer, PreTrainedTokenizerFast


def encode(folder, chat):
    messages = clean_messages(CHATS[chat], "messages")
    tools = TOOLS if chat == "tools" else None
    example = Codec(folder).encode_chat(messages, tools, range(len(messages)), 10**5)
    return messages, tools, example


@pytest.mark.parametrize("marks", ["with marks", "without marks"])
@pytest.mark.parametrize(
    ("name", "chat"),
    [(name, chat) for name in ("qwen2_5", "qwen3") for chat in CHATS]
    + [(name, chat) for name in ("llama3", "smollm2") for chat in list(CHATS)[:2]],
)
def test_masks_equal_those_of_trl(name, chat, marks, tmp_path):
    template = (TRL_TEMPLATES / f"{name}_training.jinja").read_text()
    tokenizer = byte_tokenizer(template, tmp_path, "</s>")
    if marks == "without marks":
        plain = re.sub(r"\{%(-?) *(end)?generation *(-?)%\}", r"{%\1 set _ = 0 \3%}", template)
        (tmp_path / "chat_template.jinja").write_text(plain)
    messages, tools, example = encode(tmp_path, chat)
    expected = tokenizer.apply_chat_template(
        messages, tools=tools, return_assistant_tokens_mask=True
    )
    assert example.ids == expected["input_ids"]
    assert [int(label != -100) for label in example.labels] == expected["assistant_masks"]


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_real_templates_train_each_answer_and_its_end_token(name, chat, shared, tmp_path):
    end, knows_tools = REAL_TEMPLATES[name]
    template = (shared / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(template, tmp_path, end if end in ("</s>",) else "<eos>")
    messages, tools, example = encode(tmp_path, chat)
    if chat == "tools" and not knows_tools:
        messages, tools = spell_out_tools(spell_out_calls(messages), tools, says_how=True), None
    assert example.ids == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    pieces = trained_pieces(tokenizer, example.labels)
    answers = [message for message in messages if message["role"] == "assistant"]
    assert len(pieces) == len(answers)
    assert pieces[-1].rstrip("\n").endswith(end)
    for piece, answer in zip(pieces, answers, strict=True):
        assert (answer["content"] or "Oslo") in piece
        assert SPECIAL.search(piece.rstrip("\n")[-30:])
        others = [m["content"] for m in messages if m["content"] not in ("", answer["content"])]
        assert not any(other in piece for other in others)


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_a_blank_message_is_never_trained(name, shared, tmp_path):
    end, _ = REAL_TEMPLATES[name]
    template = (shared / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(template, tmp_path, end if end == "</s>" else "<eos>")
    blank = [say("system", ""), say("user", "Q"), say("assistant", "A1"), say("user", "")]
    example = Codec(tmp_path).encode_chat([*blank, say("assistant", "A2")], None, [2, 4], 10**5)
    first, _ = trained_pieces(tokenizer, example.labels)
    assert SPECIAL.fullmatch(first.partition("A1")[2].rstrip("\n"))


@pytest.mark.parametrize(
    ("name", "row", "left_out"),
    [
        ("smollm2", {"messages": CHATS["one turn"], "tools": TOOLS}, ""),
        ("smollm2", {"messages": CHATS["thinking"]}, "reasoning"),
        ("qwen3", {"messages": CHATS["thinking"], "tools": TOOLS}, ""),
    ],
)
def test_what_a_template_leaves_out_is_noticed(name, row, left_out, tmp_path):
    byte_tokenizer((TRL_TEMPLATES / f"{name}_training.jinja").read_text(), tmp_path, "</s>")
    example = Codec(tmp_path).encode_chat(row["messages"], row.get("tools"), range(9), 10**5)
    assert example.left_out == left_out


def test_the_older_form_of_a_tool_call_reads_as_the_newer():
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    older = clean_messages([say("assistant", "A", function_call=function)], "messages")
    assert older[0]["tool_calls"] == [{"type": "function", "function": CALL["function"]}]


def cli_rows(model, data, *flags):
    result = run_cli("data", model, data, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_real_chats_get_the_ids_and_masks_of_trl(small_model, shared):
    data = shared / "finetune" / "openai_messages_train.jsonl"
    # AutoTokenizer would rebuild this tokenizer without tokenizer.json's rule for digits.
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(small_model / "tokenizer.json"))
    template = (TRL_TEMPLATES / "smollm2_training.jinja").read_text()
    for row, chat in zip(cli_rows(small_model, data), read_rows(data), strict=True):
        expected = tokenizer.apply_chat_template(
            chat["messages"], chat_template=template, return_assistant_tokens_mask=True
        )
        pairs = zip(expected["input_ids"], expected["assistant_masks"], strict=True)
        assert row["input_ids"] == expected["input_ids"]
        assert row["labels"] == [token if trained else -100 for token, trained in pairs]


def test_each_kind_of_row_trains_what_it_should(small_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(small_model)
    skipped = [
        say("user", "A"),
        say("assistant", "B", weight=0),
        say("human", "C"),
        say("gpt", "D"),
    ]
    rows = [
        {"prompt": "Two and two?", "completion": "Four."},
        {"prompt": CHATS["thinking"][:3], "completion": [say("assistant", "Last.")]},
        {"messages": skipped},
        {"text": "Plain text."},
        {"input_ids": tokenizer.encode("Own ids")},
        {"input_ids": tokenizer.encode("one two three"), "completion_mask": [0, 0, 1]},
    ]
    actual = cli_rows(small_model, write_rows(tmp_path / "rows.jsonl", rows))
    assert [trained_pieces(tokenizer, row["labels"]) for row in actual] == [
        ["Four.<|im_end|>\n"],
        ["Last.<|im_end|>\n"],
        ["D<|im_end|>\n"],
        ["Plain text.<|im_end|>"],
        ["Own ids"],
        [" three"],
    ]


def test_a_model_without_a_template_exports_the_one_it_was_trained_with(gpt2, tmp_path):
    messages = CHATS["several turns"]
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": messages}])
    assert run_cli("train", gpt2, data, "--out", tmp_path / "run").returncode == 0
    exported = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    (row,) = cli_rows(gpt2, data)
    assert exported.apply_chat_template(messages)["input_ids"] == row["input_ids"]
    assert trained_pieces(exported, row["labels"])[-1] == "Question one?<|endoftext|>"


def test_the_export_stops_at_the_end_token_of_the_template(tmp_path):
    model = save_tiny_model(FAMILIES["llama"], tmp_path / "base", vocab_size=300)
    template = (TRL_TEMPLATES / "llama3_training.jinja").read_text()
    tokenizer = byte_tokenizer(template, model, "</s>")
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": CHATS["one turn"]}])
    assert run_cli("train", model, data, "--out", tmp_path / "run").returncode == 0
    generation = json.loads((tmp_path / "run" / "model" / "generation_config.json").read_text())
    assert generation["eos_token_id"] == [2, tokenizer.convert_tokens_to_ids("<|eot_id|>")]
