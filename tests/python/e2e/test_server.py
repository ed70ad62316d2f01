"""`headrace serve`, through the official client and by hand."""

import asyncio
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import openai
import pytest
from headrace.infer.prompts import Prompt
from headrace.infer.settings import Settings
from headrace.options.serving import ServeOptions
from headrace.server.capacity import Capacity, Claim
from headrace.server.errors import ApiError
from headrace.server.exchange import Exchange
from headrace.server.requests import Order
from helpers.serving import serving, validate
from helpers.support import run_cli, wait_until
from helpers.tiny_models import FAMILIES, save_tiny_model
from transformers import AutoTokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Name three rivers."}]
GREEDY = {"model": "small", "temperature": 0}
ENDLESS = {"prompt": [5], "max_tokens": 60000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(small_model):
    flags = ["--served-model-name", "small", "--api-key", "key", "--max-length", 1024]
    with serving(small_model, *flags, "--allow-origin", "https://chat.example") as started:
        yield started


@pytest.fixture(scope="module")
def long_winded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return save_tiny_model(FAMILIES["llama"], folder, max_position_embeddings=65536)


def test_the_official_client_chats_streams_and_sees_the_cache(server):
    assert [model.id for model in server.client.models.list()] == ["small"]
    create = server.client.chat.completions.create
    whole = create(messages=HELLO, max_completion_tokens=9, **GREEDY)
    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = create(messages=HELLO, max_tokens=9, stream=True, **usage, **GREEDY)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content != ""
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == (9, 32)
    salted = create(messages=HELLO, max_tokens=1, extra_body={"cache_salt": "mine"}, **GREEDY)
    assert salted.usage.prompt_tokens_details.cached_tokens == 0
    for name in (
        "prefix_cache_hits_total",
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
    ):
        assert server.metric(name) > 0
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()
    assert server.ask("/health", Authorization="").status == 200


def test_with_a_key_any_name_reaches_it_and_a_preflight_needs_none(server):
    assert server.ask("/v1/models", Host="proxy.example", Origin="http://a.example").status == 200
    assert server.preflight(CHAT, "https://chat.example").status == 200
    refused = server.ask("/v1/models", Authorization="", Origin="https://chat.example")
    assert (refused.status, "Access-Control-Allow-Origin" in refused.headers) == (401, True)


def test_replies_fit_openais_description(server, shared):
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for more in (
        tools | {"parallel_tool_calls": False},
        {"logprobs": True, "top_logprobs": 2, "n": 2, "max_tokens": 3},
    ):
        validate(shared, "CreateChatCompletionResponse", server.post(CHAT, messages=HELLO, **more))
        for chunk in server.post(CHAT, messages=HELLO, **more, **usage):
            validate(shared, "CreateChatCompletionStreamResponse", chunk)
    body = {"prompt": ["One", "Two"], "logprobs": 2, "n": 2, "max_tokens": 3, "ignore_eos": True}
    reply = server.post(TEXT, **body)
    validate(shared, "CreateCompletionResponse", reply)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2, 12)
    for chunk in server.post(TEXT, **body, **usage):
        # The description has no form for an unfinished choice, to which OpenAI too gives null.
        for choice in chunk["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "length"
        validate(shared, "CreateCompletionResponse", chunk)
    validate(shared, "ListModelsResponse", json.loads(server.ask("/v1/models").text))
    validate(shared, "ErrorResponse", json.loads(server.ask(TEXT, {}).text))


@pytest.mark.parametrize("text", ["สวัสดีครับ", "河水向東流。", "🌊👩‍👧 ok"])
def test_streamed_text_equals_unstreamed_text(server, text):
    body = {"messages": HELLO, "guided_choice": [text + "!", text + "?"], "temperature": 0}
    drawn = {"prompt": text * 3, "max_tokens": 9, "seed": 1}
    for limit in (99, 2):
        whole = server.post(CHAT, max_tokens=limit, **body)["choices"][0]["message"]["content"]
        chunks = server.post(CHAT, max_tokens=limit, stream=True, **body)
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == whole
        assert limit == 2 or whole[:-1] == text
    pieces = [chunk["choices"][0]["text"] for chunk in server.post(TEXT, stream=True, **drawn)]
    assert "".join(pieces) == server.post(TEXT, **drawn)["choices"][0]["text"]


def test_no_part_of_a_stop_string_is_streamed(server):
    body = {"prompt": "1, 2, 3,", "max_tokens": 12, **GREEDY}
    assert server.post(TEXT, **body)["choices"][0]["text"].startswith(" 4, 5, 6,")
    chunks = list(server.client.completions.create(stream=True, stop=["4, 9", "5, 6"], **body))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, "
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_tokens_offsets_and_echo_agree_with_the_tokenizer(server, small_model):
    tokenizer, text = AutoTokenizer.from_pretrained(small_model), "Rivers run 東 to the sea"
    ids = server.post("/tokenize", prompt=text)["tokens"]
    assert ids == tokenizer.encode(text)
    assert server.post("/detokenize", tokens=ids)["prompt"] == text
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert server.post("/tokenize", messages=HELLO)["tokens"] == expected
    [choice] = server.client.completions.create(
        prompt=ids, echo=True, logprobs=1, max_tokens=0, **GREEDY
    ).choices
    assert (choice.text, choice.logprobs.token_logprobs[0]) == (text, None)
    assert text[choice.logprobs.text_offset[-1] :] == choice.logprobs.tokens[-1] == " sea"


def test_answers_follow_a_schema_or_a_grammar(server):
    fields = {"river": {"type": "string", "maxLength": 12}, "long": {"type": "boolean"}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    schema["type"] = "object"
    wanted = {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}
    reply = server.client.chat.completions.create(
        model="small", messages=HELLO, response_format=wanted, n=3, seed=0
    )
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    labels = [f'label "{i}" 🌊' for i in range(3000)]
    assert server.post(TEXT, prompt="x", guided_choice=labels)["choices"][0]["text"] in labels
    for more in (
        {"response_format": {"type": "json_object", "schema": {"const": [7]}}},
        {"response_format": {"type": "json_object"}, "guided_json": {"const": [7]}},
    ):
        assert server.post(TEXT, prompt="x", **more)["choices"][0]["text"] == "[7]"
    for grammar in ('start: "A" /[0-9]/', 'root ::= "A" [0-9]'):
        [choice] = server.post(TEXT, prompt="x", structured_outputs={"grammar": grammar})["choices"]
        assert choice["text"] in [f"A{digit}" for digit in range(10)]


BAD = [
    (CHAT, b"{", 400, "not valid JSON"),
    (CHAT, b"[" * 100_000, 400, "not valid JSON"),
    (TEXT, b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
    (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
    (CHAT, b"[]", 400, "JSON object"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "bot", "content": ""}]}, 400, "unknown role"),
    (CHAT, {"messages": HELLO, "model": "other"}, 404, "not served"),
    (CHAT, {"messages": HELLO, "top_p": 2}, 400, "top_p"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "needs tools"),
    (CHAT, {"messages": HELLO, "guided_regex": "(a"}, 400, "grammar is invalid"),
    (CHAT, {"messages": HELLO, "guided_json": {"type": "fish"}}, 400, "grammar is invalid"),
    (CHAT, {"messages": HELLO, "guided_grammar": "start: nothing"}, 400, "grammar is invalid"),
    (CHAT, {"messages": HELLO, "max_tokens": 1000}, 400, "maximum context length is 1024"),
    (TEXT, {"prompt": "word " * 700_000}, 400, "maximum context length is 1024"),
    (TEXT, {"prompt": [1] * 1024}, 400, "maximum context length is 1024"),
    (
        CHAT,
        {"messages": HELLO, "response_format": {"type": "json_schema"}},
        400,
        "json_schema is missing",
    ),
    (TEXT, {"prompt": "a", "stop": ["a"] * 33}, 400, "at most 32"),
    (
        TEXT,
        {"prompt": "a", "n": 128, "logit_bias": dict.fromkeys(range(48000), 1)},
        400,
        "--request-ram",
    ),
    (
        TEXT,
        {"prompt": "a", "n": 128, "guided_choice": [f"choice {i}" for i in range(20_000)]},
        400,
        "--request-ram",
    ),
    (TEXT, {"prompt": ""}, 400, "empty"),
    (TEXT, {"prompt": [49152]}, 400, "outside"),
    (TEXT, {"prompt": [2**40]}, 400, "prompt"),
    (TEXT, {"prompt": "a", "logit_bias": {"99999": 1}}, 400, "outside"),
    (TEXT, {"prompt": "a", "suffix": "b"}, 400, "not supported"),
    (TEXT, {"prompt": "a" * 2**22}, 413, "limit of 4"),
    ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
    ("/v1/embeddings", {}, 400, "does not serve /v1/embeddings, but /v1/chat/completions"),
    ("/v1/images/edits", {}, 404, "Not Found"),
    (TEXT, None, 405, "Not Allowed"),
]


def test_bad_requests_get_openais_errors_and_harm_no_other(server):
    body = {"messages": HELLO, "max_tokens": 40, "ignore_eos": True, **GREEDY}
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(server.post, CHAT, **body)
        for path, bad, status, cause in BAD:
            response = server.ask(path, bad)
            error = json.loads(response.text)["error"]
            assert (response.status, cause in error["message"]) == (status, True), error
        assert server.ask(TEXT, iter([b" " * 2**20] * 5)).status == 413
    assert beside.result()["choices"] == server.post(CHAT, **body)["choices"]


def test_a_full_queue_is_429_and_clients_that_leave_free_everything(long_winded):
    with serving(long_winded, "--max-sequences", 2, "--max-queue", 2) as server:
        clients = [server.open(TEXT, ENDLESS | {"stream": i % 2 == 0}) for i in range(4)]
        wait_until(
            lambda: (
                server.metric("num_requests_waiting") == 2
                and server.metric("num_requests_running") == 2
            ),
            server.process,
        )
        refusal = server.ask(TEXT, ENDLESS)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert server.metric("kv_cache_usage_perc") > 0
        for client in clients:
            client.close()
        busy = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(server.metric, busy)), server.process)
        assert server.metric("generation_tokens_total") < 50000
        too_much = server.ask(TEXT, ENDLESS | {"logprobs": 20, "n": 2})
        assert (too_much.status, "--request-ram" in too_much.text) == (400, True)
        assert server.ask(TEXT, ENDLESS | {"max_tokens": 1, "n": 4}).status == 200
        port = server.url.rpartition(":")[2]
        taken = run_cli("serve", long_winded, "--port", port)
        assert (taken.returncode, "already in use" in taken.stderr) == (2, True)


