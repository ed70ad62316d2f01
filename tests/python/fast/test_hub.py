"""Folders as multimodal models have them, and what is downloaded when."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import headrace
import pytest
from headrace.cli import main
from headrace.convert.side_files import side_files
from headrace.hub import ModelSource
from headrace.infer.settings import read_defaults
from helpers.support import edit_json, write_rows
from helpers.talkers import QUESTION, Talker
from helpers.tiny_models import FAMILIES, save_tiny_model

PROCESSOR = [f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")]
CHAT = [*QUESTION, {"role": "assistant", "content": "Yes."}]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folders in `root` are the Hub's models, and `fetched` lists what was taken from them."""
    hub = SimpleNamespace(root=tmp_path / "hub", fetched=[])

    def fetch(name, file, revision=None):
        hub.fetched.append(file)
        shutil.copy(hub.root / name / file, tmp_path / "cache" / name)

    def snapshot(name, revision, allow_patterns, tqdm_class):
        (tmp_path / "cache" / name).mkdir(parents=True, exist_ok=True)
        for path in (hub.root / name).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                fetch(name, path.name)
        return str(tmp_path / "cache" / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.chdir(tmp_path)
    return hub


@pytest.fixture
def published(hub):
    """With its template in the processor's file alone, and no generation_config.json."""
    talker = Talker("gemma3", hub.root / "org" / "model")
    folder = save_tiny_model(FAMILIES["llama"], talker.folder, vocab_size=len(talker.tokenizer))
    template = {"chat_template": talker.tokenizer.chat_template}
    (folder / "chat_template.json").write_text(json.dumps(template))
    for name in PROCESSOR:
        (folder / name).write_text(json.dumps({"from": name}))
    for name in ("chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    return folder


COMMANDS = [
    "train MODEL rows.jsonl --out run",
    "plan MODEL",
    "plan MODEL --task serve",
    "data MODEL rows.jsonl",
    "eval MODEL rows.jsonl",
    "generate MODEL Hello",
    "generate org/model Hello --adapter org/adapter",
    "chat MODEL",
    "serve MODEL --port 0",
    "batch MODEL rows.jsonl --out out.jsonl",
    "bench MODEL",
    "merge org/adapter --out merged",
    "merge org/model org/adapter --out merged",
    "quantize MODEL --weights int8 --out small",
]


def test_no_command_downloads_weights_that_the_engine_would_refuse(
    hub, published, tmp_path, capsys
):
    edit_json(published / "config.json", model_type="no_such_family")
    (adapter := hub.root / "org" / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"base_model_name_or_path": "org/model"}')
    (adapter / "adapter_model.safetensors").touch()
    write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    for line in [*(line.replace("MODEL", "org/model") for line in COMMANDS), "chat org/adapter"]:
        assert main(line.split()) == 2, line
        assert "no_such_family" in capsys.readouterr().err, line
        assert not any(file.endswith(".safetensors") for file in hub.fetched), line
    assert "config.json" in hub.fetched


def test_the_processors_files_reach_every_export(hub, published, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    headrace.train("org/model", data, out="run", lora=2, threads=1)
    # An adapter from elsewhere brings its tokenizer, and nothing of the processor.
    adapter = shutil.copytree(tmp_path / "run" / "model", hub.root / "org" / "adapter")
    for name in [*PROCESSOR, "chat_template.json"]:
        (adapter / name).unlink()
    headrace.merge("org/adapter", out="merged")
    for folder in (tmp_path / "run" / "model", tmp_path / "merged"):
        for name in [*PROCESSOR, "chat_template.json"]:
            assert (folder / name).read_bytes() == (published / name).read_bytes()
    for name in ("org/model", "org/adapter", "merged"):
        assert "<start_of_turn>" in ModelSource(name).codec(None).template(False).render(CHAT)


def test_a_template_of_ones_own_replaces_the_processors_in_the_export(published, tmp_path):
    (own := tmp_path / "own.jinja").write_text("{{ messages }}")
    source = ModelSource(published)
    files = side_files(source, "bf16", source.codec(own))
    assert (files["chat_template.jinja"], "chat_template.json" in files) == (
        own.read_bytes(),
        False,
    )


@pytest.mark.parametrize(("top", "expected"), [(None, [4]), ([1, 4], [1, 4])])
def test_what_the_top_of_a_config_lacks_comes_from_its_text_config(published, top, expected):
    inner = {"eos_token_id": 4, "bos_token_id": 2, "dtype": "bfloat16"}
    source = ModelSource(published)
    edit_json(published / "config.json", eos_token_id=top, bos_token_id=None, text_config=inner)
    (published / "tokenizer_config.json").unlink()
    assert read_defaults(source, 0)[1] == expected
    assert source.codec(None).template(False).render(CHAT).startswith("<bos>")
    files = side_files(source, "fp32", source.codec(None))
    generation = json.loads(files["generation_config.json"])
    assert generation == {"bos_token_id": 2, "eos_token_id": top or 4}
    assert json.loads(files["config.json"])["text_config"] == inner | {"dtype": "float32"}
