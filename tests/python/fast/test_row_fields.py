"""Each field that a row, a message, a part or a call may have is followed or refused by name."""

import json

import pytest
from headrace.data.data_file import DataFile
from headrace.data.examples import ExampleReader
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.infer.batch.inputs import Bodies, read_file
from headrace.options.inference import BatchOptions
from headrace.options.training import DataOptions
from helpers.chats import say
from helpers.speakers import Speaker
from helpers.support import write_rows
from helpers.talkers import template_of
from helpers.tiny_models import FAMILIES, save_tiny_model

Q, END = say("user", "2+2?"), "<|im_end|>\n"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    save_tiny_model(FAMILIES["llama"], folder, vocab_size=300, max_position_embeddings=2048)
    speaker = Speaker(template_of("qwen2_5"), folder)

    def read(row, **options):
        reader = ExampleReader(ModelSource(folder), DataOptions(**options))
        examples = list(reader.read([write_rows(folder / "rows.jsonl", [row])]))
        return examples[0], " ".join(reader.counts.warnings())

    speaker.read_row, speaker.folder = read, folder
    return speaker


def answered(content="It is 5. No, 4.", **more):
    return {"messages": [Q, say("assistant", content, **more)]}


def parts(**mark):
    return [{"type": "text", "text": "It is 5.", **mark}, {"type": "text", "text": " No, 4."}]


def ranges(*all_of_them):
    return [{"begin_offset": a, "end_offset": b, "train": c} for a, b, c in all_of_them]


@pytest.mark.parametrize(
    "row",
    [
        answered(parts(train=False)),
        answered(parts(weight=0)),
        answered(train_detail=ranges((0, 7, False), (8, 14, True))),
        answered(train_detail=ranges((8, 14, True))),
        *(
            {"messages": [Q, say("gpt", "5", **{key: 0}), Q, say("gpt", " No, 4.")]}
            for key in ("weight", "train", "training", "loss", "loss_scale")
        ),
        {"messages": [Q, say("assistant", "It is 5."), Q], "response": " No, 4."},
    ],
)
def test_what_is_marked_as_wrong_is_not_trained(row, qwen):
    example, warnings = qwen.read_row(row)
    assert (qwen.learned(example), warnings) == (" No, 4." + END, "")
    assert "5" in qwen.tokenizer.decode(example.ids)


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
@pytest.mark.parametrize("is_flat", [True, False])
def test_arguments_are_found_under_each_of_their_names(key, is_flat, qwen):
    function = {"name": "level", key: {"river": "Elbe"}}
    call = {"id": "c1", **function} if is_flat else {"function": function}
    learned = qwen.learned(qwen.read_row(answered("", tool_calls=[call]))[0])
    assert '{"name": "level", "arguments": {"river": "Elbe"}}' in learned


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "2+2?", "output": "5", "kto_tag": False}, '"kto_tag" is false'),
        (answered() | {"train": False}, '"train" is false'),
        (answered([{"type": "tool_call", "value": "{}"}]), "must be text"),
        (answered() | {"weight": 0.5}, '"weight" is 0.5'),
        (answered() | {"videos": ["a.mp4"]}, 'this row has "videos"'),
        (answered(audio={"id": "a"}), '"audio" in a message'),
        (answered(loss_scale=2), '"loss_scale" must be 0 or 1'),
        (answered(train_detail=ranges((0, 9, True), (5, 12, False))), "do not overlap"),
        (answered(reasoning="a", thinking="b"), '"thinking" and "reasoning" differ'),
        (answered("", tool_calls=[{"name": "f", "kwargs": {"a": 1}}]), r'but has \["kwargs"\]'),
        ({"messages": [Q | {"train": True}, say("assistant", "4")]}, "not the user's"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "several packed examples"),
        (answered("\U0010fff4"), "U\\+10FFF4"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(row, cause, qwen):
    with pytest.raises(InputError, match=f"rows.jsonl:1: .*{cause}"):
        qwen.read_row(row)


def test_an_input_follows_its_prompt_unless_it_is_a_line_of_it(qwen):
    for prompt, shown in (("A cat or a dog?", "A cat or a dog?\n\ncat"), ("This:\ncat",) * 2):
        example, _ = qwen.read_row({"prompt": prompt, "input": "cat", "output": "cat"})
        assert f"user\n{shown}{END}" in qwen.tokenizer.decode(example.ids)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (answered() | {"prompt": "2+2?", "answer": "4"}, ""),
        (answered() | {"answer": "four"}, 'does not use: ["answer"]'),
        ({"prompt": "a", "instruction": "Be brief", "output": "b"}, '["instruction"]'),
        ({"text": "a", "system": "Be brief"}, 'does not use: ["system"]'),
        (answered() | {"documents": [{"text": "Arithmetic"}]}, "leaves out the documents"),
    ],
)
def test_a_column_whose_content_is_nowhere_is_reported(row, warning, qwen):
    said = qwen.read_row(row)[1]
    assert warning in said if warning else not said