def test_a_request_that_is_too_large_takes_no_room_from_others():
    capacity = Capacity(2**20, "--request-ram")
    order = Order("model", None, False, [Prompt([1] * 10**5, [])], Settings(), False, False, False)
    with pytest.raises(ApiError, match="too large"):
        Exchange(SimpleNamespace(open_count=0), Claim(capacity), 9, None).start(order)
    assert capacity.held_bytes == 0


def test_parsing_borrows_only_what_open_requests_can_spare():
    capacity = Capacity(64 * 2**20, "--request-ram")
    large, other = Claim(capacity), Claim(capacity)
    large.hold(4 * 2**20)
    shape = SimpleNamespace(task="generate", encoders={})
    usual, small = (ServeOptions(request_ram=ram).limits(shape) for ram in (None, "8MiB"))
    assert usual.parsing_bytes(4 * 2**20) == (16 * 2**20, 48 * 2**20)
    assert small.parsing_bytes(4 * 2**20) == (64 * 2**20, 0)

    async def parse():
        async with large.borrowing(48 * 2**20):
            other.hold(8 * 2**20)
            other.hold(4 * 2**20, is_answer=True)

    asyncio.run(parse())
    with pytest.raises(ApiError, match="open requests fill"):
        asyncio.run(parse())
    assert other.size_bytes == 12 * 2**20
    other.hold(32 * 2**20)


