"""What a run shows and leaves behind."""

import json
import os
import pty
import subprocess
import sys

import headrace
import pytest
from helpers.support import command, random_rows, read_rows, run_cli, write_rows


def losses(run):
    return [line["loss"] for line in read_rows(run / "metrics.jsonl")]


def test_a_run_writes_metrics_a_plan_and_a_trace(tiny, token_rows, tmp_path):
    source = {path: path.read_bytes() for path in tiny.iterdir()}
    run, trace = tmp_path / "run", tmp_path / "trace.json"
    flags = ["--epochs", 2, "--batch-tokens", 150, "--trace", trace, "--json"]
    result = run_cli("train", tiny, token_rows, "--out", run, *flags)
    summary, metrics = json.loads(result.stdout), read_rows(run / "metrics.jsonl")

    assert [line["step"] for line in metrics] == list(range(1, summary["steps"] + 1))
    fixed = {"loss", "grad_norm", "learning_rate", "seconds", "wait_seconds", "peak_ram_bytes"}
    assert all(fixed < line.keys() and line["tokens"] <= 150 for line in metrics)
    tokens = sum(len(row["input_ids"]) for row in read_rows(token_rows))
    assert sum(line["tokens"] for line in metrics) == summary["tokens"] == 2 * tokens
    assert json.loads((run / "plan.json").read_text())["ram_bytes"] > summary["peak_ram_bytes"]
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"forward layer 1 mlp", "backward layer 0 attention", "model.norm.weight source"} < names
    assert "in RAM" in result.stderr
    assert {path: path.read_bytes() for path in tiny.iterdir()} == source


def test_the_order_depends_on_the_seed_alone(tiny, token_rows, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        headrace.train(tiny, token_rows, out=tmp_path / name, batch_tokens=80, seed=seed)
    assert losses(tmp_path / "a") == losses(tmp_path / "b") != losses(tmp_path / "c")


def test_flags_win_over_the_config_file(tiny, token_rows, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(f"out: {tmp_path}/run\nsteps: 5\nlr: 1e-3\nschedule: constant\n")
    assert run_cli("train", tiny, token_rows, "--config", config, "--steps", 2).returncode == 0
    metrics = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert [line["learning_rate"] for line in metrics] == [1e-3, 1e-3]


def test_a_terminal_gets_a_progress_bar(tiny, token_rows, tmp_path):
    master, slave = pty.openpty()
    arguments = command("train", tiny, token_rows, "--out", tmp_path / "run", "--steps", 100)
    shown = b""
    with subprocess.Popen(arguments, stderr=slave, env=os.environ | {"TERM": "xterm"}):
        os.close(slave)
        with pytest.raises(OSError, match="Input/output error"):  # noqa: PT012  (the end of a pty)
            while True:
                shown += os.read(master, 65536)
    os.close(master)
    for part in ["━", "/100", "loss", "tokens/s", "left", "MiB"]:
        assert part in shown.decode()


def test_the_product_imports_neither_torch_nor_the_references(tiny, token_rows, tmp_path):
    script = (
        "import headrace, sys; headrace.train(*sys.argv[1:3], out=sys.argv[3]);"
        "print([name for name in ('torch', 'transformers', 'trl') if name in sys.modules])"
    )
    arguments = [sys.executable, "-c", script, tiny, token_rows, tmp_path / "run"]
    assert subprocess.run(arguments, capture_output=True, text=True).stdout == "[]\n"


def test_data_marks_the_trained_tokens_and_counts_what_it_cuts(tiny, tmp_path):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, -100, 8]},
    ]
    result = run_cli("data", tiny, write_rows(tmp_path / "d.jsonl", rows), "--max-length", 3)
    assert " 5 6 ⟦ 7 ⟧" in result.stdout
    assert "d.jsonl:1: row cut to 3 tokens" in result.stderr
    assert "d.jsonl:2: row dropped" in result.stderr


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", " \n\n")).rstrip().encode(),
        lambda text: text.replace("]", ".0]").encode(),
    ],
    ids=["windows", "utf-16", "carriage returns", "blank lines", "decimal points"],
)
def test_files_as_editors_save_them_give_the_same_rows(save, tiny, tmp_path):
    rows = random_rows(3)
    data = write_rows(tmp_path / "d.jsonl", rows)
    data.write_bytes(save(data.read_text()))
    printed = run_cli("data", tiny, data, "--json").stdout
    assert [json.loads(line) for line in printed.splitlines()] == rows
