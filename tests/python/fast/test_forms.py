"""The reasoning and calls of Qwen3.5 and Gemma: prompts, answers and grammars, with no weights."""

import json
import random

import jsonschema
import pytest
from headrace import InputError
from headrace.infer.settings import Settings
from headrace.text.pieces import Pieces
from helpers.chats import say
from helpers.speakers import read
from helpers.talkers import QUESTION, call, tool
from trl.chat_template_utils import gemma4_template, qwen3_5_template

QWEN, GEMMA = "qwen3_5_think", "gemma4_v10"
QWENS = [QWEN, "qwen3_5_nothink", "qwen3_6", "qwen3_8", "qwen3_coder"]
GEMMAS = [GEMMA, "gemma4", "gemma4_v2", "gemma4_v5", "gemma4_v9"]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
WEATHER = [tool("weather", {"type": "object", "properties": {"city": {"type": "string"}}})]
WORDS = ["a", "1", "true", "None", " ", "  ", "\n", "河", "🌊", "<b>", "</function>", *'{}[],:"\\']
KEYS = ["a", "B", "a b", "x-y", "dc:title", "$top", "河", "null"]


def random_value(draw, depth=0):
    """With a schema that gives its type."""
    kind = draw.choice(
        ["string", "string", "number", "boolean", "null", "array", "object"][: 7 - depth]
    )
    if kind == "object":
        return random_object(draw, depth + 1)
    value = {
        "string": lambda: "".join(draw.choices(WORDS, k=draw.randrange(5))),
        "number": lambda: draw.choice([0, -7, 2.5, 1e-9, 10**20]),
        "boolean": lambda: draw.random() < 0.5,
        "null": lambda: None,
        "array": lambda: [random_value(draw, depth + 1)[0] for _ in range(draw.randrange(3))],
    }[kind]()
    return value, {"type": kind}


def random_object(draw, depth=0):
    fields = {key: random_value(draw, depth) for key in draw.sample(KEYS, draw.randrange(5))}
    values, schemas = ({key: pair[i] for key, pair in fields.items()} for i in (0, 1))
    return values, {"type": "object", "properties": schemas}


def written(talker, prompt, answer, tools):
    """The tokens of an answer as Transformers renders it, up to its end token."""
    whole = talker.tokenizer.apply_chat_template(
        [*QUESTION, answer], tools=tools, enable_thinking=True, tokenize=False
    )
    asked = talker.tokenizer.decode(prompt.ids)
    assert whole.startswith(asked)
    ids = talker.encode(whole[len(asked) :])
    return ids[: min(ids.index(end) for end in prompt.end_ids if end in ids)]


@pytest.mark.parametrize("name", QWENS + GEMMAS)
def test_what_a_template_writes_is_read_back_however_it_is_cut(talker_of, name):
    talker = talker_of(name)
    for seed in range(15):
        draw = random.Random(seed)
        made = {
            name: random_object(draw) for name in draw.sample(["f", "g.h", "i-j"], seed % 3 + 1)
        }
        tools = [tool(name, schema) for name, (_, schema) in made.items()]
        calls = [(name, values) for name, (values, _) in made.items()]
        thought = "" if name in ("qwen3_coder", "gemma4_v2") else "A <tool_call> 河\n\nfirst."
        listed = [call(name, **values) for name, values in calls]
        answer = say("assistant", "", reasoning_content=thought, tool_calls=listed)
        prompt = talker.ask(tools=tools, **THINKING)
        ids = written(talker, prompt, answer, tools)
        # As JSON, since Python holds True equal to 1.
        actual = read(talker, ids, seed, prompt=prompt)
        assert json.dumps(actual, sort_keys=True) == json.dumps(
            (thought, "", calls), sort_keys=True
        )
        cut = ids[: draw.randrange(1, len(ids))]
        first, second = (read(talker, cut, seed + more, prompt=prompt) for more in (0, 1))
        assert first == second
        assert first[2] == calls[: len(first[2])]


