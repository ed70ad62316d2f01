"""A model is known by its full content, and a file that changes in use is never computed with."""

import gc
import json
import os
import random
import re
import shutil
from pathlib import Path

import headrace
import pytest
import torch
from headrace import _engine
from headrace.infer.batch import running
from headrace.infer.loaded import LoadedModel
from headrace.options.inference import BatchOptions, LlmOptions
from headrace.options.serving import ServeOptions
from helpers.support import STORED, edit_json, read_rows, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from safetensors.torch import save_file

WEIGHTS = "model.safetensors"
PROMPT = list(range(3, 73))
CHANGED = "safetensors: the file has changed while it was in use"


def fingerprint_of(folder, kind=LlmOptions, **options):
    return LoadedModel(folder, kind(**options), guides=False, loads=False).take_fingerprint()


def flip(path, offset):
    """The lowest bit of a value, in place and with the time of modification set back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        [byte] = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def bytes_read():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])


def test_each_tensor_and_setting_counts_and_the_place_does_not(tiny, tmp_path):
    data = (tiny / WEIGHTS).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = [own for own in json.loads(data[8:start]).values() if "data_offsets" in own]
    seen, draw = [fingerprint_of(tiny)], random.Random(0)
    assert fingerprint_of(shutil.copytree(tiny, tmp_path / "copy")) == seen[0]
    for tensor in tensors:
        flip(tiny / WEIGHTS, start + draw.randrange(*tensor["data_offsets"], 4))
        seen.append(fingerprint_of(tiny))
    seen += [fingerprint_of(tiny, precision="fp32"), fingerprint_of(tiny, weights="int8")]
    edit_json(tiny / "config.json", rms_norm_eps=1e-3)
    seen.append(fingerprint_of(tiny))
    assert len(set(seen)) == len(tensors) + 4


def test_a_server_is_known_by_what_each_name_stands_for(tiny, tmp_path):
    (first := tmp_path / "first").mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (first / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{side}.weight": torch.ones(
            size
        )
        for layer in range(2)
        for side, size in (("A", (2, 60)), ("B", (60, 2)))
    }
    save_file(tensors, first / "adapter_model.safetensors")
    second, scaled = (shutil.copytree(first, tmp_path / name) for name in ("second", "scaled"))
    flip(second / "adapter_model.safetensors", -4)
    edit_json(scaled / "adapter_config.json", lora_alpha=7)
    usual, reordered, *others = (
        fingerprint_of(tiny, ServeOptions, adapter=adapters)
        for adapters in (
            {"a": first, "b": second},
            {"b": second, "a": first},
            {"a": second, "b": first},
            {"a": scaled, "b": second},
        )
    )
    assert usual == reordered
    assert len({usual, *others}) == 3


@pytest.mark.parametrize(
    ("archive", "name", "expected"),
    [
        ("weights-v1", "source", "e8d0a65a17eca135"),
        ("weights-v1", "int8", "de1f439632ec3794"),
        ("weights-v1", "fp6", "8ab50e374f0b886c"),
        ("prequantised", "awq", "06ae18d7e9a6e830"),
        ("prequantised", "gptq", "c0b5a168142f1269"),
    ],
)
def test_an_identity_never_changes_whoever_reads_the_weights(archive, name, expected, tmp_path):
    """The keys of stored KV blocks follow from it."""
    shutil.unpack_archive(STORED / f"{archive}.tar.xz", tmp_path)
    copy = shutil.copytree(tmp_path / name, tmp_path / "copy")
    loaded = LoadedModel(copy, ServeOptions(), guides=False)
    loaded.close()
    assert loaded.plan["fingerprint"] == fingerprint_of(tmp_path / name) == expected


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough for a small budget to leave its weights in their file."""
    sizes = {"hidden_size": 240, "intermediate_size": 1024, "num_hidden_layers": 24}
    return save_tiny_model(FAMILIES["qwen3"], tmp_path_factory.mktemp("large"), **sizes)


@pytest.fixture
def live(large, tmp_path):
    return shutil.copytree(large, tmp_path / "live")


