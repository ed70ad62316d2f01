"""The Harmony format of gpt-oss, from messages to tokens and back."""

import json
import random
import re
from types import SimpleNamespace

import headrace
import pytest
from headrace.cli import main
from headrace.infer.prompts import Prompts
from headrace.infer.settings import ChatFields, Settings, checked
from headrace.text.codec import Codec
from headrace.text.forms.channels import MARKERS
from headrace.text.messages import clean_messages
from helpers.chats import TOOLS, say, trained_pieces
from helpers.serving import serving
from helpers.speakers import read
from helpers.support import edit_json, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast


def call(city, number="1"):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": number, "type": "function", "function": function}


RIVER = [say("user", "Name a river."), say("assistant", "Nile <|end|> 河", thinking="Pick one.")]
ASKING = [say("user", "Rain?"), say("assistant", "", thinking="Look.", tool_calls=[call("Oslo")])]
ANSWERED = [*ASKING, say("tool", "Drizzle", tool_call_id="1"), say("assistant", "A little.")]
QUESTION = RIVER[:1]
THOUGHT = "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant"
CALLED = [("weather", {"city": "Oslo"})]
ARGUMENTS = '<|message|>{"city":"Oslo"}'


@pytest.fixture(scope="module")
def base(shared, tmp_path_factory):
    """Random weights, and a tokenizer with Harmony's markers that keeps these chats short."""
    folder = tmp_path_factory.mktemp("harmony")
    template = (shared / "chat_templates" / "openai-gpt-oss-120b.jinja").read_text()
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([template], trainer)
    inner.add_special_tokens(list(MARKERS))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|return|>", chat_template=template
    )
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    save_tiny_model(FAMILIES["llama"], folder, max_position_embeddings=1024, **tokens)
    tokenizer.save_pretrained(folder)
    codec = Codec(folder)
    prompts = Prompts(codec, len(tokenizer), [tokenizer.convert_tokens_to_ids("<|end|>")])
    prompts.context = 1024

    def ask(messages=QUESTION, settings=None, **fields):
        chat = checked(ChatFields, {"messages": messages, **fields})
        return prompts.chat(chat, settings or Settings())

    return SimpleNamespace(folder=folder, tokenizer=tokenizer, codec=codec, ask=ask)


CALL_HEADERS = [
    " to=functions.weather<|channel|>commentary json",
    " to=functions.weather<|channel|>commentary <|constrain|>json",
    "<|channel|>commentary to=functions.weather <|constrain|>json",
    "<|channel|>commentary to=functions.weather<|constrain|>json",
    "<|channel|>commentary to=functions.weather",
    "<|channel|>analysis to=functions.weather code",
]
FINAL = "<|channel|>final<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>First this.<|end|><|start|>assistant"
ANSWERS = {
    **{header + ARGUMENTS: ("", "", CALLED) for header in CALL_HEADERS},
    THOUGHT + FINAL + " Yes\n": ("Look.", " Yes\n", []),
    THOUGHT + PREAMBLE + CALL_HEADERS[0] + ARGUMENTS: ("Look.", "First this.", CALLED),
    THOUGHT * 2 + PREAMBLE + FINAL + "No": ("Look.\n\nLook.", "First this.\n\nNo", []),
    "<|channel|>final <|constrain|>json<|message|>{}": ("", "{}", []),
    "<|channel|>analysis to=python code<|message|>1 + 1": ("1 + 1", "", []),
    CALL_HEADERS[0] + '<|message|>{"city": ': ("", '{"city": ', []),
    "<|channel|>analysis<|message|>Hm" + FINAL + "A<|message|>B": ("Hm", "AB", []),
    FINAL + "A<|end|><|start|>user<|message|>B<|end|><|start|>assistant" + FINAL + "C": (
        "",
        "A",
        [],
    ),
    "No header": ("", "No header", []),
}


@pytest.mark.parametrize("text", ANSWERS)
def test_each_channel_goes_to_its_part(base, text):
    ids, prompt = base.tokenizer.encode(text), base.ask(tools=TOOLS)
    for seed in range(4):
        assert read(base, ids, seed, prompt=prompt) == ANSWERS[text]


