"""Training on the templates of Qwen3.5 and Gemma, and what a model so tuned says when served."""

import json
import re

import headrace
import pytest
from headrace.cli import main
from headrace.text.chats import EARLIER_REASONING
from headrace.text.messages import clean_messages
from helpers.chats import say, trained_pieces
from helpers.serving import serving
from helpers.support import edit_json, read_rows, write_rows
from helpers.talkers import QUESTION, Talker, call, tool
from helpers.tiny_models import FAMILIES, save_tiny_model

KINDS = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [tool("weather", {"type": "object", "properties": KINDS})]
CALLS = [call("weather", city="Oslo", days=2), call("weather", "2", city="12")]
RESULTS = [say("tool", "Drizzle", tool_call_id="1"), say("tool", "Sun", tool_call_id="2")]
CALLING = say("assistant", "", tool_calls=CALLS)
THOUGHTFUL = CALLING | {"reasoning_content": "Look."}
ANSWER, MUSING = say("assistant", "A  <b>河</b>"), say("assistant", "Yes.", reasoning_content="Hm.")
CHATS = {
    "turns": [say("system", "Be brief."), *QUESTION, ANSWER, say("user", "A"), ANSWER],
    "thinking": [*QUESTION, ANSWER, *QUESTION, MUSING],
    "call": [*QUESTION, CALLING],
    "tools": [*QUESTION, CALLING, *RESULTS, ANSWER, *QUESTION, CALLING, *RESULTS, ANSWER],
    "tools and thinking": [*QUESTION, THOUGHTFUL, *RESULTS, THOUGHTFUL, *RESULTS, MUSING],
}


def encode(talker, messages, tools=None):
    return talker.codec.encode_chat(clean_messages(messages, ""), tools, range(99), 10**5)


def by_trl(talker, messages, tools, **switches):
    made = talker.tokenizer.apply_chat_template(
        messages, tools=tools, return_assistant_tokens_mask=True, **switches
    )
    pairs = zip(made["input_ids"], made["assistant_masks"], strict=True)
    return made["input_ids"], [token if trained else -100 for token, trained in pairs]


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_v5", "gemma4_v9", "gemma4_v10"])
def test_gemmas_own_templates_give_the_ids_and_masks_of_trl(talker_of, name):
    own, marked = talker_of(name), talker_of(f"{name}_training")
    keeps_all = name in ("gemma4_v5", "gemma4_v10")  # The others show reasoning only beside a call.
    for title, messages in list(CHATS.items())[: 2 if name == "gemma3" else None]:
        tools = TOOLS if CALLS[0] in messages[1].get("tool_calls", []) else None
        thinks = title == "tools and thinking" or (title == "thinking" and keeps_all)
        expected = by_trl(marked, messages, tools, enable_thinking=thinks)
        for talker in (own, marked):
            example = encode(talker, messages, tools)
            assert (example.ids, example.labels) == expected, title
        assert example.ids.count(own.tokenizer.bos_token_id) == 1
        assert example.left_out == ("reasoning" if "thinking" in title and not keeps_all else "")


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_qwens_own_templates_train_the_words_that_trl_trains(talker_of, name):
    own, marked = talker_of(name), talker_of(f"{name}_training")
    for title, messages in CHATS.items():
        tools = TOOLS if CALLS[0] in messages[1].get("tool_calls", []) else None
        ids, labels = by_trl(marked, messages, tools)
        example = encode(marked, messages, tools)
        assert (example.ids, example.labels) == (ids, labels)
        # TRL's gives earlier turns an empty thought too, and with thinking off trains no thought.
        example = encode(own, messages, tools)
        assert example.ids == own.tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
        labels = by_trl(marked, messages, tools, enable_thinking=True)[1]
        ours, theirs = (
            [re.sub(r"^\s*</think>\s*", "", piece) for piece in trained_pieces(own.tokenizer, each)]
            for each in (example.labels, labels)
        )
        assert (ours, example.left_out) == (theirs, ""), title


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10"])
def test_reasoning_that_the_template_drops_is_noticed(talker_of, name):
    assert encode(talker_of(name), [*QUESTION, MUSING] * 2).left_out == EARLIER_REASONING


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemma_learns_its_words_before_a_call_and_never_a_result(talker_of, name):
    talker, first = talker_of(name), say("assistant", "First this.", tool_calls=CALLS[1:])
    labels = encode(talker, [*QUESTION, first, RESULTS[1], ANSWER], TOOLS).labels
    assert trained_pieces(talker.tokenizer, labels) == [
        'First this.<|tool_call>call:weather{city:<|"|>12<|"|>}<tool_call|><|tool_response>',
        "A  <b>河</b><turn|>\n",
    ]
    native = first | {"tool_responses": [{"name": "weather", "response": "Sun"}]}
    with pytest.raises(headrace.InputError, match="tool_responses"):
        encode(talker, [*QUESTION, native])


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma3", "gemma4_v10"])
def test_content_in_parts_trains_as_plain_text_does(talker_of, name):
    plain = [say("system", "Be brief."), *QUESTION, CALLING, *RESULTS, ANSWER]
    parts = [
        m | {"content": [{"type": "text", "text": m["content"], "image": None}]} for m in plain
    ]
    example = encode(talker_of(name), parts, TOOLS)
    assert example == encode(talker_of(name), plain, TOOLS)
    calling, answer = trained_pieces(talker_of(name).tokenizer, example.labels)
    assert ("Oslo" in calling, "Drizzle" in calling + answer, "河" in answer) == (True, False, True)