def test_system_is_refused_where_there_is_no_chat(qwen):
    with pytest.raises(InputError, match="--system is for chats"):
        qwen.read_row({"text": "a"}, system="Be brief")


@pytest.mark.parametrize(
    "row",
    [
        {"system": "One word.", "context": "Zed won.", "question": "Who won?", "answer": "Zed"},
        {"instruction": "Add.", "input": "2+2", "history": [["Hi", "Hello"]], "output": "4"},
        {"source": ["One.", "Two."], "target": "Both.", "text": "Other"},
        {"input": "2+2?", "output": "4", "text": "Q: 2+2? A: 4", "constraints": ["short"]},
        {"prompt": ["One.", "Two."], "completion": "x", "functions": [{"name": "f"}]},
        {"chosen": [Q, say("assistant", "4")], "rejected": [Q, say("assistant", "5")]},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        answered() | {"tools": [{"name": "rain", "parameters": {}}], "note": 7},
    ],
)
def test_a_batch_asks_what_training_would_answer(row, qwen):
    example, _ = qwen.read_row(row)
    path, options = qwen.folder / "rows.jsonl", BatchOptions()
    [read] = read_file(DataFile(path, path.name, options))
    is_chat, body, *_ = Bodies(options, has_chat_template=True).read(read, is_request=False)
    body = json.loads(body)
    asked = qwen.ask(body["messages"], tools=body.get("tools")).ids
    assert is_chat
    assert body.keys() <= {"messages", "tools", "stream", "reasoning_effort"}
    assert asked == example.ids[: example.labels.count(-100)]


def test_a_batch_keeps_a_system_beside_its_template_and_names_what_it_cannot_use(qwen):
    def body_of(row, **flags):
        options, path = BatchOptions(**flags), write_rows(qwen.folder / "rows.jsonl", [row])
        [read] = read_file(DataFile(path, path.name, options))
        return json.loads(Bodies(options, True).read(read, False)[1]), read.file.notes

    body, _ = body_of({"system": "Be brief.", "text": "Hi"}, prompt_template="Say {text}")
    assert body["messages"] == [say("system", "Be brief."), say("user", "Say Hi")]
    assert '["context"]' in body_of({"messages": [Q], "context": "Sums"})[1][0]
    with pytest.raises(InputError, match="Write max_tokens"):
        body_of({"prompt": "Hi", "max_token": 3})


@pytest.mark.parametrize("item", [{"type": "comment", "text": "Fine", "by": 7}, {"type": "image"}])
def test_a_result_that_only_resembles_parts_is_kept_whole(item, qwen):
    call = say("assistant", "", tool_calls=[{"name": "look"}])
    example, _ = qwen.read_row({"messages": [Q, call, say("tool", [item]), say("gpt", "A")]})
    assert json.dumps([item]) in qwen.tokenizer.decode(example.ids)


def test_a_rows_variables_reach_the_template(qwen, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{{ mood }}" + template_of("qwen2_5"))
    row = answered() | {"chat_template_kwargs": {"mood": "GLAD"}}
    example, _ = qwen.read_row(row, chat_template=template)
    assert qwen.tokenizer.decode(example.ids).startswith("GLAD")
    assert qwen.learned(example) == "It is 5. No, 4." + END
