"""Retries, the metrics port, the watch and the doctor."""

import json
import os
import re
import signal
import socket
from http.client import HTTPConnection
from pathlib import Path

import headrace
import pytest
from helpers.support import (
    ROOT,
    read_rows,
    result_of,
    run_cli,
    run_json,
    running,
    steps_done,
    wait_until,
)
from prometheus_client.parser import text_string_to_metric_families

STEPS = 400


@pytest.fixture
def job(tiny, token_rows):
    return ["train", tiny, token_rows, "--steps", STEPS, "--batch-tokens", 100, "--save-every", 40]


def child_of(process):
    (child,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return int(child)


def test_retries_go_on_from_the_last_checkpoint_with_longer_pauses(job, tmp_path):
    run = tmp_path / "run"
    with running(*job, "--out", run, "--retries", 2, "--json") as process:
        for step in (100, 250):
            wait_until(lambda: steps_done(run) > step, process)  # noqa: B023
            os.kill(child_of(process), signal.SIGKILL)
        summary, said = process.communicate()
    assert json.loads(summary)["restarts"] == 2
    assert re.findall(r"Restart (\d) of 2 in (\d)", said) == [("1", "1"), ("2", "2")]
    assert said.count("resumed") == 2
    run_json(*job, "--out", tmp_path / "unbroken")
    assert result_of(run) == result_of(tmp_path / "unbroken")


def test_retries_are_used_up(job, tmp_path):
    with running(*job, "--out", tmp_path / "run", "--retries", 1) as process:
        for step in (10, 100):
            wait_until(lambda: steps_done(tmp_path / "run") > step, process)  # noqa: B023
            os.kill(child_of(process), signal.SIGKILL)
        said = process.communicate()[1]
    assert process.returncode == 1
    assert "Gave up" in said


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [(["--ram", "1MiB"], 2, "smallest budget"), (["--lr", 10, "--weight-decay", 100], 1, "finite")],
    ids=["refusal", "divergence"],
)
def test_what_a_retry_cannot_mend_is_not_retried(flags, status, cause, job, tmp_path):
    result = run_cli(*job, "--out", tmp_path / "run", "--retries", 5, *flags)
    assert result.returncode == status
    assert cause in result.stderr
    assert "Restart" not in result.stderr


def test_sigterm_reaches_the_child_and_is_not_retried(job, tmp_path):
    with running(*job, "--out", tmp_path / "run", "--retries", 5) as process:
        wait_until(lambda: steps_done(tmp_path / "run") > 3, process)
        process.terminate()
        said = process.communicate()[1]
    assert process.returncode == 130
    assert "is saved, and the same command goes on" in said


def test_the_metrics_port_serves_what_prometheus_parses(job, tmp_path):
    run = tmp_path / "run"
    with running(*job, "--out", run, "--steps", 10**5, "--metrics-port", 0) as process:
        port = re.search(r"http://127.0.0.1:(\d+)/metrics", process.stderr.readline())[1]
        wait_until(lambda: steps_done(run) > 90, process)
        connection = HTTPConnection("127.0.0.1", int(port))
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["headrace_steps"] == 10**5
    assert values["headrace_step"] >= 90
    assert values["headrace_tokens_total"] > 90 * 50
    assert values["headrace_checkpoint_step"] % 40 == 0
    assert values["headrace_checkpoint_service_seconds"] > 0
    assert 0 < values["headrace_loss"] < 10


def test_a_taken_port_is_refused(tiny, token_rows, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(headrace.InputError, match=f"cannot serve on 127.0.0.1:{port}"):
            headrace.train(tiny, token_rows, out=tmp_path / "run", metrics_port=port)


@pytest.fixture
def fake_gpu():
    folder = ROOT / "build" / "dev" / "tests" / "cpp" / "fake_nvml"
    if not folder.is_dir():
        pytest.skip("needs the C++ tests' build, which `make test` makes")
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def test_the_watch_reports_xid_and_ecc_errors(job, fake_gpu, tmp_path):
    flags = ["--out", tmp_path / "run", "--steps", 5, "--device", "simulated"]
    said = run_cli(*job, *flags, env=fake_gpu).stderr
    assert "step 3: GPU 0 reported XID 79: it has fallen off the bus" in said
    assert "step 3: GPU 0 had 2 new uncorrected ECC errors" in said
    lines = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert [len(line.get("warnings", [])) for line in lines] == [0, 0, 2, 0, 0]


def test_the_doctor_names_what_holds_a_machine_back(fake_gpu, tiny, tmp_path):
    slowed = fake_gpu | {"HEADRACE_KERNELS": "portable", "XDG_CACHE_HOME": str(tmp_path)}
    report = run_json("doctor", "--threads", os.cpu_count() + 1, env=slowed)
    assert [device["model"] for device in report["devices"]][1:] == ["Fake Card"]
    assert {(kernel["device"], kernel["status"]) for kernel in report["kernels"]} == {("cpu", "ok")}
    causes = " ".join(finding["cause"] for finding in report["findings"])
    assert "threads run on" in causes
    assert "1 uncorrected ECC" in causes

    (tmp_path / "doctor.json").write_text(json.dumps(report))
    plan = headrace.plan(tiny, hardware=tmp_path / "doctor.json")
    assert plan["hardware"]["name"] == report["hardware"]["name"]
