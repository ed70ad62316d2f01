"""A KV cache that an earlier version stored still opens, and is what docs/kv-cache.md says.

stored/kv-v1.tar.xz is never rewritten. It holds a tiny model with random weights, and its cache of
the tokens 0 to 69 in each precision. kv-states-v1.tar.xz is the same for a tiny Qwen3.5 in fp32,
with the tokens 0 to 79, and kv-windows-v1.tar.xz for a tiny Gemma 4, with the tokens 0 to 109.
Those two have joint blocks.
"""

import hashlib
import shutil
import struct

import headrace
import pytest
import torch
from helpers import reference
from helpers.greedy import GREEDY, assert_greedy
from helpers.runs import files_in
from helpers.support import STORED
from xxhash import xxh3_64_intdigest

PROMPT = list(range(70))


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(STORED / "kv-v1.tar.xz", tmp_path)
    return tmp_path


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_stored_cache_is_found_and_gives_the_right_answer(stored, precision):
    with headrace.LLM(stored / "model", kv_dir=stored / "kv", precision=precision) as llm:
        warm, cold = (
            llm.generate(PROMPT, max_tokens=1, logprobs=0, cache_salt=salt)[0]
            for salt in ("salt", "other")
        )
    assert (warm.cached_tokens, cold.cached_tokens) == (64, 0)
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    assert warm.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=tolerance)


def test_the_files_are_as_documented_and_hold_the_keys_of_transformers(stored):
    size = 16384
    folder = stored / "kv" / f"kv-v1-2x{size}"
    records, blocks = (folder / "records").read_bytes(), (folder / "blocks").read_bytes()
    with torch.no_grad():
        layers = reference.load(stored / "model")(torch.tensor([PROMPT])).past_key_values.layers
    first, second = struct.iter_unpack("<QQ16s128s2Q", records)
    digest = hashlib.sha1(b"next" + first[2] + second[3]).digest()
    assert struct.unpack("<2Q", second[2]) == struct.unpack(">2Q", digest[:16])
    for slot, (_, check, key, tokens, *sums) in enumerate([first, second]):
        assert check == xxh3_64_intdigest(records[176 * slot + 16 : 176 * (slot + 1)], slot)
        assert list(struct.unpack("<32i", tokens)) == PROMPT[32 * slot :][:32]
        for number, layer in enumerate(layers):
            data = blocks[number * 2**21 + slot * size :][:size]
            assert sums[number] == xxh3_64_intdigest(data, struct.unpack("<2Q", key)[0] + number)
            # [head, keys or values, panel, step, column]
            panels = torch.frombuffer(bytearray(data), dtype=torch.float32).view(2, 2, 2, 32, 16)
            keys = panels[:, 0].transpose(2, 3).reshape(2, 32, 32)
            values = panels[:, 1].transpose(1, 2).reshape(2, 32, 32)
            for own, expected in ((keys, layer.keys), (values, layer.values)):
                wanted = expected[0, :, 32 * slot :][:, :32]
                torch.testing.assert_close(own[..., :22], wanted, atol=1e-4, rtol=0)


def test_a_stored_state_has_its_documented_keys(tmp_path):
    shutil.unpack_archive(STORED / "kv-states-v1.tar.xz", tmp_path)
    [records] = (tmp_path / "kv").glob("*/records")
    _, last, *pieces = (row[2:4] for row in struct.iter_unpack("<4Q136x", records.read_bytes()))
    steps = [number * 0x9E3779B97F4A7C15 for number in range(1, len(pieces) + 1)]
    assert len(pieces) > 1
    assert pieces == [tuple((word + step) % 2**64 for word in last) for step in steps]


@pytest.mark.parametrize("device", ["cpu", "simulated"])
@pytest.mark.parametrize(("kind", "length"), [("states", 80), ("windows", 110)])
def test_joint_blocks_give_the_answer_of_transformers_and_are_stored_anew(
    kind, length, device, tmp_path
):
    shutil.unpack_archive(STORED / f"kv-{kind}-v1.tar.xz", tmp_path)
    [joint] = (tmp_path / "kv").iterdir()
    before, prompt = files_in(joint), list(range(length))
    options = {"kv_dir": tmp_path / "kv", "precision": "fp32", "device": device}
    for is_there in (True, False):
        with headrace.LLM(tmp_path / "model", **options) as llm:
            [answer] = llm.generate(prompt, max_tokens=3, **GREEDY)
        assert answer.cached_tokens == length // 32 * 32
        assert_greedy(reference.load(tmp_path / "model"), prompt, answer)
        if is_there:
            assert files_in(joint) == before
            shutil.rmtree(joint)


def test_a_damaged_joint_block_is_a_miss(tmp_path):
    shutil.unpack_archive(STORED / "kv-windows-v1.tar.xz", tmp_path)
    [blocks] = (tmp_path / "kv").glob("*/blocks")
    blocks.write_bytes(bytes(blocks.stat().st_size))
    prompt = list(range(110))
    with headrace.LLM(tmp_path / "model", kv_dir=tmp_path / "kv", precision="fp32") as llm:
        [answer] = llm.generate(prompt, max_tokens=3, **GREEDY)
    assert answer.cached_tokens == 0
    assert_greedy(reference.load(tmp_path / "model"), prompt, answer)


def test_each_group_has_its_documented_folder_and_keys(tmp_path):
    shutil.unpack_archive(STORED / "kv-windows-v1.tar.xz", tmp_path)
    with headrace.LLM(tmp_path / "model", kv_dir=tmp_path / "new", precision="fp32") as llm:
        llm.generate(list(range(110)), max_tokens=1)

    def keys_in(folder, layers):
        records = (folder / "records").read_bytes()
        return list(struct.iter_unpack(f"<16x2Q{128 + 8 * layers}x", records))

    joint = keys_in(tmp_path / "kv" / "kv-v1-3x12288", 3)
    for number, (name, layers) in enumerate([("full-1x12288", 1), ("window13-2x4096", 2)], 1):
        step = number * 0x9E3779B97F4A7C15
        expected = [tuple((word - step) % 2**64 for word in key) for key in joint]
        assert keys_in(tmp_path / "new" / f"kv-v1-{name}", layers) == expected
