"""Whatever befalls its source, its disk or its export, a run ends with its weights on disk."""

import os
import resource
import shutil
from pathlib import Path

import headrace
import headrace.graph
import pytest
from helpers.graphs import graph_result, make_graph
from helpers.runs import after_step, files_in, meddling, press_ctrl_c
from helpers.support import random_rows, read_rows, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model

STEPS = 4
EXPORT, SAVE = {"phase": "export"}, {"phase": "save"}


class Job:
    """A multimodal model, whose towers the export copies."""

    def __init__(self, folder):
        self.model = save_tiny_model(FAMILIES["gemma3"], folder / "source")
        self.data = write_rows(folder / "rows.jsonl", random_rows(12))
        self.train(folder / "unbroken")
        self.expected = files_in(folder / "unbroken" / "model")

    def train(self, out, model=None, **options):
        usual = {"steps": STEPS, "batch_tokens": 100, "lr": 1e-3, "threads": 1}
        return headrace.train(model or self.model, self.data, out=out, **usual | options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"))


@pytest.fixture
def limit_files():
    """Returns an act after which no write goes past that size, or with None any does."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield (
        lambda size: lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size or usual[0], usual[1]))
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def overwrite(model):
    with (model / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))


@pytest.mark.parametrize("harm", [shutil.rmtree, overwrite])
def test_a_run_outlives_its_source(harm, job, tmp_path):
    source, run = shutil.copytree(job.model, tmp_path / "source"), tmp_path / "run"
    with meddling((after_step(1), lambda: harm(source))):
        job.train(run, source, save_every=STEPS)
    headrace.export(run, out=tmp_path / "export")
    assert files_in(run / "model") == files_in(tmp_path / "export") == job.expected
    assert not list(run.glob(".*"))


@pytest.mark.parametrize("save_every", [None, 0, 3])
@pytest.mark.parametrize("obstacle", ["a failing write", "a folder in the way"])
def test_after_a_failed_export_the_same_command_only_exports(
    obstacle, save_every, job, limit_files, tmp_path, capsys
):
    other = tmp_path / "model" / "other"
    acts = [(EXPORT, limit_files(20_000)), (SAVE, limit_files(None))]
    if "folder" in obstacle:
        acts = [(EXPORT, lambda: other.mkdir(parents=True))]
    with meddling(*acts), pytest.raises(headrace.Error, match=f"Step {STEPS} is saved"):
        job.train(tmp_path, save_every=save_every)
    assert not (tmp_path / "result.json").exists()
    shutil.rmtree(other.parent, ignore_errors=True)
    metrics = (tmp_path / "metrics.jsonl").read_text()
    job.train(tmp_path, save_every=save_every)
    assert f"after step {STEPS}, from" in capsys.readouterr().err
    assert (tmp_path / "metrics.jsonl").read_text() == metrics
    assert files_in(tmp_path / "model") == job.expected


def test_a_written_model_is_kept_if_neither_it_nor_a_checkpoint_can_be_put_in_place(job, tmp_path):
    def obstruct():
        (tmp_path / "model" / "other").mkdir(parents=True)
        (tmp_path / "checkpoints").touch()

    with meddling((EXPORT, obstruct)), pytest.raises(headrace.Error, match="The model is in"):
        job.train(tmp_path, save_every=0)
    assert files_in(tmp_path / ".model.partial") == job.expected


@pytest.mark.parametrize("save_every", [None, 0])
def test_the_disk_space_of_the_model_and_a_checkpoint_is_held_from_the_start(
    save_every, job, tmp_path
):
    held = []

    def measure():
        own = [n for n in Path("/proc/self/fd").iterdir() if n.resolve().parent == tmp_path]
        held.append(sum(512 * n.stat().st_blocks for n in own if n.stat().st_nlink == 0))

    with meddling((after_step(1), measure), (EXPORT, measure)):
        job.train(tmp_path, save_every=save_every)
    model_bytes = sum(map(len, job.expected.values()))
    assert min(held) >= model_bytes * (1 if save_every == 0 else 6) + 2**20


def test_metrics_that_cannot_be_written_wait(job, limit_files, tmp_path, capsys):
    with meddling((after_step(1), limit_files(700)), (EXPORT, limit_files(None))):
        job.train(tmp_path)
    assert capsys.readouterr().err.count("writes its metrics when it can") == 1
    assert [line["step"] for line in read_rows(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4]
    assert files_in(tmp_path / "model") == job.expected


def test_ctrl_c_after_the_last_step_loses_nothing_though_the_run_keeps_no_checkpoints(
    job, tmp_path
):
    with meddling((EXPORT, press_ctrl_c)):
        job.train(tmp_path / "exporting", save_every=0)
    assert files_in(tmp_path / "exporting" / "model") == job.expected

    acts = (after_step(STEPS - 1), lambda: None), ({"phase": "eval"}, press_ctrl_c)
    with meddling(*acts), pytest.raises(KeyboardInterrupt, match=f"step {STEPS} is saved"):
        job.train(tmp_path / "scoring", save_every=0, eval_data=job.data)


@pytest.mark.parametrize("save_every", [0, 3])
def test_a_graphs_run_that_fails_after_its_last_step_takes_none_again(save_every, tmp_path):
    graph, run = make_graph(tmp_path / "graph"), tmp_path / "run"
    options = {"steps": STEPS, "hidden": 8, "threads": 1, "save_every": save_every}
    headrace.graph.train(graph, out=tmp_path / "unbroken", **options)
    kept = [path.name for path in tmp_path.glob("unbroken/checkpoints/*")]
    assert kept == (["step-00000003"] if save_every else [])

    obstruct = ({"phase": "predict"}, lambda: (run / "model" / "other").mkdir(parents=True))
    with meddling(obstruct), pytest.raises(headrace.Error, match="put this folder in place"):
        headrace.graph.train(graph, out=run, **options)
    shutil.rmtree(run / "model")
    metrics = (run / "metrics.jsonl").read_text()
    headrace.graph.train(graph, out=run, **options)
    assert (run / "metrics.jsonl").read_text() == metrics
    assert graph_result(run) == graph_result(tmp_path / "unbroken")
