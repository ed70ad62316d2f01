"""Revisions and subfolders, through the Hub's own client and a stand-in for its server."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import headrace
import huggingface_hub
import pytest
from headrace.cli import main
from headrace.hub import ModelSource
from headrace.options.commands import COMMANDS
from headrace.options.common import Adapted
from helpers.adapters import our_scores, save_adapter, scores_of
from helpers.runs import files_in, train_and_stop
from helpers.support import edit_json, random_rows, write_rows
from helpers.tiny_models import CHATML, FAMILIES, save_tiny_model, with_tokenizer
from transformers import AutoModelForCausalLM

RECIPE = {"steps": 4, "batch_tokens": 100, "lr": 1e-3, "threads": 1}
_API = re.compile(r"/api/(?:models|datasets)/(\w+/\w+)(?:/(revision|tree)/([^?]+))?.*")
_FILE = re.compile(r"(?:/datasets)?/(\w+/\w+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.commits = {}, {}

    def push(self, repository, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.files[commit] = files
        self.commits[repository, branch] = self.commits[repository, commit] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        asked = _API.fullmatch(self.path)
        if asked:
            repository, kind, revision = asked.groups()
        elif asked := _FILE.fullmatch(self.path):
            repository, revision, kind = asked.groups()
        commit = asked and self.server.commits.get((repository, unquote(revision or "main")))
        files, body = self.server.files.get(commit, {}), b""
        if commit and asked.re is _FILE:
            body = files[unquote(kind)]
        elif commit:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            body = json.dumps(tree if kind == "tree" else info).encode()
        self.send_response(200 if commit else 404)
        self.send_header("X-Error-Code", "RevisionNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two of one shape."""
    folder = tmp_path_factory.mktemp("models")
    first, second = (save_tiny_model(FAMILIES["llama"], folder / name) for name in "ab")
    edit_json(second / "config.json", rms_norm_eps=0.1)
    for model in (first, second):
        with_tokenizer(model)
    return first, second


def eps_of(source):
    return json.loads(source.config.read_text())["rms_norm_eps"]


LINES = {
    "train": "MODEL rows.jsonl --out run",
    "data": "MODEL rows.jsonl",
    "eval": "MODEL rows.jsonl",
    "serve": "MODEL --port 0",
    "generate": "MODEL Hello",
    "transcribe": "MODEL speech.wav",
    "batch": "MODEL rows.jsonl --out out.jsonl",
    "export": "MODEL --gguf --out out.gguf",
    "compose": "--llm MODEL --audio-encoder org/encoder --out composed",
    "merge": "MODEL --out merged",
    "quantize": "MODEL --weights int8 --out small",
}


def test_every_command_that_takes_a_revision_asks_for_it(hub, models, tmp_path, capsys):
    hub.push("org/model", {"config.json": b'{"model_type": "of_main"}'})
    hub.push("org/model", {"config.json": b'{"model_type": "of_tag"}'}, "v1")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "3"}])
    names = [name for name, options in COMMANDS.items() if "revision" in options.declared]
    lines = [f"{name} {LINES.get(name, 'MODEL')}" for name in names] + ["plan MODEL --task serve"]
    for line in lines:
        for model, revision, cause in (
            ("org/model", "v1", "of_tag"),
            ("org/model", "v2", "org/model@v2: this model has no such branch"),
            (str(models[0]), "v1", "--revision is for a Hub id"),
        ):
            assert main([*line.replace("MODEL", model).split(), "--revision", revision]) == 2, line
            assert cause in capsys.readouterr().err, line


def test_a_run_resumes_at_the_commits_that_it_began_with(hub, models, tmp_path):
    def publish(number):
        folder = save_adapter(models[0], tmp_path / f"adapter{number}", seed=number)
        hub.push("org/adapter", files_in(folder))
        rows = write_rows(tmp_path / "rows.jsonl", random_rows(12, seed=number))
        hub.push("org/rows", {"train.jsonl": rows.read_bytes()})
        return hub.push("org/model", files_in(models[number]))

    job = {"model": "org/model", "data": "org/rows", "adapter": "org/adapter"} | RECIPE
    first = publish(0)
    headrace.train(out="unbroken", **job)
    train_and_stop(out="run", **job)
    publish(1)
    shutil.rmtree(tmp_path / "cache")
    headrace.train(out="run", **job)
    made = tmp_path / "run" / "model"
    assert files_in(made) == files_in(tmp_path / "unbroken" / "model")
    assert json.loads((made / "adapter_config.json").read_text())["revision"] == first

    assert ModelSource(made).commit == first
    assert ModelSource("org/model", Adapted(adapter=made)).commit == first
    assert eps_of(ModelSource("org/model", Adapted(adapter=made, revision="main"))) == 0.1


def test_a_subfolder_holds_a_model_or_an_adapter(hub, models, tmp_path):
    adapter = save_adapter(models[0], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/all/a/b", revision="v1")
    inner = {f"a/b/{name}": text for name, text in files_in(models[0]).items()}
    inner |= {f"lora/{name}": text for name, text in files_in(adapter).items()}
    hub.push("org/all", files_in(models[1]))
    hub.push("org/all", files_in(models[1]) | inner, "v1")
    headrace.merge(models[0], adapter=adapter, out="local")
    headrace.merge("org/all/lora", revision="v1", out="alone")
    headrace.merge("org/all/a/b", adapter="org/all/lora@v1", out="named")
    local, alone, named = (files_in(tmp_path / name) for name in ("local", "alone", "named"))
    assert local == alone == named


def test_named_templates_are_downloaded_and_reach_every_export(hub, models, tmp_path):
    name, rows = "additional_chat_templates/tool_use.jinja", tmp_path / "rows.jsonl"
    hub.push("org/model", files_in(models[0]) | {name: CHATML.encode()})
    write_rows(rows, random_rows(12))
    headrace.train("org/model", rows, out="run", lora=2, save_every=4, **RECIPE)
    headrace.export("run", out="exported")
    headrace.merge("exported", out="merged")
    headrace.quantize("merged", weights="int8", out="small")
    for folder in ("run/model", "exported", "merged", "small"):
        assert (tmp_path / folder / name).read_text() == CHATML


def test_a_folder_with_a_model_and_an_adapter_runs_as_in_transformers(models, tmp_path):
    both = save_adapter(models[0], shutil.copytree(models[0], tmp_path / "both"))
    edit_json(both / "adapter_config.json", base_model_name_or_path=str(models[1]))
    expected = scores_of(AutoModelForCausalLM.from_pretrained(both, dtype="float32"))
    for folder, is_adapted in ((both, True), (models[0], False)):
        with headrace.LLM(folder, precision="fp32", threads=1) as llm:
            assert (our_scores(llm) == expected) == is_adapted