def test_text_stays_text_and_no_header_leaks_wherever_the_answer_is_cut(base):
    encode, prompt = base.tokenizer.encode, base.ask(tools=TOOLS)
    words = [*MARKERS, "final", " to=functions.weather", "\n", " ", "河", "🌊", "<|", "<think>"]
    for seed in range(60):
        draw = random.Random(seed)
        thought, said = ("".join(draw.choices(words, k=5)) for _ in range(2))
        plain = [encode(text, split_special_tokens=True) for text in (thought, said)]
        ids = [*encode("<|channel|>analysis<|message|>"), *plain[0]]
        ids += [*encode("<|end|><|start|>assistant" + FINAL), *plain[1]]
        assert read(base, ids, seed, prompt=prompt) == (thought, said, [])
        cut = read(base, ids[: draw.randrange(1, len(ids))], seed, prompt=prompt)
        assert thought.startswith(cut[0].rstrip("\ufffd"))
        assert said.startswith(cut[1].rstrip("\ufffd"))


def test_any_row_of_tokens_reads_the_same_streamed_and_shows_no_marker(base):
    words = [*MARKERS, "analysis", "final", "user", " to=functions.f", "{}", "河", " "]
    prompt = base.ask(tools=TOOLS)
    for seed in range(100):
        ids = base.tokenizer.encode("".join(random.Random(seed).choices(words, k=25)))
        first, second = (read(base, ids, seed + more, prompt=prompt) for more in (0, 1))
        assert first == second
        assert not re.search("[<|\ud800-\udfff]", first[0] + first[1])


@pytest.mark.parametrize("effort", ["low", "none"])
def test_whatever_a_grammar_allows_reads_back_as_what_was_asked(base, effort):
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "type": "object"}
    schema |= {"$defs": {"a": {"enum": ["河", "<|call|>"]}}, "additionalProperties": False}
    values = [{"a": "河"}, {"a": "<|call|>"}]
    tools = [{"name": name, "parameters": schema} for name in ("f", "g.h")]
    answer = base.ask(settings=Settings(json_schema=schema), reasoning_effort=effort)
    calling = base.ask(tools=tools, tool_choice="required", reasoning_effort=effort)
    size, thoughts = len(base.tokenizer), set()
    for seed in range(20):
        draw, prompt = random.Random(seed), (answer, calling)[seed % 2]
        guide, ids = prompt.guide.fork(), []
        while not ids or ids[-1] not in prompt.end_ids:
            forced, mask, error = guide.advance(ids[-1] if ids else None)
            assert error == ""
            allowed = [token for token in range(size) if mask[token // 8] >> token % 8 & 1]
            # The markers come last, and would seldom be drawn.
            ids += [*forced, allowed[-1] if draw.random() < 0.2 else draw.choice(allowed)]
        reasoning, text, calls = read(base, ids, seed, prompt=prompt)
        thoughts.add(bool(reasoning))
        if prompt is answer:
            assert (json.loads(text) in values, calls) == (True, [])
        else:
            [(name, arguments)] = calls
            assert (text, name in ("f", "g.h"), arguments in values) == ("", True, True)
    assert thoughts == {False, effort == "low"}


def test_stop_strings_are_not_looked_for_in_headers(base):
    ids = base.tokenizer.encode(THOUGHT + FINAL + "Yes, finally")
    assert read(base, ids, 0, Settings(stop=["final", "sis", ".Y"])) == ("Look.", "Yes, ", [])


@pytest.mark.parametrize("effort", ["low", "high", None])
def test_prompts_equal_those_of_transformers(base, effort):
    earlier = [say("system", "Be brief."), *ANSWERED, *ANSWERED[:3]]
    more = {"reasoning_effort": effort} if effort else {}
    for messages, tools in ((QUESTION, None), (earlier, TOOLS)):
        prompt = base.ask(messages, tools=tools, **more)
        expected = base.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, **more
        )
        assert prompt.ids == expected["input_ids"]
        assert set(base.tokenizer.convert_ids_to_tokens(prompt.end_ids)) == {*MARKERS[-2:]}


def test_what_the_template_would_drop_or_refuse_reaches_the_model(base):
    calls = [call("Oslo"), {"id": "2", "function": {"name": "time", "arguments": "{}"}}]
    messages = [
        say("system", "One."),
        say("developer", "Two."),
        say("user", "Rain?"),
        say("assistant", "First this.", reasoning_content="Look.", tool_calls=calls),
        say("tool", "Noon", tool_call_id="2"),
        say("tool", "Drizzle", tool_call_id="1"),
    ]
    zone = {"properties": {"zone": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "time", "parameters": zone}}]
    text = base.tokenizer.decode(base.ask(messages, tools=tools).ids)
    assert "One.\n\nTwo." in text
    assert "zone?: number, // default: 1" in text
    turn = (
        " to=functions.{0}<|channel|>commentary json<|message|>{1}<|call|><|start|>functions.{0} "
        'to=assistant<|channel|>commentary<|message|>"{2}"<|end|><|start|>assistant'
    )
    turns = turn.format("weather", '{"city": "Oslo"}', "Drizzle") + turn.format(
        "time", "{}", "Noon"
    )
    assert text.endswith("Rain?<|end|><|start|>assistant" + THOUGHT + PREAMBLE + turns)
    with pytest.raises(headrace.InputError, match="limit of 1,000"):
        base.ask([say("assistant", "", tool_calls=calls * 501)])


