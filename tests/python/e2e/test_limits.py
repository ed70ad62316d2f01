"""Commands under `ulimit` and a small --ram, and a server and a router that have no key."""

import json
import re
import resource
import socket
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest
from headrace.options.training import TrainOptions
from headrace.signals import StopRequests
from headrace.training.events import RunEvents
from helpers.serving import Server
from helpers.support import random_rows, run_cli, running, smallest_budget, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model, with_tokenizer

GIB = 2**30
TEXT, ASKED = "/v1/completions", {"prompt": [5], "max_tokens": 2}
PAGE = "https://chat.example"


def limited(**sizes):
    def limit():
        for name, size in sizes.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (size, size))

    return {"preexec_fn": limit}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(FAMILIES["llama"], tmp_path_factory.mktemp("model"))
    with_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def fronts(model):
    """A server and its router, with little address space, memory and few descriptors."""
    flags = ["--port", 0, "--json", "--allow-origin", PAGE, "--allow-host", "proxy.example"]
    limits = limited(AS=3 * GIB, NOFILE=128)
    with running("serve", model, "--threads", 1, *flags, **limits) as process:
        server = Server(process)
        words = ["route", "--worker", server.url, *flags]
        budget = smallest_budget(*words)
        with running(*words, "--ram", f"{budget}MiB", **limits) as process:
            router = Server(process)
            router.plan = {"ram_limit_bytes": budget * 2**20}
            yield server, router


def test_foreign_pages_are_refused_and_named_ones_get_cors(fronts):
    for front in fronts:
        for headers, status in (
            ({}, 200),
            ({"Host": "LOCALHOST.:80", "Origin": "http://localhost:5173"}, 200),
            ({"Host": "[::1]:8000"}, 200),
            ({"Host": "proxy.example", "Origin": "https://proxy.example"}, 200),
            ({"Host": "other.example"}, 403),
            ({"Host": "127.0.0.1.other.example"}, 403),
            ({"Host": "other.example", "Origin": PAGE}, 403),
            ({"Origin": "http://other.example", "Content-Type": "text/plain"}, 403),
            ({"Origin": f"{PAGE}.other.example"}, 403),
            ({"Origin": "http://notlocalhost"}, 403),
            ({"Origin": "null"}, 403),
        ):
            response = front.ask(TEXT, ASKED, **headers)
            assert response.status == status, headers
            assert "Access-Control-Allow-Origin" not in response.headers
        for body, status in ((ASKED | {"stream": True}, 200), (b"{", 400)):
            response = front.ask(TEXT, body, Origin=PAGE)
            assert response.status == status
            assert response.headers["Access-Control-Allow-Origin"] == PAGE
        assert front.preflight(TEXT, PAGE).status == 200
        assert front.preflight(TEXT, "http://other.example").status == 403


def test_stalled_clients_lock_nobody_out_and_stay_within_the_budget(fronts):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4000001\r\n\r\n"
    for front in fronts:
        address = ("127.0.0.1", int(front.url.rpartition(":")[2]))
        with ExitStack() as stack:
            for data in [b""] * 300 + [head + b" " * 4_000_000] * 30:
                stack.enter_context(socket.create_connection(address)).sendall(data)
            assert front.ask(TEXT, ASKED).status == 200
        status = Path(f"/proc/{front.process.pid}/status").read_text()
        peak_bytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
        assert peak_bytes < front.plan["ram_limit_bytes"] < 3 * GIB


def test_training_follows_an_rlimit_and_a_refusal_names_it(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(4))
    run, limits = tmp_path / "run", limited(DATA=GIB)
    words = ["train", model, rows, "--steps", 1, "--out", run, "--threads", 1, "--ram", "8GiB"]
    result = run_cli(*words, **limits)
    assert result.returncode == 0, result.stderr
    assert json.loads((run / "plan.json").read_text())["ram_limit_bytes"] < GIB
    assert "that `ulimit -d` leaves" in result.stderr

    refused = run_cli("serve", model, "--port", 0, "--request-ram", "2GiB", **limits)
    assert refused.returncode == 2
    assert re.search(r"works is --ram \d+MiB.\n  Raise `ulimit -d` first", refused.stderr)

    for words in (["data", model, rows], ["report", run], ["doctor"]):
        assert smallest_budget(*words) > 20
    assert not (run / "report.html").exists()


def test_a_log_that_cannot_be_written_stops_with_one_warning_and_the_run_goes_on(tmp_path):
    (tmp_path / "tensorboard").touch()
    report = Mock()
    with RunEvents(TrainOptions(tensorboard=True), tmp_path, report, StopRequests()) as events:
        assert [events.hear({"event": "step", "step": step}) for step in (1, 2)] == [False, False]
    report.line.assert_called_once_with("warning", "--tensorboard has stopped: File exists")
    assert report.event.call_count == 2