def test_a_hash_is_remembered_and_a_damaged_memo_is_not_believed(live, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected, size = fingerprint_of(live), (live / WEIGHTS).stat().st_size
    [memo] = (tmp_path / "headrace" / "weight-hashes").iterdir()
    whole = memo.read_text()
    for text in (whole, "", whole[:20], "f" * 16 + whole[16:]):
        memo.write_text(text)
        before = bytes_read()
        assert fingerprint_of(live) == expected
        assert (bytes_read() - before > size / 2) == (text != whole)
        assert memo.read_text() == whole


def tightly(command, *arguments, **options):
    """With little more than the smallest budget, which counts what this process holds."""
    gc.collect()
    with pytest.raises(headrace.InputError, match="smallest budget") as refusal:
        command(*arguments, ram="1MiB", **options)
    least = int(re.search(r"--ram (\d+)MiB", str(refusal.value))[1])
    return command(*arguments, ram=f"{least + 8}MiB", **options)


def ask(llm, prompt=PROMPT):
    [answer] = llm.generate(prompt, max_tokens=2, ignore_eos=True, logprobs=0)
    return [(token.id, token.logprob) for token in answer.logprobs], answer.cached_tokens


@pytest.mark.parametrize("change", ["overwrite", "overwrite with the old time", "truncate"])
def test_streamed_weights_that_change_stop_the_engine_before_it_stores(change, live, tmp_path):
    options = {"kv_dir": tmp_path / "kv", "max_length": 128}
    with tightly(headrace.LLM, live, **options) as llm:
        if change == "truncate":
            os.truncate(live / WEIGHTS, 10**6)
        elif change == "overwrite":
            (live / WEIGHTS).write_bytes((live / WEIGHTS).read_bytes()[:-4] + bytes(4))
        else:
            flip(live / WEIGHTS, -4)
        for _ in range(2):
            with pytest.raises(headrace.Error, match=CHANGED):
                ask(llm)
    assert not any(b"".join(path.read_bytes() for path in tmp_path.glob("kv/*/records")))


def test_experts_that_change_before_they_are_read_stop_the_engine(tmp_path):
    sizes = {"hidden_size": 240, "moe_intermediate_size": 512, "num_experts": 32}
    folder = save_tiny_model(FAMILIES["qwen3-moe"], tmp_path / "experts", **sizes)
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    of_others = {shard for name, shard in shards.items() if ".experts." not in name}
    of_experts = set(shards.values()) - of_others
    with tightly(headrace.LLM, folder, max_length=128) as llm:
        for shard in of_experts:
            flip(folder / shard, -4)
        with pytest.raises(headrace.Error, match=CHANGED):
            ask(llm)


def test_what_leaves_the_bytes_alone_stops_nothing(live, tmp_path):
    path, other = live / WEIGHTS, tmp_path / "other"
    with tightly(headrace.LLM, live, max_length=128) as llm:
        expected = ask(llm)[0]
        for harmless in (
            lambda: path.chmod(0o400),
            lambda: path.chmod(0o400),
            lambda: (other.hardlink_to(path), other.unlink()),
            lambda: other.hardlink_to(path),
            other.unlink,
            lambda: path.rename(other),
            lambda: other.rename(path),
            lambda: (other.write_bytes(b"new"), other.replace(path)),
        ):
            harmless()
            assert ask(llm)[0] == expected


def test_a_change_while_the_weights_are_hashed_gives_no_identity(tiny):
    options = LoadedModel(tiny, LlmOptions(), guides=False, loads=False).engine_options
    with pytest.raises(headrace.Error, match=CHANGED):
        _engine.take_fingerprints(options, lambda _: flip(tiny / WEIGHTS, -4))


@pytest.fixture
def begun(tiny, tmp_path):
    """The input and the results of a batch that has one of its two rows to go."""
    rows, out = [{"input_ids": [5, 6]}, {"input_ids": [7, 8]}], tmp_path / "out.jsonl"
    data = write_rows(tmp_path / "in.jsonl", rows[:1])
    headrace.batch(tiny, data, out=out, max_tokens=2)
    return write_rows(data, rows), out


def test_a_batch_resumes_with_its_own_model_alone(tiny, begun, tmp_path):
    data, out = begun
    before = out.read_bytes()
    for number, change in enumerate(
        [
            lambda folder: flip(folder / WEIGHTS, -4),
            lambda folder: edit_json(folder / "generation_config.json", eos_token_id=9),
            lambda folder: (folder / "special_tokens_map.json").write_text("{}"),
        ]
    ):
        change(other := shutil.copytree(tiny, tmp_path / str(number)))
        with pytest.raises(headrace.InputError, match="holds answers of another model"):
            headrace.batch(other, data, out=out, max_tokens=2)
    assert out.read_bytes() == before
    free = {"threads": 1, "max_sequences": 1, "kv_dir": tmp_path / "kv", "max_length": 64}
    result = headrace.batch(tiny.rename(tmp_path / "moved"), data, out=out, max_tokens=2, **free)
    assert (result["resumed"], len(read_rows(out))) == (1, 2)


def test_a_new_flag_of_batch_counts_unless_it_is_listed_as_free(tiny, begun, monkeypatch):
    assert BatchOptions.declared.keys() >= running._FREE
    monkeypatch.setitem(BatchOptions.declared, "novel", BatchOptions.declared["raw"])
    data, out = begun
    with pytest.raises(headrace.InputError, match="other flags"):
        headrace.batch(tiny, data, out=out, max_tokens=2, novel=True)
    assert headrace.batch(tiny, data, out=out, max_tokens=2)["resumed"] == 1


def test_a_model_that_is_replaced_while_a_batch_is_read_answers_nothing(tiny, begun, monkeypatch):
    data, out = begun
    before, load = out.read_bytes(), running._load
    monkeypatch.setattr(running, "_load", lambda *own: (flip(tiny / WEIGHTS, -4), load(*own)))
    with pytest.raises(headrace.Error, match="have changed since the start"):
        headrace.batch(tiny, data, out=out, max_tokens=2)
    assert out.read_bytes() == before


def test_answers_of_version_1_are_refused_and_kept(tiny, begun):
    data, out = begun
    out.write_text(before := re.sub("batch_req_2.{8}", "batch_req_1", out.read_text()))
    with pytest.raises(headrace.InputError, match="answers of an earlier version"):
        headrace.batch(tiny, data, out=out, max_tokens=2)
    assert out.read_text() == before