def test_sigterm_lets_answers_finish(long_winded):
    with serving(long_winded) as server:
        assert server.url.startswith("http://127.0.0.1:")
        client = server.open(TEXT, ENDLESS | {"max_tokens": 5000})
        wait_until(lambda: server.metric("num_requests_running"), server.process)
        server.process.send_signal(signal.SIGTERM)
        assert json.load(client.getresponse())["usage"]["completion_tokens"] == 5000
        assert server.process.wait() == 0


def test_a_drain_that_runs_out_ends_answers_with_an_error(long_winded):
    with serving(long_winded, "--drain-seconds", 0) as server:
        whole, streamed = (server.open(TEXT, ENDLESS | {"stream": s}) for s in (False, True))
        wait_until(lambda: server.metric("num_requests_running") == 2, server.process)
        server.process.send_signal(signal.SIGINT)
        assert whole.getresponse().status == 503
        assert b"shutting down" in streamed.getresponse().read().splitlines()[-2]
        assert server.process.wait() == 130
        assert "Traceback" not in server.process.stderr.read()


def test_kills_in_mid_write_leave_answers_right(long_winded, tmp_path):
    draw = random.Random(0)
    prompts = [draw.choices(range(200), k=700) for _ in range(60)]
    body = {"prompt": prompts, "max_tokens": 2, "temperature": 0, "logprobs": 1}
    flags = ["--kv-dir", tmp_path, "--kv-load", "always", "--kv-size", "8MiB"]
    for _ in range(3):
        with serving(long_winded, *flags) as server:
            before = server.metric("steps_total")
            client = server.open(TEXT, body | {"prompt": draw.sample(prompts, 60) * 4})
            wait_until(lambda: server.metric("steps_total") > before + 10, server.process)  # noqa: B023
            time.sleep(draw.random() / 20)
        client.close()
    with serving(long_winded, *flags, "--micro-batch-tokens", 65536) as server:
        restored = server.post(TEXT, **body)
        assert restored["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert restored["choices"] == server.post(TEXT, cache_salt="cold", **body)["choices"]
