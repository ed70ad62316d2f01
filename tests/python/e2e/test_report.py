"""`headrace report`: the page is parsed as HTML, and the event files are read by TensorBoard."""

import json
import math
import os
import resource
import subprocess
import sys
from contextlib import closing
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import headrace
import pytest
from headrace.cli import main
from headrace.report.tensorboard import TensorBoardLog
from helpers.support import edit_json, read_rows, run_cli, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MARKUP = "</script></style></svg><img src=x onerror=\"alert('1')\"><!-- &amp; {{ 7 * 7 }}"
HOSTILE, SHOWN = MARKUP + "\x1b\x00\ud800", MARKUP + r"\x1b\x00\ud800"


class Page(HTMLParser):
    """Fails on any tag that is not closed in order."""

    def __init__(self, path):
        super().__init__()
        self._tree = TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self._tree.close()
        self.text = words(self.root.find("body"))
        self.charts = {words(f.find("h3")): f for f in self.root.iter("figure")}
        self.rows = [[words(cell) for cell in row] for row in self.root.iter("tr")]

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag in ("meta", "br"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, text):
        self._tree.data(text)

    def drawn(self, chart, kind):
        return self.charts[chart].findall(f".//svg//*[@class='{kind}']")


def words(element):
    return " ".join("".join(element.itertext()).split())


def step(number, **changes):
    usual = {"loss": 2.0, "grad_norm": 1.0, "learning_rate": 1e-5, "tokens": 100, "seconds": 1.0}
    return {"step": number, "wait_seconds": 0.1, "peak_ram_bytes": 2**20} | usual | changes


def write_steps(run, rows):
    run.mkdir(exist_ok=True)
    write_rows(run / "metrics.jsonl", rows)
    return run


def write_scores(path, **changes):
    usual = {"model": "base", "adapter": None, "data": ["test.jsonl"], "examples": 9, "metrics": {}}
    path.write_text(json.dumps({"version": 1} | usual | changes))


def scalars(folder, tag):
    events = EventAccumulator(str(folder)).Reload().Scalars(tag)
    return [(event.step, event.value) for event in events]


