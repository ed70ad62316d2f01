"""Exports in llama.cpp and Ollama themselves, where those are on the PATH."""

import json
import os
import random
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

import headrace
import pytest
import torch
from helpers import reference
from helpers.support import random_rows, wait_until, write_rows
from helpers.tiny_models import BPE_VOCABULARY, FAMILIES, TEXTS, save_tiny_model, with_bpe
from transformers import AutoTokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": TEXTS[0]},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": TEXTS[1]},
]
_WIDE = {"hidden_size": 96, "intermediate_size": 64, "vocab_size": BPE_VOCABULARY}
_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def needs(program):
    reason = f"needs {program} on the PATH (conda-forge has llama.cpp and ollama)"
    return pytest.mark.skipif(not shutil.which(program), reason=reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def served(words, port, ready, **options):
    """Gives a function that posts JSON to the program."""

    def post(path, **body):
        data = json.dumps(body).encode() if body else None
        with _LOCAL.open(f"http://127.0.0.1:{port}{path}", data) as answer:
            return json.load(answer)

    def is_ready():
        assert process.poll() is None, f"{words} has ended"
        try:
            return post(ready)
        except OSError:
            return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, words)), **quiet, **options) as process:
        try:
            wait_until(is_ready, process)
            yield post
        finally:
            process.terminate()


def llama_server(file):
    port = free_port()
    words = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 1]
    return served([*words, "-c", 512, "-ctk", "f32", "-ctv", "f32", "-fa", "off"], port, "/health")


@contextmanager
def ollama(folder):
    port = free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
    env = os.environ | own | {"OLLAMA_MODELS": str(folder / "ollama")}

    def create(modelfile):
        words = ["ollama", "create", "tuned", "-f", modelfile]
        subprocess.run(words, env=env, check=True, capture_output=True)

    with served(["ollama", "serve"], port, "/api/version", env=env) as post:
        yield create, post


def prompt_ids(post, messages):
    prompt = post("/apply-template", messages=messages)["prompt"]
    return post("/tokenize", content=prompt, add_special=True)["tokens"]


@needs("llama-server")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "q8_0"),
        ("llama2-fp16-v4", "f16"),
        ("llama-biases", "f16"),
        ("llama-linear-rope", "f16"),
        ("llama3-bf16-sharded", "bf16"),
        ("llama3-v4", "f16"),
        ("mistral-no-window-v4", "f16"),
        ("mixtral-v4", "f16"),
        ("qwen2-yarn-v4", "f16"),
        ("qwen3", "f16"),
        ("qwen3-moe", "f16"),
    ],
)
def test_llama_cpp_gives_the_log_probabilities_of_transformers(name, kind, tmp_path):
    model = save_tiny_model(FAMILIES[name], tmp_path / "model", **_WIDE)
    with_bpe(model)
    file = headrace.export(model, out=tmp_path / "tiny.gguf", gguf_type=kind)["model"]
    rows = [row["input_ids"] for row in random_rows(4, longest=200, seed=1)]
    source = reference.load(model)
    with llama_server(file) as post, torch.no_grad():
        for ids in rows:
            wanted = source(torch.tensor([ids])).logits[0, -1].log_softmax(0)
            answer = post(
                "/completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"'
            )
            top = answer["completion_probabilities"][0]["top_logprobs"]
            error = max(abs(item["logprob"] - wanted[item["id"]]) for item in top)
            assert error < {"f16": 0.01, "bf16": 0.05, "q8_0": 0.15}[kind]


@needs("llama-server")
@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_llama_cpp_gives_a_chat_the_same_ids(style, tmp_path):
    model = save_tiny_model(FAMILIES["llama"], tmp_path / "model", **_WIDE)
    tokenizer = with_bpe(model, style)
    # In a jumble, merges compete for the same letters.
    jumble = "".join(random.Random(0).choices("the river race", k=2000))
    chat = [*CHAT[:-1], {"role": "user", "content": f"{TEXTS[1]} <think> Ünseen ☃ {jumble}"}]
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in chat)
    with llama_server(headrace.export(model, out=tmp_path / "tiny.gguf")["model"]) as post:
        assert prompt_ids(post, chat) == tokenizer.encode(turns + "<|im_start|>assistant\n").ids


QUESTION = [{"role": "user", "content": "What is a headrace?"}]
ANSWER = "A channel that feeds a turbine: 引水道."


@pytest.fixture(scope="module")
def tuned(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    chat = {"messages": [*QUESTION, {"role": "assistant", "content": ANSWER}]}
    data = write_rows(folder / "data.jsonl", [chat])
    headrace.train(
        small_model, data, out=folder / "run", lora=8, lr=2e-3, steps=16, batch_tokens=64
    )
    with headrace.LLM(folder / "run" / "model") as llm:
        assert llm.chat(QUESTION).text == ANSWER
    yield folder / "run"
    shutil.rmtree(folder)


@needs("llama-server")
@pytest.mark.parametrize("kind", ["bf16", "q8_0"])
def test_llama_cpp_gives_the_tuned_models_ids_and_answer(kind, tuned):
    file = headrace.export(tuned, out=tuned.parent / f"{kind}.gguf", gguf_type=kind)["model"]
    tokenizer = AutoTokenizer.from_pretrained(tuned / "model")
    with llama_server(file) as post:
        for chat in (QUESTION, CHAT):
            wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert prompt_ids(post, chat) == wanted
        choice = post("/v1/chat/completions", messages=QUESTION, max_tokens=40)["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")


@needs("ollama")
def test_ollama_gives_the_tuned_models_prompt_and_answer(tuned):
    modelfile = headrace.export(tuned, out=tuned.parent / "for ollama", gguf=True)["modelfile"]
    tokenizer = AutoTokenizer.from_pretrained(tuned / "model")
    with ollama(tuned.parent) as (create, post):
        create(modelfile)
        asking = {"model": "tuned", "stream": False}
        for chat in (QUESTION, CHAT):
            shown = post("/api/chat", messages=chat, _debug_render_only=True, **asking)
            wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert shown["_debug_info"]["rendered_template"] == wanted
        assert post("/api/chat", messages=QUESTION, **asking)["message"]["content"] == ANSWER