RIVER = [
    say("user", "Name a river."),
    say("assistant", "The  <b>河</b>", reasoning_content="Pick."),
]
CALLED = [("weather", made["function"]["arguments"]) for made in CALLS]


@pytest.fixture(scope="module", params=["qwen3_5_nothink", "gemma4_v10"])
def tuned(request, tmp_path_factory):
    """It knows two chats by heart. Its source names no end token of theirs."""
    folder = tmp_path_factory.mktemp("tuned")
    talker = Talker(request.param, folder / "base")
    # Without the long advice on calls, which only makes the steps slow.
    path = talker.folder / "chat_template.jinja"
    path.write_text(re.sub(r"If you choose to call.*</IMPORTANT>", "", path.read_text()))
    sizes = {"vocab_size": len(talker.tokenizer), "max_position_embeddings": 1024}
    save_tiny_model(FAMILIES["llama"], talker.folder, eos_token_id=0, **sizes)
    rows = [{"messages": RIVER}]
    rows += [{"messages": [*QUESTION, THOUGHTFUL, *RESULTS, MUSING], "tools": TOOLS}]
    options = {"steps": 70, "lr": 0.01, "save_every": 0, "precision": "fp32", "threads": 1}
    headrace.train(talker.folder, write_rows(folder / "rows.jsonl", rows), out=folder, **options)
    return folder / "model"


def test_the_official_client_gets_two_calls_and_then_the_answer(tuned):
    ends = json.loads((tuned / "generation_config.json").read_text())["eos_token_id"]
    assert len(ends) == (3 if "<|turn>" in (tuned / "chat_template.jinja").read_text() else 2)
    edit_json(tuned / "generation_config.json", eos_token_id=[])
    with serving(tuned, "--threads", 1) as server:
        usual = {"model": "model", "temperature": 0, "max_tokens": 120, "reasoning_effort": "low"}
        chats = server.client.chat.completions

        def ask(messages, **fields):
            """The same, streamed or not."""
            [whole] = chats.create(messages=messages, **usual | fields).choices
            chunks = [
                c.choices[0] for c in chats.create(messages=messages, stream=True, **usual | fields)
            ]
            said = [
                (
                    "".join(getattr(part, "reasoning_content", "") for part in parts),
                    "".join(part.content or "" for part in parts),
                    [
                        (made.function.name, json.loads(made.function.arguments))
                        for part in parts
                        for made in part.tool_calls or []
                    ],
                    last.finish_reason,
                )
                for parts, last in (
                    ([whole.message], whole),
                    ([c.delta for c in chunks], chunks[-1]),
                )
            ]
            assert said[0] == said[1]
            return said[0], whole.message

        for choice in ("auto", "required"):
            said, first = ask(QUESTION, tools=TOOLS, tool_choice=choice)
            assert said == ("Look.", "", CALLED, "tool_calls")
        results = [
            r | {"tool_call_id": c.id} for r, c in zip(RESULTS, first.tool_calls, strict=True)
        ]
        assert ask([*QUESTION, first, *results], tools=TOOLS)[0] == ("Hm.", "Yes.", [], "stop")

        named = {"type": "function", "function": {"name": "weather"}}
        assert ask(QUESTION, tools=TOOLS, tool_choice=named)[0][2:] == (CALLED[:1], "tool_calls")
        _, text, calls, _ = ask(QUESTION, tools=TOOLS, tool_choice="none")[0]
        assert (calls, "tool_call>" in text) == ([], False)
        _, text, calls, reason = ask(QUESTION, tools=TOOLS, max_tokens=16)[0]
        assert ("tool_call>" in text, calls, reason) == (True, [], "length")
        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": ["<b>"]}}}
        assert ask(RIVER[:1], response_format=shape)[0] == ("Pick.", '["<b>"]', [], "stop")
        picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        refusal = server.ask("/v1/chat/completions", {"messages": [say("user", picture)]})
        assert (refusal.status, "in base64" in refusal.text) == (400, True)


def test_chat_batch_and_the_library_part_the_answer(tuned, tmp_path, capsys, monkeypatch):
    (tmp_path / "lines").write_text("Name a river.\nAnother.\n")
    flags = ["--reasoning-effort", "low", "--max-tokens", "120", "--threads", "1"]
    with (tmp_path / "lines").open() as lines:
        monkeypatch.setattr("sys.stdin", lines)
        assert main(["chat", str(tuned), "--json", *flags]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["reasoning"], first["text"]) == ("Pick.", RIVER[1]["content"])
    assert second["prompt_tokens"] > first["prompt_tokens"]

    body = {"messages": QUESTION, "tools": TOOLS, "temperature": 0}
    request = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    data, out = write_rows(tmp_path / "in.jsonl", [request]), tmp_path / "out.jsonl"
    assert main(["batch", str(tuned), str(data), "--out", str(out), *flags]) == 0
    message = read_rows(out)[0]["response"]["body"]["choices"][0]["message"]
    assert (message["reasoning_content"], len(message["tool_calls"])) == ("Look.", 2)

    with headrace.LLM(tuned, threads=1, max_tokens=120) as llm:
        answer = llm.chat(QUESTION, tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
    assert [(made.name, json.loads(made.arguments)) for made in answer.tool_calls] == CALLED
