"""What a request may ask: its fields, its tools, and grammars that must harm no other request."""

import json
import re
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import headrace
import psutil
import pydantic
import pytest
from headrace import InputError
from headrace.errors import SettingError
from headrace.hub import ModelSource
from headrace.infer.fields import HARMLESS, REFUSED
from headrace.infer.loaded import ModelText, Variant
from headrace.infer.settings import NEUTRAL_KEYS
from headrace.options.inference import LlmOptions
from headrace.server.requests import KNOWN_FIELDS, read_order
from helpers.support import ROOT, read_rows, write_rows
from helpers.talkers import QUESTION, Talker, tool
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from transformers import GenerationConfig

sys.path.append(str(ROOT / "benchmarks"))
import fuzz


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """By the name of one of TRL's templates."""

    @cache
    def made(name):
        folder = fuzz.save_model(tmp_path_factory.mktemp(name) / "model", name)
        text = ModelText(ModelSource(folder), LlmOptions(), serves=True, guides=False)
        text.prompts.context = 8192
        own = SimpleNamespace(folder=folder, codec=text.codec)

        def order(**body):
            body = body if "prompt" in body else {"messages": QUESTION} | body
            served = {"": ("", Variant(text, None))}
            return read_order(served, "prompt" not in body, json.dumps(body).encode())

        own.order, own.ask = order, lambda **body: order(**body).prompts[0]
        own.encode = lambda words: text.codec.encode_prompt(words, 8192, False)
        own.allows = lambda prompt, words: Talker.allows(own, prompt, words)
        return own

    return made


def test_every_field_and_key_of_the_references_has_its_place_in_the_manual():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "requests.md").read_text()))
    for params in (chat_params, text_params):
        assert params.CompletionCreateParamsStreaming.__annotations__.keys() <= KNOWN_FIELDS
    assert named >= HARMLESS | REFUSED.keys() | NEUTRAL_KEYS.keys()
    assert {key for key in vars(GenerationConfig()) if key[0] != "_"} - named == set()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"max_token": 5}, "max_token: not a field of this request\n  Try max_tokens"),
        ({"prompt": "a", "tools": []}, "tools: not a field"),
        ({"neutral": ["num_beams"]}, "neutral: not a field"),
        ({"min_tokens": 2}, "min_tokens: not supported"),
        ({"prompt_logprobs": 0}, "prompt_logprobs: not supported"),
        ({"web_search_options": {}}, "web_search_options: not supported"),
        ({"best_of": 3, "n": 2}, "best_of: not supported"),
        ({"echo": True}, "echo: not supported"),
        ({"add_special_tokens": True}, "add_special_tokens: "),
        ({"documents": [{"text": "a"}]}, "documents: the chat template does not show"),
        ({"stream_options": {"usage": True}}, '"usage" is not a field'),
        ({"response_format": {"type": "json_schema", "json_schema": {"shema": {}}}}, '"shema"'),
        ({"structured_outputs": {"json_object": True}}, "structured_outputs.json_object: "),
        ({"regex": "a", "guided_regex": "b"}, "two different ones"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, '"custom" is not supported'),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "tools.input_schema: "),
        ({"tool_choice": {"function": {"name": "f"}, "must": 1}}, '"must" is not a field'),
        ({"chat_template_kwargs": {"messages": []}}, '"messages" is not for a request'),
        ({"chat_template_kwargs": {"a": "a" * 9000}, "messages": QUESTION * 999}, "over the limit"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(model_of, body, cause):
    with pytest.raises(SettingError, match=re.escape(cause)):
        model_of("qwen3").order(**body)


def test_fields_that_ask_for_nothing_change_nothing(model_of):
    idle = {name: values[0] if values else None for name, values in REFUSED.items()}
    idle |= dict.fromkeys(HARMLESS, "a") | {"bad_words": [], "unheard_of": None}
    plain, order = model_of("qwen3").order(), model_of("qwen3").order(**idle)
    assert order.prompts == plain.prompts
    assert order.settings.model_copy(update={"neutral": []}) == plain.settings


# How each form writes a call, and what it writes before content.
JSON_CALL = '{{"name": "{0}", "arguments": {{"n": {1}}}}}'
HEADER = "<|channel|>commentary to=functions.{0} <|constrain|>json<|message|>"
FORMS = {
    "qwen3": f"<tool_call>\n{JSON_CALL}\n</tool_call>",
    "gemma3": f"<tool_call>{JSON_CALL}</tool_call>",
    "qwen3_5_think": "<tool_call>\n<function={0}>\n<parameter=n>\n{1}\n</parameter>\n"
    "</function>\n</tool_call>",
    "gemma4_v10": "<|tool_call>call:{0}{{n:{1}}}<tool_call|>",
    "llama3_1": JSON_CALL.replace("arguments", "parameters"),
    "mistral_medium_3_5": '[TOOL_CALLS]{0}[ARGS]{{"n": {1}}}',
    "gptoss": HEADER + '{{"n": {1}}}',
}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize("name", FORMS)
def test_under_auto_the_model_may_answer_or_call_within_what_was_asked(model_of, name):
    model, call = model_of(name), FORMS[name].format
    tools = [tool("f", COUNT), tool("g", COUNT)]
    final = "<|channel|>final<|message|>" * (name == "gptoss")

    def allowed(*texts, **body):
        prompt = model.ask(**{"tools": tools, "reasoning_effort": "none"} | body)
        assert "f" in prompt.conventions.functions
        return [model.allows(prompt, text) for text in (call("f", 1), *texts)]

    assert model.ask(tools=tools).guide is None
    strict = [{"type": "function", "function": tools[0]["function"] | {"strict": True}}, tools[1]]
    texts = final + "No.", final + '{"a": 1}', call("g", "true"), call("f", "true")
    assert allowed(*texts, tools=strict) == [True, True, True, True, False]
    twice = call("f", 1) + call("g", 2)
    assert allowed(final + "No.", twice, parallel_tool_calls=False) == [True, True, False]
    if name not in ("llama3_1", "gptoss"):
        assert allowed("First this. " + twice, tools=strict) == [True, True]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    assert allowed(final + "No.", call("g", 1), tool_choice=only) == [True, True, False]
    only["allowed_tools"]["mode"] = "required"
    assert allowed(final + "No.", call("g", 1), tool_choice=only) == [True, False, False]
    wanted = {"type": "json_schema", "json_schema": {"name": "count", "schema": COUNT}}
    texts = final + '{"n": 2}', final + "No."
    assert allowed(*texts, response_format=wanted) == [True, True, False]


class Files(pydantic.BaseModel):
    tags: set[int]
    path: Path
    sizes: dict[Literal["small", "large"], int]


def test_a_schema_that_is_not_strict_holds_all_that_a_grammar_can(model_of):
    model, schema = model_of("qwen3"), Files.model_json_schema()
    text = '{"tags": [1], "path": "a/b", "sizes": {"large": 3}}'

    def ask(**own):
        wanted = {"type": "json_schema", "json_schema": {"name": "files", **own}}
        return model.ask(prompt="a", response_format=wanted)

    prompt = ask(schema=schema)
    for old, new, fits in (("", "", True), ("large", "huge", False), ("[1]", '["a"]', False)):
        assert model.allows(prompt, text.replace(old, new)) == fits
    assert model.ask(tools=[tool("f", schema)], tool_choice="required").guide is not None
    with pytest.raises(InputError, match="uniqueItems"):
        ask(schema=schema, strict=True)
    assert [model.allows(ask(), each) for each in (text, "[1]")] == [True, False]


CHAIN = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(3000)} | {"d3000": {}}
HARMFUL = [
    {"json_schema": {"$defs": CHAIN, "$ref": "#/$defs/d0"}},
    {"grammar": "".join(f't{i}: t{i + 1} "a"\n' for i in range(9000)) + 't9000: "b"\nstart: t0'},
    {"regex": "(a{1000}){1000}"},
    {"regex": "[xy](a{1000}){1000}"},  # It compiles, and fails at its second token.
]


