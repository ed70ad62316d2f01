"""`headrace route` before real workers and a real pool, and the plan of a cluster."""

import json
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import headrace
import openai
import pytest
from helpers.pool import kv_pool
from helpers.serving import Server
from helpers.support import VOCABULARY, run_cli, running, wait_until, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model, with_tokenizer

TEXT = "/v1/completions"
GREEDY = {"temperature": 0, "max_tokens": 48, "ignore_eos": True, "return_token_ids": True}
ENDLESS = {"prompt": [5], "max_tokens": 60000, "ignore_eos": True, "stream": True}


def prompt_of(number):
    """Each shares its first half with others."""
    parts = (
        random.Random(seed).choices(range(VOCABULARY), k=100) for seed in (number % 3, number + 3)
    )
    return [token for part in parts for token in part]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(FAMILIES["llama"], folder, max_position_embeddings=65536)
    with_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def expected(model):
    """What one engine answers, by the number of the prompt."""
    with headrace.LLM(model) as llm:
        answers = llm.generate(list(map(prompt_of, range(64))), max_tokens=48, ignore_eos=True)
    return [answer.token_ids for answer in answers]


class Cluster(ExitStack):
    def __init__(self, model):
        super().__init__()
        self._model = model

    def serve(self, *flag_lists):
        common = ["serve", self._model, "--port", 0, "--json", "--threads", 1, "--api-key", "key"]
        processes = [self.enter_context(running(*common, *flags)) for flags in flag_lists]
        return list(map(Server, processes))

    def route(self, workers, *flags):
        words = [word for worker in workers for word in ("--worker", worker.url)]
        common = ["route", "--port", 0, "--json", "--worker-key", "key"]
        return Server(self.enter_context(running(*common, *words, *flags)))


def states(router):
    return [worker["state"] for worker in json.loads(router.ask("/workers").text)["workers"]]


def outcome(router, number, stream):
    """The tokens, and the error that followed them or took their place."""
    response = router.ask(TEXT, GREEDY | {"prompt": prompt_of(number), "stream": stream})
    texts = [response.text]
    if stream and response.status == 200:
        texts = re.findall(r"data: (.*)\n\n", response.text)
        assert texts[-1] == "[DONE]" or "error" in json.loads(texts[-1])
    events = [json.loads(text) for text in texts if text != "[DONE]"]
    ids = [
        n for event in events for choice in event.get("choices", []) for n in choice["token_ids"]
    ]
    return ids, events[-1].get("error")


def test_prefill_and_decode_workers_answer_as_one_server_and_outlive_each_other(
    model, expected, tmp_path
):
    with kv_pool(tmp_path) as pool, Cluster(model) as cluster:
        roles = [
            ["--kv-pool", pool.url, "--role", role] for role in ("prefill", "decode", "decode")
        ]
        prefill, first, second = cluster.serve(*roles)
        router = cluster.route([prefill, first, second], "--worker-timeout", 3)
        with ThreadPoolExecutor(8) as clients:
            answers = list(clients.map(lambda n: outcome(router, n, n % 2 == 0), range(16)))
        assert answers == [(ids, None) for ids in expected[:16]]
        # The decode workers have computed no block of any prompt.
        assert sum(w.metric("prefix_cache_hits") for w in (first, second)) == 16 * 192
        assert min(w.metric("generation_tokens") for w in (first, second)) > 0
        assert prefill.metric("generation_tokens") == 16

        done, ended = [], threading.Event()

        def client(seed):
            draw = random.Random(seed)
            while not ended.is_set():
                number, stream = draw.randrange(64), seed % 2 == 0
                done.append((number, stream, *outcome(router, number, stream)))

        def hands_over():
            prompt = random.Random(len(done)).choices(range(VOCABULARY), k=100)
            usage = router.post(TEXT, prompt=prompt, max_tokens=1, cache_salt=str(time.time()))[
                "usage"
            ]
            return usage["prompt_tokens_details"]["cached_tokens"] == 96

        def go_on():
            count = len(done) + 24
            wait_until(lambda: len(done) >= count, router.process)

        with ThreadPoolExecutor(6) as clients:
            loads = [clients.submit(client, seed) for seed in range(6)]
            try:
                go_on()
                pool.kill()
                go_on()
                pool.start()
                # The prefill worker is idle, and still comes back into use.
                wait_until(hands_over, router.process)
                for worker in (first, prefill):
                    worker.process.kill()
                    go_on()
                port = first.url.rpartition(":")[2]
                cluster.serve([*roles[1], "--port", port])
                wait_until(lambda: states(router) == ["down", "up", "up"], router.process)
                second.process.send_signal(signal.SIGSTOP)
                wait_until(lambda: states(router) == ["down", "up", "down"], router.process)
                go_on()
            finally:
                ended.set()
            for load in loads:
                load.result()
        for number, stream, ids, error in done:
            assert ids == expected[number][: len(ids) if error else None]
            assert not error or (stream and ids and "the worker has failed" in error["message"])
        assert router.metric("retries_total") > 0