@pytest.mark.parametrize(
    ("name", "reference"), [(QWEN, qwen3_5_template), (GEMMA, gemma4_template)]
)
def test_answers_are_read_as_transformers_reads_them(talker_of, name, reference):
    talker, arguments = talker_of(name), {"city": "12", "days": [1, {"to": "a, {b}"}], "n": 3}
    kinds = {"city": {"type": "string"}, "days": {"type": "array"}, "n": {"type": "integer"}}
    tools = [tool("weather", {"type": "object", "properties": kinds})]
    listed = [call("weather", **arguments), call("time")]
    prompt = talker.ask(tools=tools, **THINKING)
    for more in ({"content": "Yes.\n\nA lot."}, {"tool_calls": listed}):
        ids = written(talker, prompt, say("assistant", "", reasoning_content="Look.") | more, tools)
        theirs = talker.tokenizer.parse_response(ids, reference, prefix=prompt.ids, tools=tools)
        calls = [tuple(made["function"].values()) for made in theirs.get("tool_calls", [])]
        expected = (theirs["reasoning_content"], theirs.get("content", ""), calls)
        assert read(talker, ids, 0, prompt=prompt) == expected


def tags(body, name="weather"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


OSLO = [("weather", {"city": "Oslo"})]
TAGGED = tags("<parameter=city>\nOslo\n</parameter>\n")
BRACED = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
ANSWERS = [
    (QWEN, f"Hm.\n</think>\n\nFirst this.\n\n{TAGGED}\n{TAGGED}", ("Hm.", "First this.", OSLO * 2)),
    (QWEN, f"Hm.\n\n{TAGGED}", ("Hm.", "", OSLO)),
    (QWEN, f"Like {TAGGED}, no.\n</think>\n\nNo", (f"Like {TAGGED}, no.", "No", [])),
    (QWEN, f"Like {TAGGED}, but", (f"Like {TAGGED}, but", "", [])),
    (QWEN, "</think>" + tags("<parameter=city>Oslo</parameter>"), ("", "", OSLO)),
    (QWEN, '</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}', ("", "", OSLO)),
    (GEMMA, f"{THOUGHT}First this.{BRACED}{BRACED}", ("Hm.", "First this.", OSLO * 2)),
    (GEMMA, f"<|channel>thought\nHm.{BRACED}", ("Hm.", "", OSLO)),
    (
        GEMMA,
        "<|channel>thought\n<channel|>thought\n  <b>Yes</b>",
        ("", "thought\n  <b>Yes</b>", []),
    ),
    (GEMMA, "<|channel>Hm.<channel|>Yes", ("Hm.", "Yes", [])),
    (GEMMA, "<|channel>thou", ("", "", [])),
    (GEMMA, '<|tool_call>call:weather{ "city": "Oslo" }<tool_call|>', ("", "", OSLO)),
]


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS, ids=range(len(ANSWERS)))
def test_each_part_of_an_answer_goes_to_its_place(talker_of, name, text, expected):
    talker = talker_of(name)
    prompt = talker.ask(tools=WEATHER)
    for seed in range(6):
        assert read(talker, talker.encode(text), seed, prompt=prompt) == expected