@pytest.fixture
def report(capsys):
    def run(folder, *flags):
        capsys.readouterr()
        assert main(["report", str(folder), "--json", *map(str, flags)]) == 0
        figures = json.loads(capsys.readouterr().out)
        return figures, Page(folder / figures["path"])

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(["report", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    return run


def test_a_real_run_is_shown_finished_killed_and_before_its_first_step(
    tiny, token_rows, tmp_path, report
):
    run = tmp_path / "run"
    options = {"steps": 6, "batch_tokens": 128, "eval_every": 3, "save_every": 2}
    summary = headrace.train(tiny, token_rows, out=run, eval_data=token_rows, **options)
    figures, page = report(run, "--tensorboard")
    for key in ("steps", "loss", "eval_loss", "eval_loss_before", "tokens", "tokens_per_second"):
        assert figures[key] == summary[key]
    assert figures["finished"]
    assert {"Loss", "Learning rate", "Tokens a second", "RAM"} <= set(page.charts)
    assert "Rewards" not in page.charts
    assert len(page.drawn("Loss", "scores orange")) == 3
    assert len(page.drawn("RAM", "rule ink") + page.drawn("RAM", "rule red")) == 2
    losses = [(row["step"], pytest.approx(row["loss"])) for row in read_rows(run / "metrics.jsonl")]
    assert scalars(run / "tensorboard", "train/loss") == losses
    assert [number for number, _ in scalars(run / "tensorboard", "eval/loss")] == [0, 3, 6]

    (run / "result.json").unlink()
    os.truncate(run / "metrics.jsonl", (run / "metrics.jsonl").stat().st_size - 20)
    edit_json(run / "plan.json", steps_done=2, trained_parameters=1234, warnings=[HOSTILE])
    figures, page = report(run)
    assert (figures["finished"], figures["eval_loss_before"]) == (
        False,
        summary["eval_loss_before"],
    )
    for text in ("step 5 of 6", "after step 2,", "1,234 of", "--batch-tokens 128", SHOWN):
        assert text in page.text
    assert "Left out" not in page.text

    (run / "metrics.jsonl").unlink()
    assert "No step has finished yet" in report(run, "--tensorboard")[1].text


def test_users_text_stays_text_and_nothing_is_loaded(tmp_path, report):
    run = tmp_path / '<b title="x">\udcff'
    write_steps(run, [step(1, warnings=[{"signal": "<i>", "text": HOSTILE}])])
    counts = {"version": 1, "examples": 1, "tokens": 2, "labels": 1}
    samples = [[["asked " + HOSTILE, False], [HOSTILE, True]]]
    data = {"files": [HOSTILE], "warnings": [HOSTILE], "samples": samples}
    (run / "data.json").write_text(json.dumps(counts | data))
    write_scores(
        run / "eval<u>.json",
        **dict.fromkeys(("model", "adapter"), HOSTILE),
        data=[HOSTILE],
        metrics={HOSTILE: 1},
        samples=[dict.fromkeys(("prompt", "reference", "output"), HOSTILE)],
    )
    _, page = report(run)
    assert page.text.count(SHOWN) == 12
    assert [mark.text for mark in page.root.iter("mark")] == ["trained", SHOWN]
    assert words(page.root.find(".//h1")) == r'<b title="x">\udcff'
    assert "eval<u>.json" in page.text
    for element in page.root.iter():
        assert element.tag not in ("script", "img", "link", "u")
        assert not {"src", "onerror"} & set(element.attrib)
        assert element.get("href", "#").startswith("#")
    policy = page.root.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith("default-src 'none'; style-src 'unsafe-inline';")


def test_a_long_run_gives_a_small_page_that_keeps_its_spike(tmp_path, report):
    warnings = [{"signal": "loss", "text": "high"}]
    rows = [step(n, skipped=True, warnings=warnings) for n in range(1, 20_001)]
    rows[14_999]["loss"] = 6.0
    figures, page = report(write_steps(tmp_path, rows))
    assert figures["skipped_steps"] == figures["warnings"] == 20_000
    assert page.text.count("and 19,960 more") == 2
    assert (tmp_path / "report.html").stat().st_size < 300_000
    band = page.drawn("Loss", "band blue")[0].get("d").strip("Mz").split()
    top, place = min(tuple(map(float, point.split(",")))[::-1] for point in band)
    assert (top, place) == (0, pytest.approx(75, abs=0.3))


@pytest.mark.parametrize("value", [None, 0, -1, 1e-30, 3e38])
@pytest.mark.parametrize("others", [0, 4])
def test_any_value_is_drawn_inside_its_chart(tmp_path, report, value, others):
    odd = dict.fromkeys(("loss", "grad_norm", "learning_rate", "eval_loss"), value)
    rows = [*(step(n + 1) for n in range(others)), step(others + 1, seconds=0, **odd)]
    figures, page = report(write_steps(tmp_path, rows))
    assert figures["loss"] == value
    heights = [float(dot.get("cy").rstrip("%")) for dot in page.root.iter("circle")]
    assert 0 <= min(heights) <= max(heights) <= 100


def test_a_skipped_step_breaks_the_line_and_a_damaged_line_is_named(tmp_path, report):
    write_steps(tmp_path, [step(1), step(2, loss=None, skipped=True), step(3), [], step(4)])
    _, page = report(tmp_path)
    assert page.drawn("Loss", "line blue")[0].get("d").count("M") == 2
    assert [mark.get("x1") for mark in page.drawn("Loss", "mark red")] == ["50.0%"]
    assert "at step 2." in page.text
    assert "no step could be read from line 4" in page.text


def test_time_adds_up_and_peaks_outlast_a_resume(tmp_path, report):
    phases = {"forward_seconds": 0.2, "backward_seconds": 0.4, "eval_seconds": 0.2}
    rows = [step(1, peak_ram_bytes=2**30, peak_disk_bytes=2**31, **phases), step(2, **phases)]
    figures, page = report(write_steps(tmp_path, rows))
    shares = {row[0]: row[1] for row in page.rows if row[1].endswith("%")}
    assert shares == {
        "Forward": "20.0%",
        "Backward": "40.0%",
        "Held-out scoring": "20.0%",
        "Waiting for transfers": "10.0%",
        "Other": "10.0%",
    }
    assert figures["tokens_per_second"] == pytest.approx(125)
    assert figures["peak_ram_bytes"] == 2**30
    assert "Peak: 2.00 GiB" in words(page.charts["Scratch on disk"])


def test_preference_runs_show_their_rewards(tmp_path, report):
    rewards = {"reward_chosen": 1, "reward_rejected": -1, "reward_margin": 2, "reward_accuracy": 1}
    held_out = {f"eval_{key}": value / 2 for key, value in rewards.items()}
    _, page = report(write_steps(tmp_path, [step(1, **rewards), step(2, **rewards, **held_out)]))
    assert "Pairs ranked right50.0%" in page.text
    assert [words(dot) for dot in page.drawn("Rewards", "rings purple")] == ["Step 2: -0.5000"]
    assert {"Reward margin", "Reward accuracy"} <= set(page.charts)


def test_an_undone_round_is_not_the_models_score(tmp_path, report):
    rows = [
        step(1, eval_loss=1.5, gain=0.5, kept=True),
        step(2, eval_loss=3, gain=-1.5, kept=False),
    ]
    figures, page = report(write_steps(tmp_path, rows))
    assert (figures["eval_loss"], figures["kept_rounds"], figures["rounds"]) == (1.5, 1, 2)
    undone = page.drawn("Loss", "rings grey") + page.drawn("Gain of each round", "rings grey")
    assert [words(dot) for dot in undone] == ["Step 2: 3.000", "Step 2: -1.500"]


def test_only_scores_of_the_same_data_are_compared(tmp_path, report):
    write_steps(tmp_path, [step(1)])
    sample = {"prompt": "the question", "reference": "yes", "output": "long " * 10_000}
    write_scores(tmp_path / "eval-a.json", adapter="x", metrics={"bleu": 12.5}, samples=[sample])
    write_scores(tmp_path / "eval-b.json", metrics={"bleu": 10, "exact": 0}, samples=[sample])
    write_scores(tmp_path / "eval-c.json", data=["other.jsonl"], metrics={"bleu": 1})
    write_scores(tmp_path / "eval-later.json", version=2)
    (tmp_path / "eval-rows.json").write_text("[]")
    _, page = report(tmp_path)
    for row in (["bleu", "10.00", "12.50 +2.5"], ["exact", "0", "n/a"], ["bleu", "1.000"]):
        assert row in page.rows
    assert page.text.count("the question") == 1
    assert page.text.count("48,800 characters") == 2
    assert "eval-later.json: this release reads version 1" in page.text
    assert "eval-rows.json:1: expected a JSON object" in page.text


def test_what_is_no_run_is_refused(tmp_path, refusal):
    assert "not a run: no such folder" in refusal(tmp_path / "absent")
    assert "not a run: it has no plan.json and no steps" in refusal(tmp_path)
    (tmp_path / "plan.json").write_text('{"version": 2}')
    assert "reads version 1, not 2" in refusal(tmp_path)
    (tmp_path / "plan.json").write_text('{"holiday": "May"}')
    assert "not written by headrace" in refusal(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_only_a_report_is_replaced_and_only_by_a_whole_one(tmp_path, report, refusal, monkeypatch):
    run, out = write_steps(tmp_path / "run", [step(1)]), tmp_path / "page.html"
    assert "is not a report, so it is kept" in refusal(run, "--out", run / "metrics.jsonl")
    assert read_rows(run / "metrics.jsonl") == [step(1)]
    assert "not a folder that can be written" in refusal(run, "--out", tmp_path / "no" / "a.html")
    assert report(run, "--out", run)[0]["path"] == str(run / "report.html")
    report(run, "--out", out)
    assert "step 2" in report(write_steps(run, [step(1), step(2)]), "--out", out)[1].text

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    before = out.read_bytes()
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The limit would cut it off.
    stopped = run_cli("report", write_steps(run, [step(1)]), "--out", out, preexec_fn=limit_files)
    assert stopped.returncode == 1
    assert stopped.stderr.endswith("page.html: cannot write at byte 1000: File too large\n")
    assert out.read_bytes() == before
    assert sorted(tmp_path.iterdir()) == [out, run]


def test_tensorboard_shows_repeated_steps_once(tmp_path, report):
    folder = tmp_path / "tensorboard"
    for numbers, loss in (([1, 2, 3, 4], 1.0), ([3], 5.0), ([], 9.0)):
        with closing(TensorBoardLog(folder)) as log:
            log.event({"event": "progress", "phase": "load", "fraction": 0.5})
            for number in numbers:
                log.event({"event": "step"} | step(number, loss=loss))
            assert scalars(folder, "train/loss")[-1][1] == min(loss, 5)  # Before it is closed.
    assert scalars(folder, "train/loss") == [(1, 1), (2, 1), (3, 5)]
    report(write_steps(tmp_path, [step(1), step(2, grad_norm=None)]), "--tensorboard")
    assert scalars(folder, "train/tokens_per_second") == [(1, 100), (2, 100)]
    assert math.isnan(scalars(folder, "train/grad_norm")[1][1])


def test_tensorboard_does_not_load_torch(tmp_path):
    code = (
        "import pathlib, sys; from headrace.report.tensorboard import TensorBoardLog;"
        "TensorBoardLog(pathlib.Path()).event({'event': 'eval', 'step': 0, 'eval_loss': 1});"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"False\n"


def test_a_missing_tensorboard_names_the_extra(tmp_path, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    assert "headrace[tensorboard]" in refusal(write_steps(tmp_path, [step(1)]), "--tensorboard")
