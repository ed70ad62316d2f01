"""A run that is stopped, killed or damaged goes on to the bits of an unbroken one."""

import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import headrace
import pytest
from helpers import reference
from helpers.support import (
    call_cli,
    call_json,
    command,
    edit_json,
    random_rows,
    read_rows,
    result_of,
    run_cli,
    run_json,
    running,
    smallest_budget,
    steps_done,
    wait_until,
    write_rows,
)
from helpers.tiny_models import FAMILIES, save_tiny_model

STEPS = 12


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Several epochs, with evaluations. The smallest budget puts most of it on disk."""
    folder = tmp_path_factory.mktemp("job")
    sizes = {"hidden_size": 120, "intermediate_size": 300, "num_hidden_layers": 12}
    model = save_tiny_model(FAMILIES["llama"], folder / "model", **sizes)
    data = write_rows(folder / "data.jsonl", random_rows(14))
    held_out = write_rows(folder / "held.jsonl", random_rows(5, seed=1))
    recipe = ["--steps", STEPS, "--batch-tokens", 128, "--lr", 1e-3, "--warmup", 2]
    return ["train", model, data, "--eval-data", held_out, "--eval-every", 3, *recipe]


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    call_json(*job, "--out", run, "--save-every", 5)
    return run


@pytest.fixture(scope="module")
def tight(job, tmp_path_factory):
    return ["--ram", f"{smallest_budget(*job, '--out', tmp_path_factory.mktemp('none'))}MiB"]


@pytest.fixture
def broken(finished, tmp_path):
    """As a kill just before the export leaves it: with checkpoints of steps 5 and 10."""
    ignore = shutil.ignore_patterns("model", "result.json")
    return shutil.copytree(finished, tmp_path / "run", ignore=ignore)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_kills_at_random_moments_resume_to_the_same_bits(job, finished, tight, tmp_path, request):
    run, scratch = tmp_path / "run", tmp_path / "scratch"
    words = [*job, "--out", run, "--disk", scratch, "--save-every", 2]

    def is_saving():
        return any((run / "checkpoints").glob(".*"))

    start = time.monotonic()
    run_json(*words, *tight)
    seconds = time.monotonic() - start
    assert json.loads((run / "plan.json").read_text())["disk_bytes"] > 0
    draw, kills, during_saves = random.Random(0), 0, 0
    # A save may end between the sight of it and the kill.
    while kills < request.config.getoption("--kills") or not during_saves:
        shutil.rmtree(run)
        with running(*words, *tight) as process:
            if kills % 3 == 0:
                step = draw.randrange(STEPS - 3)
                wait_until(lambda: steps_done(run) > step and is_saving(), process)  # noqa: B023
            else:
                time.sleep(draw.uniform(0, seconds))
        if process.returncode != -signal.SIGKILL:
            assert process.returncode == 0
            continue
        kills, during_saves = kills + 1, during_saves + is_saving()
        assert names_in(scratch) == []
        if draw.random() < 0.5:
            run_json(*words, *tight)
        else:
            call_json(*words)
        assert result_of(run) == result_of(finished)
        assert names_in(run) == names_in(finished)
        assert not is_saving()
    print(f"{kills} kills, {during_saves} of them during saves")


def test_a_resume_removes_the_files_that_kills_left_unfinished(job, finished, broken):
    """A limit on the size of files kills each writer after two bytes."""
    program = (
        "import pathlib, resource, signal, sys; from headrace.files import write_whole;"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2, 2));"
        "write_whole(pathlib.Path(sys.argv[1]), 'text')"
    )
    before = names_in(broken)
    for name in ("data.json", "samples.jsonl"):
        writer = subprocess.run([sys.executable, "-c", program, broken / name], check=False)
        assert writer.returncode == -signal.SIGXFSZ
    assert len(names_in(broken)) == len(before) + 2
    (broken / ".ranks-1f.partial").touch()
    call_json(*job, "--out", broken)
    assert names_in(broken) == names_in(finished)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_saves_the_last_step_and_stops(number, job, finished, tight, tmp_path):
    with running(*job, "--out", tmp_path, *tight) as process:
        wait_until(lambda: steps_done(tmp_path) >= 2, process)
        process.send_signal(signal.SIGSTOP)
        second = call_cli(*job, "--out", tmp_path)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        said = process.communicate()[1]
    assert second.returncode == 2
    assert "another process is training" in second.stderr
    assert process.returncode == 130
    (saved,) = names_in(tmp_path / "checkpoints")
    step = int(saved.removeprefix("step-"))
    assert steps_done(tmp_path) <= step < STEPS
    assert f"step {step} is saved, and the same command goes on" in said
    assert "queueing" in said
    assert f"after step {step}, from" in run_cli(*job, "--out", tmp_path, "--threads", 1).stderr
    assert result_of(tmp_path) == result_of(finished)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=["Ctrl-C", "SIGHUP"])
def test_a_signal_saves_though_the_log_is_gone(number, tiny, token_rows, tmp_path):
    run = tmp_path / "run"
    with running("train", tiny, token_rows, "--out", run, "--steps", 10**6) as process:
        wait_until(lambda: steps_done(run) >= 2, process)
        process.stderr.close()
        process.send_signal(number)
        assert process.wait() == 130
    assert len(names_in(run / "checkpoints")) == 1


def test_a_log_that_cannot_be_written_stops_nothing(tiny, token_rows, tmp_path):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        subprocess.run(
            command("train", tiny, token_rows, "--out", tmp_path / "run"), stderr=full, check=True
        )
    assert (tmp_path / "run" / "model").is_dir()


def test_a_diverged_run_keeps_its_last_good_checkpoint(tiny, token_rows, tmp_path):
    recipe = {"steps": 99, "lr": 10, "weight_decay": 100, "schedule": "constant"}
    run = tmp_path / "run"
    with pytest.raises(headrace.Error, match="not finite"):
        headrace.train(tiny, token_rows, out=run, save_every=1, keep_checkpoints=1, **recipe)
    last_good = max(
        line["step"] for line in read_rows(run / "metrics.jsonl") if "skipped" not in line
    )
    assert names_in(run / "checkpoints") == [f"step-{last_good:08}"]


def test_a_resume_keeps_as_many_checkpoints_as_before(tiny, token_rows, tmp_path):
    run = tmp_path / "run"
    headrace.train(tiny, token_rows, out=run, steps=5, save_every=1, keep_checkpoints=4)
    shutil.rmtree(run / "model")
    headrace.train(tiny, token_rows, out=run, steps=5)
    assert len(names_in(run / "checkpoints")) == 4


def test_a_checkpoint_that_cannot_be_opened_is_not_taken_for_damaged(job, broken):
    tensors = broken / "checkpoints" / "step-00000010" / "tensors.bin"
    tensors.unlink()
    tensors.symlink_to(tensors.name)  # Unlike a permission, a loop stops root too.
    refusal = call_cli(*job, "--out", broken)
    assert refusal.returncode == 2
    assert "damaged" not in refusal.stderr
    assert len(names_in(broken / "checkpoints")) == 2


def test_an_export_stays_clear_of_checkpoints_and_the_current_folder(broken, tmp_path, monkeypatch):
    with pytest.raises(headrace.InputError, match="the run writes there itself"):
        headrace.export(broken, out=broken / "checkpoints" / "step-00000099")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(headrace.InputError, match="current folder"):
        headrace.export(broken, out=".")


def test_a_finished_run_is_not_trained_again(job, finished):
    before = result_of(finished), (finished / "metrics.jsonl").read_text()
    assert call_json(*job, "--out", finished)["steps"] == STEPS
    refusal = call_cli(*job, "--out", finished, "--lr", 0.5)
    assert refusal.returncode == 2
    assert "--lr was 0.001, but is now 0.5" in refusal.stderr
    assert (result_of(finished), (finished / "metrics.jsonl").read_text()) == before


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--lr", 0.002], "--lr was 0.001, but is now 0.002."),
        (["--batch-tokens", 200], "--batch-tokens was 128, but is now 200."),
        (["--optimizer", "adamw-8bit"], "--optimizer was adamw, but is now adamw-8bit."),
        (["--precision", "fp32"], "--precision was bf16, but is now fp32."),
        (["--seed", 1], "--seed was 0, but is now 1."),
        (["--steps", 20, "--clip", 2], "gave 12 steps, but now gives 20."),
        (["--max-length", 20], "--max-length or its chat template has changed"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_changed_option_is_named(flags, named, job, broken):
    refusal = call_cli(*job, "--out", broken, *flags)
    assert refusal.returncode == 2
    assert named in refusal.stderr
    assert (steps_done(broken), len(names_in(broken / "checkpoints"))) == (STEPS, 2)


def flip_bit(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_changed_contents_are_named_and_moved_files_are_not(job, finished, broken, tmp_path):
    model = shutil.copytree(job[1], tmp_path / "moved")
    rows = random_rows(14)
    data = write_rows(tmp_path / "moved.jsonl", rows[::-1])
    words = ["train", model, data, *job[3:], "--out", broken]
    assert "The data file" in call_cli(*words).stderr
    write_rows(data, rows)
    flip_bit(model / "model.safetensors", -4)
    assert "The model's weights are not the ones" in call_cli(*words).stderr
    flip_bit(model / "model.safetensors", -4)
    edit_json(model / "config.json", rms_norm_eps=0.01)
    assert "rms_norm_eps was 1e-06, but is now 0.01" in call_cli(*words).stderr
    edit_json(model / "config.json", rms_norm_eps=1e-6)
    call_json(*words)
    assert result_of(broken) == result_of(finished)


DAMAGE = {
    "flipped tensor": lambda folder: flip_bit(folder / "tensors.bin", 9_000_000),
    "short tensors": lambda folder: (folder / "tensors.bin").write_bytes(b"x" * 4096),
    "no tensors": lambda folder: (folder / "tensors.bin").unlink(),
    "flipped manifest": lambda folder: flip_bit(folder / "checkpoint.json", 900),
    "empty manifest": lambda folder: (folder / "checkpoint.json").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, job, finished, broken, tmp_path):
    DAMAGE[damage](broken / "checkpoints" / "step-00000010")
    exported = headrace.export(broken, out=tmp_path / "export")
    assert (exported["step"], len(exported["warnings"])) == (5, 1)
    said = call_cli(*job, "--out", broken).stderr
    assert "step-00000010" in said
    assert "after step 5, from" in said
    assert result_of(broken) == result_of(finished)


def test_with_every_checkpoint_damaged_nothing_is_removed(job, broken):
    for folder in (broken / "checkpoints").iterdir():
        DAMAGE["flipped tensor"](folder)
    refusal = call_cli(*job, "--out", broken)
    assert refusal.returncode == 2
    assert "To start again from step 1, remove" in refusal.stderr
    assert (steps_done(broken), len(names_in(broken / "checkpoints"))) == (STEPS, 2)


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(job, finished, broken):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * 2**20, 8 * 2**20))

    stopped = run_cli(
        *job, "--out", broken, "--save-every", 1, "--retries", 3, preexec_fn=limit_files
    )
    assert stopped.returncode == 1
    assert "tensors.bin: cannot reserve" in stopped.stderr
    assert "Restart" not in stopped.stderr
    assert names_in(broken / "checkpoints") == ["step-00000005", "step-00000010"]
    call_json(*job, "--out", broken)
    assert result_of(broken) == result_of(finished)


def test_the_last_checkpoints_are_kept_and_each_exports_its_own_weights(tiny, token_rows, tmp_path):
    recipe = {"batch_tokens": 100, "lr": 1e-2, "schedule": "constant"}
    run = tmp_path / "run"
    headrace.train(tiny, token_rows, out=run, steps=5, save_every=1, keep_checkpoints=3, **recipe)
    headrace.train(tiny, token_rows, out=tmp_path / "short", steps=3, **recipe)
    assert names_in(run / "checkpoints") == [f"step-0000000{step}" for step in (3, 4, 5)]
    shutil.rmtree(tiny)
    for step, model in ((3, tmp_path / "short" / "model"), (None, run / "model")):
        out = tmp_path / f"export{step}"
        headrace.export(run, out=out, step=step)
        assert names_in(out) == names_in(model)
        assert all(
            (out / name).read_bytes() == (model / name).read_bytes() for name in names_in(out)
        )
    with pytest.raises(headrace.InputError, match="There are: step-00000005, step-00000004"):
        headrace.export(run, out=tmp_path / "none", step=1)
    with pytest.raises(headrace.InputError, match="never overwritten"):
        headrace.export(run, out=tmp_path / "export3")


def test_export_works_beside_a_run_that_keeps_replacing_its_checkpoint(tiny, token_rows, tmp_path):
    run = tmp_path / "run"
    flags = ["--steps", 10**5, "--save-every", 3, "--keep-checkpoints", 1]
    with running("train", tiny, token_rows, "--out", run, *flags) as process:
        wait_until(lambda: any((run / "checkpoints").glob("step-*")), process)
        steps = [headrace.export(run, out=tmp_path / str(i))["step"] for i in range(30)]
        assert process.poll() is None
    assert steps == sorted(steps)
    reference.load(tmp_path / "29")