MALFORMED = {
    QWEN: [
        TAGGED[:-30],
        tags("<parameter=city>\nOslo\n<parameter=day>\n1\n</parameter>\n"),
        tags("<parameter=city>\nOslo\n"),
        tags("Oslo"),
        tags("", name=""),
    ],
    GEMMA: [
        BRACED[:-18],
        *(
            f"<|tool_call>call:weather{arguments}<tool_call|>"
            for arguments in ("{city:Oslo}", "(a:1)", "{a:1 b:2}", "{a:NaN}", "{1}", "{a:[1}")
        ),
        "<|tool_call>call:weather{a:" + "[" * 1500 + "]" * 1500 + "}<tool_call|>",
    ],
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_call_stays_text(talker_of, name):
    talker, whole = talker_of(name), TAGGED if name == QWEN else BRACED
    prompt = talker.ask(tools=WEATHER, reasoning_effort="none")
    for text in MALFORMED[name]:
        assert read(talker, talker.encode(text), 0, prompt=prompt) == ("", text, [])
        assert read(talker, talker.encode(whole + text), 1, prompt=prompt) == ("", text, OSLO)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, ' {"a": 1}\n', ' {"a": 1}\n'),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "string", "format": "date"}, "2020", "2020"),
        ({}, "[true]", [True]),
    ],
)
def test_the_schema_gives_a_parameter_its_type(talker_of, schema, text, value):
    named = {"code": {"allOf": [{"type": "string"}]}, "loop": {"$ref": "#/$defs/loop"}}
    talker, tools = talker_of(QWEN), [tool("f", {"properties": {"a": schema}, "$defs": named})]
    ids = talker.encode("</think>" + tags(f"<parameter=a>\n{text}\n</parameter>\n", "f"))
    assert read(talker, ids, 0, tools=tools)[2] == [("f", {"a": value})]


TREE = {
    "type": "object",
    "properties": {"more": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
}
RICH = {
    "text": {"type": "string", "minLength": 1, "maxLength": 4},
    "Choice": {"enum": ["<b>", "河", "a\nb", "a", "", 3, None]},
    "count": {"type": "integer", "minimum": 3, "maximum": 12},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    "a, b": {"type": "array", "items": {"const": "x"}, "minItems": 2, "maxItems": 3},
    "tree": {"$ref": "#/$defs/tree"},
    "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
    "any": {},
}
SCHEMAS = {
    "rich": {"properties": RICH, "required": ["Choice", "flag"], "$defs": {"tree": TREE}},
    "either": {"anyOf": [{"required": [key], "properties": {key: {"const": 1}}} for key in "ab"]},
    "free": {"type": "object", "additionalProperties": {"type": "null"}},
    "bare": None,
}


@pytest.mark.parametrize("name", [QWEN, GEMMA, "gemma3"])
def test_whatever_a_grammar_allows_reads_back_as_calls_that_fit_their_schemas(talker_of, name):
    talker, tools = talker_of(name), [tool(*pair) for pair in SCHEMAS.items()]
    named = talker.ask(tools=tools, tool_choice={"function": {"name": "rich"}}, **THINKING)
    several = talker.ask(tools=tools, tool_choice="required", reasoning_effort="none")
    keys, names, counts = set(), set(), set()
    for seed in range(30):
        prompt = (named, several)[seed % 2]
        reasoning, text, calls = read(talker, talker.walk(prompt, seed), seed, prompt=prompt)
        assert text == ""
        assert len(calls) == 1 if prompt is named else (calls and not reasoning)
        for function, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[function] or {"maxProperties": 0})
            names.add(function)
            keys |= arguments.keys()
        counts.add(len(calls))
    assert (names, len(keys & RICH.keys()) > 7, max(counts) > 1) == (SCHEMAS.keys(), True, True)


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_a_schema_of_very_many_alternatives_still_holds(talker_of, name):
    talker, doubling = talker_of(name), {"type": "null"}
    for _ in range(50):
        doubling = {"type": ["string", "null"], "anyOf": [doubling]}
    for schema in (doubling, {"enum": [*range(900)]}, {"enum": [*map(str, range(1500))]}):
        tools = [tool("f", {"properties": {"a": schema}, "required": ["a"]})]
        prompt = talker.ask(tools=tools, tool_choice={"function": {"name": "f"}})
        [(_, arguments)] = read(talker, talker.walk(prompt, 0), 0, prompt=prompt)[2]
        assert arguments["a"] in schema.get("enum", [None])


