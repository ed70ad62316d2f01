"""Bad input gets one message that names the cause, before the first step, and changes nothing."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from headrace.cli import main
from helpers.support import edit_json, random_rows, run_cli, smallest_budget, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import load_file, save_file

GOOD_LINE = '{"input_ids": [1, 2, 3]}\n'


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def refusal(tiny, token_rows, tmp_path, capsys):
    """Trains, expects a refusal that leaves every file as it was, and returns its message."""

    def run(*flags, model=tiny, data=token_rows):
        before = contents(tmp_path)
        capsys.readouterr()
        status = main(["train", *map(str, [model, data, "--out", tmp_path / "run", *flags])])
        _, *messages = capsys.readouterr().err.split("error: ", 1)
        assert (status, len(messages)) == (2, 1)
        assert contents(tmp_path) == before
        return messages[0].replace(f"{tmp_path}/", "")

    return run


@pytest.mark.parametrize("kept", [0, 5, 100, -1000, -1])
def test_truncated_weights(kept, tiny, refusal):
    path = tiny / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert refusal().startswith("tiny/model.safetensors: truncated")


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f'"{NORM}" is missing'),
        ({NORM: torch.ones(7)}, "has shape [7], but config.json implies [60]"),
        ({NORM: torch.ones(60, dtype=torch.int8)}, "has type I8"),
        ({NORM: torch.ones(60).index_fill(0, torch.tensor(31), torch.nan)}, "NaN or infinite"),
        ({NORM: torch.ones(60).index_fill(0, torch.tensor(59), -torch.inf)}, "NaN or infinite"),
        ({"model.extra.weight": torch.ones(1)}, '"model.extra.weight" has no place'),
        ({"lm_head.weight": torch.ones(211, 60)}, "config.json ties them"),
    ],
)
def test_weights_that_do_not_fit_the_config(changes, cause, tiny, refusal):
    path = tiny / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    message = refusal()
    assert message.startswith("tiny")
    assert cause in message


def test_a_missing_shard(tmp_path, refusal):
    model = save_tiny_model(FAMILIES["llama3-bf16-sharded"], tmp_path / "sharded")
    shard = max(model.glob("model-*"))
    shard.unlink()
    assert refusal(model=model).startswith(f"sharded/{shard.name}: No such file")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, '"model_type" is "mamba"\n  Supported: llama, mistral'),
        ({"hidden_act": "relu"}, '"hidden_act" is "relu"'),
        ({"hidden_size": "60"}, '"hidden_size" is "60"'),
        ({"hidden_size": None}, '"hidden_size" is missing'),
        ({"num_hidden_layers": 10**9}, '"num_hidden_layers" is 1000000000'),
        ({"num_key_value_heads": 4}, '"num_key_value_heads" is 4'),
        ({"rope_scaling": {"type": "dynamic"}}, '"rope_scaling.type" is "dynamic"'),
        ({"partial_rotary_factor": 0.5}, '"partial_rotary_factor" is 0.5'),
        ({"quantization_config": {"bits": 4}}, '"quantization_config.quant_method" is missing'),
        ({"architectures": ["LlamaForSequenceClassification"]}, '"architectures" is'),
    ],
)
def test_unsupported_config_values(changes, cause, tiny, refusal):
    edit_json(tiny / "config.json", **changes)
    assert refusal().startswith(f"tiny/config.json: {cause}")


def test_a_broken_config(tiny, refusal):
    (tiny / "config.json").write_text('{\n"a": 1,\n}')
    assert "tiny/config.json: invalid JSON: parse error at line 3" in refusal()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input_ids": [1, 2', "invalid JSON"),
        ('{"input_ids": [1, 211]}', "token id 211 is outside the model's vocabulary of 211"),
        ('{"input_ids": [-1, 2]}', "token id -1 is outside"),
        ('{"input_ids": [1, 2], "labels": [1, 99999999999]}', "label 99999999999 is outside"),
        ('{"input_ids": [1, 2], "labels": [1]}', '"labels" has 1 entries'),
        ('{"input_ids": [1, 2.5]}', '"input_ids" must be a list of whole numbers'),
        ('{"question": "?"}', 'cannot tell what this row is from its keys ["question"]'),
        ('{"messages": [{"role": "bot", "content": ""}]}', 'unknown role "bot"\n  Known roles'),
        ('{"messages": "\\u001b[2J"}', '"messages" must be a list of messages, but is "\\u001b'),
        ('{"text": "a"}', "text needs a tokenizer"),
        ('{"text": ' + "[" * 100_000, "the JSON is nested too deeply"),
        ('{"prompt": "a", "completion": "b", "label": false}', '"label" is false'),
        ("[1, 2]", "expected a JSON object"),
        ('{"text": "\udce9"}', "not UTF-8"),
    ],
    ids=lambda value: ascii(value[:40]),
)
@pytest.mark.parametrize("role", ["training", "held out"])
def test_a_bad_line_is_named(line, cause, role, tmp_path, refusal):
    bad = tmp_path / "bad.jsonl"
    bad.write_text(GOOD_LINE + "\n" + line + "\n" + GOOD_LINE, errors="surrogateescape")
    message = refusal(data=bad) if role == "training" else refusal("--eval-data", bad)
    assert message.startswith(f"bad.jsonl:3: {cause}")


def test_no_trainable_token(tmp_path, refusal):
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}])
    assert refusal("--max-length", 2, data=data).startswith(
        "d.jsonl:1: row dropped, as it has no trainable token in its first 2"
    )
    assert "d.jsonl: the file is empty" in refusal(data=write_rows(data, []))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ram", "lots"], '--ram: "lots" is not a size'),
        (["--ram", "1MiB"], "The smallest budget that works is --ram"),
        (["--steps", "0"], "--steps: expected a whole number"),
        (["--lr", "nan"], "--lr: expected a number"),
        (["--precision", "fp8"], "--precision: expected one of bf16, fp32"),
        (["--device", "tpu"], "--device tpu: there is no such device"),
        (["--device", "cuda:256"], "there is no such device"),
        (["--device", "xpu"], "--device xpu: the installed torch has 0 such devices"),
        (["--eval-every", "2"], "--eval-every needs --eval-data"),
        (["--eval-data", "absent.jsonl"], "absent.jsonl: no such file"),
        (["--save-every", "-1"], "--save-every: expected a whole number"),
        (["--optimizer", "sgd"], "--optimizer: expected one of adamw, adamw-bf16, adamw-8bit"),
        (["--stepz", "2"], "--stepz: not an option of `train`"),
    ],
)
def test_bad_options(flags, cause, refusal):
    assert cause in refusal(*flags)


def test_an_unknown_key_in_a_config_file(tmp_path, refusal):
    (tmp_path / "run.yaml").write_text("batch_token: 5\n")
    message = refusal("--config", tmp_path / "run.yaml")
    assert message == "run.yaml: batch_token: unknown option\n  Did you mean batch-tokens?\n"


def test_a_broken_template_is_refused_even_if_no_row_needs_it(tmp_path, refusal):
    (tmp_path / "t.jinja").write_text("ok\n{% for")
    assert refusal("--chat-template", tmp_path / "t.jinja").startswith("t.jinja: line 2")


def test_too_little_disk(tmp_path):
    sizes = {"hidden_size": 600, "intermediate_size": 2000, "num_hidden_layers": 8}
    model = save_tiny_model(FAMILIES["llama"], tmp_path / "model", **sizes)
    job = [
        "train",
        model,
        write_rows(tmp_path / "d.jsonl", random_rows(3)),
        "--out",
        tmp_path / "r",
    ]
    job += ["--ram", f"{smallest_budget(*job) + 20}MiB"]
    result = run_cli(*job, "--disk-size", "1MiB")
    assert result.returncode == 2
    assert "too little disk: this run needs" in result.stderr
    assert "--disk-size allows 1.00 MiB" in result.stderr
    enough = smallest_budget(*job, flag="--disk-size")
    assert run_cli(*job, "--disk-size", f"{enough}MiB").returncode == 0


def test_the_disk_check_counts_kept_and_unfinished_checkpoints_and_the_export(tmp_path, refusal):
    if shutil.disk_usage(tmp_path).free > 2**41:
        pytest.skip("needs a disk with less than 2 TiB free")
    sizes = {"hidden_size": 600, "intermediate_size": 2000, "num_hidden_layers": 4}
    model = save_tiny_model(FAMILIES["llama"], tmp_path / "model", **sizes)
    message = refusal("--keep-checkpoints", 10_000, model=model)
    assert "10001 checkpoints of 2" in message
    assert "for the trained model" in message


def test_nothing_of_the_user_is_overwritten(tiny, token_rows, tmp_path, refusal):
    assert "is in the source model" in refusal("--out", tiny)
    assert "is in the source model" in refusal("--disk", tiny / "scratch")
    assert "the run writes there itself" in refusal("--trace", tmp_path / "run" / "model")
    assert "is in the source model" in refusal("--trace", tiny / "config.json")
    assert "is not a trace" in refusal("--trace", token_rows)
    tiny.rename(tmp_path / "model")
    assert "never overwritten" in refusal("--out", tmp_path, model=tmp_path / "model")


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(403, "GatedRepo", "this model is gated"), (404, "RepoNotFound", "no such model")],
)
def test_a_gated_or_missing_model(status, code, cause, token_rows, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment = os.environ | hub | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        result = run_cli("train", "org/name", token_rows, "--out", tmp_path / "r", env=environment)
        server.shutdown()
    assert result.returncode == 2
    assert result.stderr.startswith("error: org/name: ")
    assert cause in result.stderr


def test_another_torch_version_is_named(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.4.1+cpu'\n")
    script = "import sys, _headrace_launcher; sys.exit(_headrace_launcher.main())"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert result.stderr.startswith("error: Headrace was built for torch 2.11.0, but torch 2.4.1")
