"""Small helpers that several test files share."""

import hashlib
import io
import json
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from headrace import cli
from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests/python/stored"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 211
PAIR_TOKENS = 60


def random_rows(count, longest=70, seed=0, vocabulary=VOCABULARY):
    """Token rows of mixed lengths, each with some labels masked."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [generator.randrange(vocabulary) for _ in range(generator.randint(2, longest))]
        labels = [token if generator.random() < 0.7 else -100 for token in ids[:-1]]
        rows.append({"input_ids": ids, "labels": [*labels, ids[-1]]})
    return rows


def random_pairs(count, seed=0):
    """All have one size, so that both sides put as many into a step."""
    draw = random.Random(seed)

    def words(length):
        return "".join(f" {draw.randrange(3, VOCABULARY)}" for _ in range(length))

    rows = []
    for _ in range(count):
        prompt = draw.randint(1, 12)
        answers = PAIR_TOKENS - 2 * prompt - 2
        chosen = draw.randint(1, answers - 1)
        sides = {"chosen": words(chosen), "rejected": words(answers - chosen)}
        rows.append({"prompt": words(prompt), **sides})
    return rows


def download(name):
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub: {error}")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def command(*arguments):
    return [sys.executable, "-m", "headrace", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def call_cli(*arguments):
    """As `run_cli`, but in this process, which saves half a second. Not for budgets of RAM."""
    words = list(map(str, arguments))
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as log:
        status = cli.main(words)
    return subprocess.CompletedProcess(words, status, output.getvalue(), log.getvalue())


def _json_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def run_json(*arguments, **options):
    return _json_of(run_cli(*arguments, "--json", **options))


def call_json(*arguments):
    return _json_of(call_cli(*arguments, "--json"))


def smallest_budget(*arguments, flag="--ram"):
    """In MiB, as the refusal names it."""
    refusal = run_cli(*arguments, flag, "1KiB")
    assert refusal.returncode == 2
    return int(re.search(rf"smallest budget that works is {flag} (\d+)MiB", refusal.stderr)[1])


def result_of(run):
    """All that must not depend on how a run got to its end."""
    keys = ("step", "loss", "grad_norm", "learning_rate", "tokens", "eval_loss")
    steps = [[line.get(key) for key in keys] for line in read_rows(run / "metrics.jsonl")]
    [weights] = (run / "model").glob("*model.safetensors")
    return steps, hashlib.sha256(weights.read_bytes()).hexdigest()


def steps_done(run):
    metrics = run / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


@contextmanager
def running(*arguments, **options):
    """The command as a process, which is killed if it outlasts the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # Under nohup, or as a shell's background job, it would inherit ignored signals.
    words = ["env", "--default-signal=INT,HUP", *command(*arguments)]
    with subprocess.Popen(words, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