@pytest.mark.parametrize("name", [QWEN, "qwen3_6", GEMMA])
def test_a_grammar_allows_calls_as_the_template_writes_them(talker_of, name):
    arguments = {"text": "a\nb", "Choice": "河", "count": 12, "maybe": None, "flag": True}
    arguments |= {"tree": {"more": [{"more": []}, {}]}, "map": {"k": False}, "any": "{x}"}
    talker, tools = talker_of(name), [tool("rich", SCHEMAS["rich"])]
    prompt = talker.ask(tools=tools, tool_choice="required", **THINKING)
    for change, fits in (({}, True), ({"count": 13}, False), ({"text": "abcde"}, False)):
        listed = [call("rich", **arguments), call("rich", **arguments | change)]
        answer = say("assistant", "", reasoning_content="Look.", tool_calls=listed)
        text = talker.tokenizer.decode(written(talker, prompt, answer, tools))
        assert talker.allows(prompt, text) == fits


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_any_schema_gives_a_grammar_or_a_message_and_never_breaks_an_answer(talker_of, name):
    words = "type properties required items enum const anyOf allOf $ref minLength maxItems"
    words = [*words.split(), "additionalProperties", "a"]
    leaves = ["string", "object", "array", "#", "#/properties/a", "/", -1, 2, None, True, False]

    def junk(depth):
        if depth > 2 or (depth and draw.random() < 0.5):
            return draw.choice(leaves)
        if depth and draw.random() < 0.3:
            return [junk(depth + 1) for _ in range(draw.randrange(3))]
        return {draw.choice(words): junk(depth + 1) for _ in range(draw.randrange(4))}

    talker, outcomes = talker_of(name), set()
    text = TAGGED if name == QWEN else BRACED
    for seed in range(90):
        draw = random.Random(seed)
        tools = [tool("weather", junk(0) if seed % 3 == 0 else {"properties": {"city": junk(0)}})]
        fields = {"tools": tools, "reasoning_effort": "none"}
        try:
            assert read(talker, talker.encode(text), seed, **fields)[2] == OSLO
            outcomes.add(talker.ask(tool_choice="required", **fields).guide is not None)
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}
    chain = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(2000)}
    with pytest.raises(InputError, match="nested too deeply"):
        talker_of(GEMMA).ask(
            tools=[tool("f", {"$ref": "#/$defs/0", "$defs": chain})], tool_choice="required"
        )


@pytest.mark.parametrize("name", [QWEN, GEMMA, "gemma3"])
def test_a_constraint_holds_the_content_after_any_reasoning(talker_of, name):
    talker, values = talker_of(name), [{"a": "<b>河</b>  🌊"}, {"a": "b"}]
    for effort in ("low", "none"):
        prompt = talker.ask(
            settings=Settings(json_schema={"enum": values}), reasoning_effort=effort
        )
        answers = [
            read(talker, talker.walk(prompt, seed), seed, prompt=prompt) for seed in range(16)
        ]
        assert {text for _, text, _ in answers} == {
            json.dumps(v, ensure_ascii=False) for v in values
        }
        assert any(thought for thought, _, _ in answers) == (effort == "low" and name != "gemma3")


@pytest.mark.parametrize(("name", "text"), [(QWEN, TAGGED), (GEMMA, BRACED)])
def test_with_tool_choice_none_the_model_cannot_call(talker_of, name, text):
    talker = talker_of(name)
    prompt = talker.ask(tools=WEATHER, tool_choice="none", reasoning_effort="none")
    assert (talker.allows(prompt, "It <b>may</b>."), talker.allows(prompt, text)) == (True, False)


def test_pieces_of_gemma_join_to_what_its_tokenizer_decodes(talker_of):
    talker = talker_of("gemma3")
    for seed in range(40):
        text = "".join(random.Random(seed).choices([*WORDS, " the", "é", "\ufffd"], k=12))
        assert Pieces(talker.codec).text_of(talker.encode(text)) == text
        assert read(talker, talker.encode(text), seed) == ("", text, [])


CALLING = say("assistant", "", reasoning_content="Look.", tool_calls=[call("weather", city="Oslo")])
RESULT = say("tool", "Drizzle", tool_call_id="1")


