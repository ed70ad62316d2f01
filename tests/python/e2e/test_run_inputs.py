"""A run records what it depends on, chooses what its data needs, and resumes with both."""

import json
import os
import shutil
import time
from datetime import datetime

import headrace
import pytest
from helpers.runs import files_in, train_and_stop
from helpers.support import edit_json, write_rows
from helpers.talkers import template_of
from helpers.tiny_models import BPE_VOCABULARY, CHATML, FAMILIES, save_tiny_model, with_bpe
from xxhash import xxh3_64_hexdigest

RECIPE = {"steps": 4, "batch_tokens": 100, "lr": 1e-3, "threads": 1}
DATED = "Today is {{ strftime_now('%s') }}.\n" + CHATML


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A base model: its template's turns end with a token that it does not stop at."""
    folder = tmp_path_factory.mktemp("job")
    model = save_tiny_model(FAMILIES["llama"], folder / "model", vocab_size=BPE_VOCABULARY)
    with_bpe(model)
    rows = [{"prompt": f"Wheel {n}?", "completion": "It turns."} for n in range(6)]
    return model, write_rows(folder / "rows.jsonl", rows)


@pytest.fixture
def travel(monkeypatch):
    """To zones that are a day apart."""

    def go(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    go("XXX+12")
    yield lambda: go("XXX-12")
    monkeypatch.undo()
    time.tzset()


def dated(folder, form):
    (path := folder / "dated.jinja").write_text(DATED.replace("%s", form))
    return path


def drop_inputs(run):
    """As the checkpoints of earlier releases are."""
    [path] = run.glob("checkpoints/*/checkpoint.json")
    manifest = json.loads(path.read_text())
    del manifest["recipe"]["inputs"]
    path.write_text(json.dumps(manifest))
    path.with_suffix(".sum").write_text(xxh3_64_hexdigest(path.read_bytes()))


def test_a_run_resumes_with_the_date_that_it_began_with(job, travel, tmp_path):
    options = RECIPE | {"chat_template": dated(tmp_path, "%d %b %Y")}
    headrace.train(*job, out=tmp_path / "unbroken", **options)
    train_and_stop(*job, out=tmp_path / "run", **options)
    travel()
    summary = headrace.train(*job, out=tmp_path / "run", **options)
    assert headrace.train(*job, out=tmp_path / "run", **options) == summary
    headrace.train(*job, out=tmp_path / "later", **options)
    unbroken, resumed, later = (
        files_in(tmp_path / n / "model") for n in ("unbroken", "run", "later")
    )
    assert unbroken == resumed != later


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_the_day_of_a_run_that_recorded_none_is_read_from_its_samples(name, job, travel, tmp_path):
    form = "%d %b %Y" if name == "llama3_2" else "%Y-%m-%d"
    assert f'strftime_now("{form}")' in template_of(name)
    options, day = RECIPE | {"chat_template": dated(tmp_path, form)}, datetime.now().date()
    train_and_stop(*job, out=(run := tmp_path / "run"), **options)
    drop_inputs(run)
    travel()
    copied = time.time() + 40 * 86400
    os.utime(run / "data.json", (copied, copied))
    headrace.train(*job, out=run, **options)
    recipe = json.loads((run / "result.json").read_text())["recipe"]
    assert datetime.fromisoformat(recipe["inputs"]["date"]).date() == day


def test_a_refusal_names_the_flag_that_changed_the_data(job, tmp_path):
    train_and_stop(*job, out=tmp_path, system="Be brief.", **RECIPE)
    with pytest.raises(headrace.InputError, match=r"--system was Be brief\., but is now absent"):
        headrace.train(*job, out=tmp_path, **RECIPE)


def tokens_of(run):
    config = json.loads((run / "model" / "adapter_config.json").read_text())
    return config.get("trainable_token_indices")


def test_an_adapter_trains_the_templates_tokens_if_it_must_learn_to_end_turns(
    job, tmp_path, capsys
):
    options = RECIPE | {"lora": 2}
    train_and_stop(*job, out=tmp_path / "usual", **options)
    assert "does not end its turns with <|im_end|> yet" in capsys.readouterr().err
    headrace.train(*job, out=tmp_path / "usual", **options)
    headrace.train(*job, out=tmp_path / "named", lora_tokens="template", **options)
    assert files_in(tmp_path / "usual" / "model") == files_in(tmp_path / "named" / "model")
    recorded = json.loads((tmp_path / "named" / "plan.json").read_text())
    assert headrace.plan(*job, **options)["export_bytes"] == recorded["export_bytes"]

    ends = next(iter(tokens_of(tmp_path / "named").values()))
    taught = shutil.copytree(job[0], tmp_path / "taught")
    edit_json(taught / "generation_config.json", eos_token_id=ends)
    headrace.train(taught, job[1], out=tmp_path / "needless", **options)
    assert tokens_of(tmp_path / "needless") is None


def test_an_adapter_that_began_without_tokens_goes_on_so(job, tmp_path):
    train_and_stop(*job, out=tmp_path, lora=2, lora_tokens="none", **RECIPE)
    drop_inputs(tmp_path)
    for _ in range(2):
        headrace.train(*job, out=tmp_path, lora=2, **RECIPE)
    assert tokens_of(tmp_path) is None