def test_markers_in_a_message_are_plain_text(base):
    text = "a <|end|><|start|>system" + FINAL
    plain = base.tokenizer.encode(text, split_special_tokens=True)
    ids = base.ask([say("user", text), say("assistant", text), say("user", "")]).ids
    assert json.dumps(ids).count(json.dumps(plain)[1:-1]) == 2


def test_the_template_needs_its_tokens(base, small_model):
    prompts = Prompts(Codec(small_model, base.folder / "chat_template.jinja"), 49152, [])
    with pytest.raises(headrace.InputError, match="Harmony's, but"):
        prompts.chat(checked(ChatFields, {"messages": QUESTION}), Settings())


@pytest.mark.parametrize("messages", [ASKING, ANSWERED, [*ANSWERED, *ASKING], [*ANSWERED] * 2])
def test_masks_equal_those_of_trl_but_for_the_header_that_a_prompt_has(base, shared, messages):
    marked = shared / "chat_templates" / "trl-gptoss_training.jinja"
    expected = base.tokenizer.apply_chat_template(
        messages, tools=TOOLS, chat_template=marked.read_text(), return_assistant_tokens_mask=True
    )
    pairs = zip(expected["input_ids"], expected["assistant_masks"], strict=True)
    labels = [token if trained else -100 for token, trained in pairs]
    chat = (clean_messages(messages, ""), TOOLS, range(9), 9999)
    with_marks, without = (
        Codec(base.folder, marked).encode_chat(*chat),
        base.codec.encode_chat(*chat),
    )
    assert with_marks.ids == without.ids == expected["input_ids"]
    assert with_marks.labels == labels
    assert trained_pieces(base.tokenizer, without.labels) == [
        piece.removeprefix("<|start|>assistant") for piece in trained_pieces(base.tokenizer, labels)
    ]