@pytest.mark.parametrize("name", QWENS + GEMMAS)
def test_prompts_equal_those_of_transformers(talker_of, name):
    talker = talker_of(name)
    sent = CALLING | {
        "tool_calls": [
            call("weather") | {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
        ]
    }
    earlier = [say("system", "Be brief."), *QUESTION, CALLING, RESULT, say("assistant", "Yes.")]
    for fields, switches in (
        ({}, {}),
        (THINKING, {"enable_thinking": True}),
        ({"reasoning_effort": "max"}, {"enable_thinking": True}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
    ):
        for more, theirs in (([], []), ([sent, RESULT], [CALLING, RESULT])):
            prompt = talker.ask([*earlier, *QUESTION, *more], tools=WEATHER, **fields)
            expected = talker.tokenizer.apply_chat_template(
                [*earlier, *QUESTION, *theirs],
                tools=WEATHER,
                add_generation_prompt=True,
                **switches,
            )
            assert prompt.ids == expected["input_ids"]
    ends = {"<turn|>", "<|tool_response>", "<eos>"} if name in GEMMAS else {"<|im_end|>"}
    assert set(talker.tokenizer.convert_ids_to_tokens(prompt.end_ids)) == ends


def test_a_thought_that_the_prompt_opens_after_a_result_is_reasoning(talker_of):
    talker = talker_of(GEMMA)
    prompt = talker.ask([*QUESTION, CALLING, RESULT], tools=WEATHER, **THINKING)
    assert read(talker, talker.encode("Hm.\n<channel|>Yes"), 0, prompt=prompt) == ("Hm.", "Yes", [])


@pytest.mark.parametrize("name", [GEMMA, "gemma4"])
def test_gemma_sees_its_words_before_its_calls_and_each_result_under_its_name(talker_of, name):
    listed = [{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "time"}]
    calling = say("assistant", "First this.", reasoning_content="Hm.", tool_calls=listed)
    results = [say("tool", "Noon", name="time"), say("tool", "Drizzle")]
    result = '<|tool_response>response:{}{{value:<|"|>{}<|"|>}}<tool_response|>'.format
    assert (
        talker_of(name)
        .shown([*QUESTION, calling, *results])
        .endswith(
            f"<|turn>model\n{THOUGHT}First this.{BRACED}<|tool_call>call:time{{}}<tool_call|>"
            + result("time", "Noon")
            + result("weather", "Drizzle")
        )
    )


@pytest.mark.parametrize(
    ("given", "shown"),
    [("[1]", "[1]"), ("[" * 9999, f'<|"|>{"[" * 9999}<|"|>')],
    ids=["list", "cut"],
)
def test_gemma_is_shown_arguments_that_are_no_object(talker_of, given, shown):
    calling = say("assistant", "", tool_calls=[{"name": "f", "arguments": given}])
    assert f"call:f{{raw:{shown}}}" in talker_of("gemma4").shown([*QUESTION, calling, RESULT])


def test_gemma_3_is_told_its_tools_in_plain_turns(talker_of):
    talker = talker_of("gemma3")
    text = talker.shown([say("system", "Be brief."), *QUESTION, CALLING, RESULT], tools=WEATHER)
    assert all(part in text for part in ("A tool.", "Be brief.", '"city": "Oslo"', "Drizzle"))
    answer = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert read(talker, talker.encode(answer), 0, tools=WEATHER) == ("", "", OSLO)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([RESULT], "message 2 is a tool's result, but follows no call"),
        ([say("assistant", "", tool_calls=[call("f")] * 1001)], "limit of 1,000"),
        (
            [say("user", [{"type": "text", "text": "A" * 99}, {"type": "image", "text": ""}])],
            "image",
        ),
        ([say("user", [{"type": "input_audio", "input_audio": {}}])], "must name one file"),
    ],
)
def test_what_gemma_would_not_see_is_refused(talker_of, messages, cause):
    with pytest.raises(InputError, match=cause):
        talker_of("gemma4").ask([*QUESTION, *messages])