def test_a_router_follows_caches_drains_rejects_and_passes_refusals_on(model, expected):
    with Cluster(model) as cluster:
        workers = cluster.serve([], [])
        router = cluster.route(workers, "--api-key", "key")
        assert [each.id for each in router.client.models.list()] == [str(model)]
        assert router.client.models.retrieve(str(model)).id == str(model)
        assert router.post("/tokenize", prompt="7 8", add_special_tokens=False)["tokens"] == [7, 8]
        chat = {
            "model": "",
            "messages": [{"role": "user", "content": "5 6"}],
            "temperature": 0,
            "max_tokens": 5,
        }
        chunks = router.client.chat.completions.create(**chat, stream=True)
        whole = workers[0].client.chat.completions.create(**chat).choices[0].message.content
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        with pytest.raises(openai.NotFoundError):
            router.client.chat.completions.create(**chat | {"model": "other"})
        assert router.ask(TEXT, b"{").status == 400
        assert router.ask(TEXT, {"prompt": [5]}, Authorization="Bearer other").status == 401

        # Each worker is given a prompt while the other is drained, and then gets it again.
        prompts = [prompt_of(number) * 8 for number in range(2)]
        for index, prompt in enumerate(prompts):
            assert router.post(f"/workers/{1 - index}/drain")["state"] == "drained"
            router.post(TEXT, prompt=prompt, max_tokens=9)
            router.post(f"/workers/{1 - index}/resume")
        for prompt in prompts:
            usage = router.post(TEXT, prompt=prompt, max_tokens=1)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 1599

        trace = write_rows(
            model / "trace.jsonl", [{"timestamp": 0, "input_length": 900, "output_length": 9}]
        )
        plan = headrace.plan(model, trace, task="cluster", worker=workers[0].url, worker_key="key")
        assert plan["policies"]["soonest"]["first_token_seconds"]["mean"] > 0

        strict = cluster.route(workers[:1], "--max-tpot", 1e-6)
        busy = strict.open(TEXT, ENDLESS)
        response = busy.getresponse()
        assert response.status == 200
        computed = workers[0].metric("prefix_cache_queries")
        refusal = strict.ask(TEXT, {"prompt": prompt_of(5)})
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert "tokens would be" in refusal.text
        assert workers[0].metric("prefix_cache_queries") == computed
        busy.close()
        response.close()
        wait_until(lambda: workers[0].metric("num_requests_running") == 0, strict.process)

        # A worker that is told to stop finishes its answer, and one that is killed ends it.
        router.post("/workers/0/drain")
        stream = router.open(TEXT, ENDLESS).getresponse()
        workers[1].process.terminate()
        while states(router)[1] != "down":
            assert b"error" not in stream.read(4000)
        assert router.ask("/health").status == router.ask(TEXT, {"prompt": [5]}).status == 503
        workers[1].process.kill()
        last = stream.read().decode().rpartition("data: ")[2]
        assert "the worker has failed" in json.loads(last)["error"]["message"]

        refused = run_cli("route", "--port", 0, "--worker", workers[0].url, "--worker-key", "no")
        assert refused.returncode == 2
        assert "it refuses the key" in refused.stderr


def test_a_role_needs_a_pool(tiny):
    result = run_cli("serve", tiny, "--role", "decode", "--port", 0)
    assert (result.returncode, result.stderr.count("--role decode needs --kv-pool")) == (2, 1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"timestamp": "noon"}, ":2: timestamp must be a number"),
        ({"input_length": 0}, ":2: input_length must be a number from 1"),
        ({"hash_ids": [1, "x"]}, ":2: hash_ids must be a list of whole numbers"),
        ({"hash_ids": list(range(9))}, "Give the trace's --block-tokens"),
    ],
)
def test_a_bad_trace_names_its_line(row, cause, tiny, tmp_path):
    good = {"timestamp": 0, "input_length": 100, "output_length": 9, "hash_ids": [0]}
    with pytest.raises(headrace.InputError, match=cause):
        headrace.plan(
            tiny, write_rows(tmp_path / "trace.jsonl", [good, good | row]), task="cluster"
        )


def test_workers_may_differ_in_context_but_not_in_weights(model, tmp_path):
    other = save_tiny_model(FAMILIES["llama"], tmp_path / "other", initializer_range=0.03)
    with_tokenizer(other)
    name = ["--served-model-name", "one", "--drain-seconds", 1]
    with Cluster(model) as cluster, Cluster(other) as strangers:
        short, long = cluster.serve([*name, "--max-length", 256], name)
        [stranger] = strangers.serve(name)
        router = cluster.route([short, long], "--worker-timeout", 1, "--max-queue", 1)
        wait_until(lambda: states(router) == ["up", "up"], router.process)
        router.post(TEXT, prompt=[5] * 400, max_tokens=1)
        router.post(TEXT, prompt=[6] * 100, max_tokens=300)

        urls = f"{long.url},{stranger.url}"
        refused = run_cli("route", "--port", 0, "--worker", urls, "--worker-key", "key")
        assert (refused.returncode, refused.stderr.count("it has fingerprint")) == (2, 1)

        # Two fill the queue. Their worker is then frozen while it drains.
        streams = [router.open(TEXT, ENDLESS) for _ in range(4)]
        responses = sorted((each.getresponse() for each in streams), key=lambda each: each.status)
        assert [response.status for response in responses] == [200, 200, 429, 429]
        long.process.terminate()
        time.sleep(0.3)
        long.process.send_signal(signal.SIGSTOP)
        assert "error" in json.loads(responses[0].read().decode().rpartition("data: ")[2])
