"""The frame of scripts/gpu-check, with parts that stand for real ones."""

import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers.support import ROOT, wait_until


@pytest.fixture
def runner_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    module = importlib.import_module("gpu_check.runner")
    return lambda seconds=60: module.Runner(tmp_path, ["one", "two", "three"], seconds)


def shell(line):
    return lambda runner: runner.run("sh", "-c", line)


def headings(folder):
    lines = (folder / "report.md").read_text().splitlines()
    return [line[3:].split(" (")[0] for line in lines if line.startswith("## ")]


def has_ended(pid):
    status = Path(f"/proc/{pid}/status")
    for _ in range(1000):
        try:
            if "zombie" in status.read_text():
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def test_a_failure_stops_no_other_check_and_one_report_has_all(runner_of, tmp_path):
    def mixed(runner):
        runner.check("bad", lambda: shell("echo figure; echo cause >&2; exit 3")(runner))
        runner.check("broken", lambda: 1 / 0)
        runner.check("good", lambda: "fine")

    runner = runner_of()
    assert not runner.part("one", mixed)
    assert runner.part("two", shell("echo second"))
    assert headings(tmp_path) == ["one: FAILED", "two: passed", "three: not run"]
    assert runner_of().part("three", shell("echo third"))
    report = (tmp_path / "report.md").read_text()
    for text in ("status 3", "figure", "cause", "ZeroDivisionError", "fine", "second", "third"):
        assert text in report
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.txt", "report.md"]


def test_all_parts_share_one_deadline_and_leave_no_process(runner_of, tmp_path):
    runner, pid = runner_of(2), tmp_path / "pid"
    assert not runner.part("one", shell("sleep 100"), most_seconds=0.2)
    assert not runner.part("two", shell(f"sleep 100 & echo $! > {pid}; echo so far; wait"))
    assert not runner.part("three", shell("true"), least_seconds=0.5)
    assert runner.left_over == ["three"]
    expected = ["one: FAILED", "two: FAILED", "three: not run, as no time was left"]
    assert headings(tmp_path) == expected
    assert "time was up\n\n```\nso far" in (tmp_path / "report.md").read_text()
    assert has_ended(int(pid.read_text()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_check_that_is_killed_leaves_its_report_and_frees_the_card(number, tmp_path):
    pid = tmp_path / "pid"
    script = (
        "import pathlib, signal\n"
        "from gpu_check.runner import Runner\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"runner = Runner(pathlib.Path('{tmp_path}'), ['one', 'two'], 60)\n"
        "runner.part('one', lambda runner: 'done')\n"
        f"runner.part('two', lambda r: r.run('sh', '-c', 'sleep 99 & echo $! > {pid}; wait'), 0, 2)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts")}
    words = [sys.executable, "-c", script]
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE) as check:
        wait_until(lambda: pid.exists() and pid.read_text(), check)
        check.send_signal(number)
    assert headings(tmp_path) == ["one: passed", "two: cut off"]
    assert has_ended(int(pid.read_text()))


def test_kernels_that_overlap_count_once_and_gaps_do_not(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    covered = importlib.import_module("gpu_sides").covered
    assert covered([(20, 21), (0, 10), (2, 4), (8, 12)]) == 13
    assert covered([]) == 0