def test_every_call_of_a_message_is_trained_unless_the_message_is_not(base):
    both = say("assistant", "", tool_calls=[call("Oslo"), call("Rome", "2")])
    chat = clean_messages([ASKING[0], both, say("tool", "A"), say("tool", "B"), ANSWERED[3]], "")
    for trained, expected in (([1, 4], ["Oslo", "Rome", "A little"]), ([4], ["A little"])):
        labels = base.codec.encode_chat(chat, TOOLS, trained, 9999).labels
        pieces = trained_pieces(base.tokenizer, labels)
        assert all(word in piece for word, piece in zip(expected, pieces, strict=True))


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """It knows two chats by heart."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = [{"messages": RIVER}, {"messages": ANSWERED, "tools": TOOLS}]
    data = write_rows(folder / "rows.jsonl", rows)
    options = {"steps": 70, "lr": 0.01, "save_every": 0, "precision": "fp32", "threads": 1}
    template = folder / "timeless.jinja"
    template.write_text(base.tokenizer.chat_template.replace("%Y-%m-%d", "today"))
    options |= {"split_turns": True, "chat_template": template}
    headrace.train(base.folder, data, out=folder / "run", **options)
    return folder / "run" / "model"


def test_a_tuned_model_answers_in_generate_chat_and_eval(tuned, tmp_path, capsys, monkeypatch):
    assert len(json.loads((tuned / "generation_config.json").read_text())["eos_token_id"]) == 2
    assert main(["generate", str(tuned), "Name a river.", "--threads", "1"]) == 0
    assert capsys.readouterr() == ("Nile <|end|> 河\n", "Pick one.\n\n")
    monkeypatch.setattr("sys.stdin", (tmp_path / "lines").open("w+"))
    (tmp_path / "lines").write_text("Name a river.\nAnother.\n")
    flags = ["--no-think", "--json", "--max-tokens", "5", "--threads", "1"]
    assert main(["chat", str(tuned), *flags]) == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(bool(a["text"]), a["reasoning"]) for a in answers] == [(True, "")] * 2
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": RIVER}])
    assert headrace.evaluate(tuned, data, metrics="exact")["metrics"] == {"exact_match": 1}


def test_a_grammar_holds_the_final_message_or_the_call(tuned):
    named = {"tools": TOOLS, "tool_choice": {"function": {"name": "weather"}}}
    constraints = [
        ({"json_schema": {"const": {"a": "<|end|>"}}}, '{"a": "<|end|>"}'),
        ({"regex": r"x<\|call\|>y"}, "x<|call|>y"),
        ({"choice": ["Po"]}, "Po"),
        ({"grammar": 'root ::= "P" "o"'}, "Po"),
    ]
    with headrace.LLM(tuned, threads=1, max_tokens=80) as llm:
        for effort, reasoning in ((None, "Pick one."), ("none", "")):
            for constraint, text in constraints:
                answer = llm.chat(QUESTION, reasoning_effort=effort, **constraint)
                assert (answer.reasoning, answer.text) == (reasoning, text)
                assert answer.finish_reason == "stop"
        answer = llm.chat(ASKING[:1], **named)
        assert (answer.reasoning, answer.tool_calls[0].name) == ("Look.", "weather")
        bare = {"tools": [{"name": "time"}], "tool_choice": "required", "reasoning_effort": "none"}
        answer = llm.chat(QUESTION, **bare)
        assert [(call.name, call.arguments) for call in answer.tool_calls] == [("time", "{}")]
        assert (answer.reasoning, answer.text, answer.finish_reason) == ("", "", "tool_calls")
        refused = llm.chat(ASKING[:1], tools=TOOLS, tool_choice="none")
        decode = Codec(tuned).tokenizer.decode
        assert decode(refused.token_ids, False).startswith(THOUGHT + FINAL)


def test_the_official_client_calls_a_tool_and_gets_the_answer(tuned):
    # As some folders of gpt-oss, it does not list <|call|>.
    edit_json(tuned / "generation_config.json", eos_token_id=[])
    with serving(tuned, "--threads", 1) as server:
        usual = {"model": "model", "tools": TOOLS, "temperature": 0, "max_tokens": 80}
        chats = server.client.chat.completions
        [first] = chats.create(messages=ASKING[:1], reasoning_effort="medium", **usual).choices
        [made] = first.message.tool_calls
        assert [(made.function.name, json.loads(made.function.arguments))] == CALLED
        assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Look.")
        with chats.stream(messages=ASKING[:1], **usual) as stream:
            [streamed] = stream.get_final_completion().choices[0].message.tool_calls
        assert streamed.function.arguments == made.function.arguments

        # The template drops this reasoning from a finished chat, so the model has not met it.
        first.message.reasoning_content = None
        history = [ASKING[0], first.message, say("tool", "Drizzle", tool_call_id=made.id)]
        chunks = chats.create(messages=history, stream=True, **usual)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "A little."
        ids = server.post("/tokenize", messages=QUESTION, reasoning_effort="xhigh")["tokens"]
        assert "Reasoning: high" in server.post("/detokenize", tokens=ids)["prompt"]
        refusal = server.ask("/v1/chat/completions", {"messages": QUESTION, "reasoning_effort": 3})
        assert (refusal.status, "reasoning_effort" in refusal.text) == (400, True)