def test_a_harmful_grammar_costs_one_record_and_leaves_the_others_whole(model_of, tmp_path):
    bodies = [{"regex": "[a-c]{40}"}, *HARMFUL, {"regex": "[d-f]{40}"}]
    rows = [{"id": i, "prompt": "a", "max_tokens": 60} | body for i, body in enumerate(bodies)]
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    headrace.batch(model_of("qwen3").folder, data, out=out, raw=True, threads=1)
    first, *failed, last = sorted(read_rows(out), key=lambda record: record["custom_id"])
    for record, body in ((first, bodies[0]), (last, bodies[-1])):
        assert re.fullmatch(body["regex"], record["response"]["body"]["choices"][0]["text"])
    assert ["too complex" in record["error"]["message"] for record in failed] == [True] * 4


def test_an_answer_goes_on_where_it_was_after_another_has_ended_the_worker(model_of):
    model = model_of("qwen3")
    own, other = (model.ask(prompt="a", regex=r).guide for r in ("[ab](0|1)", HARMFUL[3]["regex"]))
    [a], [x], [zero], [one] = map(model.encode, "ax01")
    assert own.advance(None)[2] == own.advance(a)[2] == other.advance(None)[2] == ""
    assert "too complex" in other.advance(x)[2]
    _, mask, error = own.advance(one)
    assert (error, mask[zero // 8] >> zero % 8 & 1, any(mask)) == ("", 0, True)


def test_grammars_go_on_after_their_processes_are_killed(model_of):
    before = set(psutil.Process().children(recursive=True))
    model = model_of.__wrapped__("qwen3")
    own, [a], [one] = model.ask(prompt="a", regex="[ab](0|1)").guide, *map(model.encode, "a1")
    assert own.advance(None)[2] == ""
    started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 3
    for process in started:
        process.kill()
    psutil.wait_procs(started, timeout=0.5)
    assert model.ask(prompt="a", regex="[cd]+").guide.advance(None)[2] == ""
    _, mask, error = own.advance(a)
    assert (error, mask[one // 8] >> one % 8 & 1, mask[a // 8] >> a % 8 & 1) == ("", 1, 0)


def test_the_answers_of_a_request_share_what_its_grammar_takes(model_of):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(300)}}
    guide = model_of("qwen3").ask(json_schema=schema | {"additionalProperties": False}).guide
    assert 2**20 < guide.bytes_for(1) < guide.bytes_for(128) < 32 * 2**20


def test_random_requests_grammars_and_rows_get_an_answer_or_a_refusal(tmp_path):
    outcomes, faults, peak_bytes = fuzz.fuzz(tmp_path, 450, 0, ["qwen3_5_think"])
    assert faults == {}
    assert 0 < peak_bytes <= fuzz.RAM_BYTES
    usual = ["request 200", "request 400", "grammar 200", "grammar 400", "row read", "row refused"]
    assert min(outcomes[each] for each in usual) > 20
