"""`--kv-pool`, on a real Redis server."""

import hashlib
import random
import shutil
import signal
import socket
import struct
import subprocess
import time
from contextlib import ExitStack

import headrace
import pytest
from helpers import reference
from helpers.greedy import GREEDY, assert_greedy
from helpers.pool import kv_pool
from helpers.support import STORED, VOCABULARY, wait_until
from helpers.tiny_models import FAMILIES, save_tiny_model

PROMPT = random.Random(0).choices(range(VOCABULARY), k=200)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(FAMILIES["qwen3"], tmp_path_factory.mktemp("model"))


@pytest.fixture
def pool(tmp_path):
    with kv_pool(tmp_path) as started:
        yield started


def ask(llm, prompt=PROMPT):
    """The bits of the answer, and the tokens that were not computed."""
    [answer] = llm.generate([prompt], max_tokens=8, ignore_eos=True, logprobs=0)
    return [(token.id, token.logprob) for token in answer.logprobs], answer.cached_tokens


def ask_anew(model, prompt=PROMPT, **options):
    with headrace.LLM(model, kv_load="always", **options) as llm:
        return ask(llm, prompt)


@pytest.fixture(scope="module")
def expected(model):
    return ask_anew(model)[0]


def blocks_on_disk(parent):
    """Each one's shape, key and tokens, and its layers with their checksums."""
    for folder in parent.iterdir():
        shape, blocks = folder.name.removeprefix("kv-v1-"), (folder / "blocks").read_bytes()
        layers, size = map(int, shape.split("x"))
        records = struct.iter_unpack(
            "16x16s128s" + "8s" * layers, (folder / "records").read_bytes()
        )
        for slot, (key, tokens, *sums) in enumerate(records):
            starts = [(layer * (2**21 // size) + slot) * size for layer in range(layers)]
            data = [blocks[start : start + size] for start in starts]
            if any(key):
                yield shape, key, tokens, list(zip(data, sums, strict=True))


def name_in_pool(shape, key):
    return f"headrace:kv2:{shape}:{hashlib.sha256(b'headrace:kv2' + key).hexdigest()[32:]}"


def test_engines_share_recurrent_states(pool, tmp_path):
    model = save_tiny_model(FAMILIES["qwen3.5"], tmp_path / "model")
    expected, cached = ask_anew(model, kv_pool=pool.url)
    assert (cached, ask_anew(model, kv_pool=pool.url)) == (0, (expected, 192))
    for key in sorted(pool.names())[::3]:
        pool.ask("DEL", key)
        assert ask_anew(model, kv_pool=pool.url)[0] == expected
    assert ask_anew(model, kv_pool=pool.url) == (expected, 192)


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_engines_share_blocks_beside_their_own_disks(device, model, pool, expected, tmp_path):
    options = {"kv_pool": pool.url, "device": device}
    assert ask_anew(model, PROMPT[:70], kv_dir=tmp_path / "kv", device=device)[1] == 0
    assert ask_anew(model, **options) == (expected, 0)
    assert ask_anew(model, **options) == (expected, 192)
    # Two blocks come from the disk and four from the pool, and then each has the other's.
    for shape, key, tokens, _ in blocks_on_disk(tmp_path / "kv"):
        if tokens.startswith(struct.pack("<i", PROMPT[0])):
            pool.ask("DEL", name_in_pool(shape, key))
    assert len(pool.names()) == 5
    assert ask_anew(model, kv_dir=tmp_path / "kv", **options) == (expected, 192)
    assert ask_anew(model, kv_dir=tmp_path / "kv", device=device) == (expected, 192)
    assert ask_anew(model, **options) == (expected, 192)
    assert ask_anew(model, precision="fp32", **options)[1] == 0


def aes_ctr(secret, counter, data):
    words = ["openssl", "enc", "-aes-128-ctr", "-K", secret.hex(), "-iv", counter.hex()]
    return subprocess.run(words, input=data, capture_output=True, check=True).stdout


def test_a_block_is_stored_as_the_manual_says_and_a_snapshot_holds_no_prompt(model, pool, tmp_path):
    ask_anew(model, PROMPT[:33], kv_pool=pool.url, kv_dir=tmp_path / "kv")
    [(shape, key, tokens, layers)] = blocks_on_disk(tmp_path / "kv")
    assert pool.names() == [name_in_pool(shape, key)]
    [name], secret = pool.names(), hashlib.sha256(b"headrace:kv2" + key).digest()[:16]
    sealed = list(struct.iter_unpack(f"12s{len(layers[0][0])}s16s", pool.ask("GET", name)))
    # GCM encrypts as a counter mode that starts at 2.
    opened = [aes_ctr(secret, nonce + b"\0\0\0\2", data) for nonce, data, _ in sealed]
    assert opened == [data for data, _ in layers]
    assert sealed[0][0] != sealed[1][0]
    assert 86000 < int(pool.ask("TTL", name)) <= 86400

    pool.ask("CONFIG", "SET", "rdbcompression", "no")
    pool.ask("SAVE")
    snapshot = (tmp_path / "dump.rdb").read_bytes()
    assert tokens == struct.pack("<32i", *PROMPT[:32])
    assert sealed[0][1] in snapshot
    assert not any(telling in snapshot for telling in (tokens[:8], key, opened[0][:16]))


def test_blocks_of_format_1_are_found_and_left_to_expire(pool, tmp_path):
    shutil.unpack_archive(STORED / "kv-v1.tar.xz", tmp_path)
    for shape, key, tokens, layers in blocks_on_disk(tmp_path / "kv"):
        name = "headrace:kv1:{}:{:016x}{:016x}".format(shape, *struct.unpack("<2Q", key))
        pool.ask("SET", name, data=key + tokens + b"".join(map(b"".join, layers)))
        pool.ask("EXPIRE", name, 1000)
    old = pool.names()
    options = {"kv_pool": pool.url, "kv_load": "always", "precision": "fp32"}
    for length, cached in [(70, 64), (100, 64), (100, 96)]:
        with headrace.LLM(tmp_path / "model", **options) as llm:
            [answer] = llm.generate(list(range(length)), max_tokens=2, cache_salt="salt", **GREEDY)
        assert answer.cached_tokens == cached
        assert_greedy(reference.load(tmp_path / "model"), list(range(length)), answer)
    assert [name[:12] for name in set(pool.names()) - set(old)] == ["headrace:kv2"]
    assert all(int(pool.ask("TTL", name)) <= 1000 for name in old)


@pytest.mark.parametrize(("kind", "length"), [("states", 80), ("windows", 110)])
def test_joint_blocks_are_found_and_stored_anew_by_group(kind, length, pool, tmp_path):
    shutil.unpack_archive(STORED / f"kv-{kind}-v1.tar.xz", tmp_path)
    for shape, key, tokens, layers in blocks_on_disk(tmp_path / "kv"):
        name = "headrace:kv1:{}:{:016x}{:016x}".format(shape, *struct.unpack("<2Q", key))
        pool.ask("SET", name, data=key + tokens + b"".join(map(b"".join, layers)))
    joint, prompt = pool.names(), list(range(length))
    for _ in range(2):
        with headrace.LLM(tmp_path / "model", kv_pool=pool.url, precision="fp32") as llm:
            [answer] = llm.generate(prompt, max_tokens=2, **GREEDY)
        assert answer.cached_tokens == length // 32 * 32
        assert_greedy(reference.load(tmp_path / "model"), prompt, answer)
        pool.ask("DEL", *joint)


@pytest.mark.parametrize(
    "harm", ["nonce", "first layer", "last byte", "cut", "swap", "turn", "type"]
)
def test_a_damaged_block_is_a_miss_and_is_mended(harm, model, pool, expected):
    ask_anew(model, kv_pool=pool.url)
    key, other = pool.names()[:2]
    value = bytearray(pool.ask("GET", key))
    if harm == "type":
        pool.ask("DEL", key)
        pool.ask("LPUSH", key, "x")
    elif harm == "turn":
        pool.ask("SET", key, data=value[len(value) // 2 :] + value[: len(value) // 2])
    elif harm in ("cut", "swap"):
        pool.ask("SET", key, data=value[:-9] if harm == "cut" else pool.ask("GET", other))
    else:
        value[{"nonce": 3, "first layer": 999, "last byte": -1}[harm]] ^= 1
        pool.ask("SET", key, data=value)
    answer, cached = ask_anew(model, kv_pool=pool.url)
    assert answer == expected
    assert cached < 192
    assert ask_anew(model, kv_pool=pool.url) == (expected, 192)


@pytest.mark.parametrize("fate", ["dead", "frozen", "full"])
def test_a_pool_that_fails_is_a_miss_and_is_filled_again(fate, model, pool, expected, capfd):
    with headrace.LLM(model, kv_pool=pool.url) as llm:
        if fate == "full":
            pool.ask("CONFIG", "SET", "maxmemory", 1)
        else:
            pool.kill() if fate == "dead" else pool.process.send_signal(signal.SIGSTOP)
        assert ask(llm) == (expected, 0)
        if fate == "dead":
            assert ask_anew(model, kv_pool=pool.url) == (expected, 0)
            assert "is not used until it answers: cannot connect" in capfd.readouterr().err
        if fate == "full":
            pool.ask("CONFIG", "SET", "maxmemory", 0)
        else:
            pool.kill()
            pool.start()
        deadline = time.monotonic() + 60
        while len(pool.names()) < 6:
            assert ask(llm)[0] == expected
            assert time.monotonic() < deadline
    assert ask_anew(model, kv_pool=pool.url) == (expected, 192)


@pytest.mark.parametrize("fault", ["MISCONF", "max number of clients", "OOM", "READONLY"])
def test_a_fault_of_the_server_at_the_start_is_a_miss(fault, model, expected, tmp_path, capfd):
    flags = {
        "MISCONF": ["--save", 3600, 1],
        "max number of clients": ["--maxclients", 1],
        "OOM": ["--maxmemory", 1],
        "READONLY": [],
    }
    with kv_pool(tmp_path, *flags[fault]) as pool, ExitStack() as stack:
        if fault == "MISCONF":
            (tmp_path / "dump.rdb").mkdir()
            pool.ask("BGSAVE")
        elif fault == "READONLY":
            source = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            pool.ask("REPLICAOF", *source.getsockname())
        elif fault != "OOM":
            stack.enter_context(socket.create_connection(("127.0.0.1", pool.port)))
        wait_until(lambda: fault.encode() in pool.ask("SET", "x", 1), pool.process)
        assert ask_anew(model, kv_pool=pool.url) == (expected, 0)
    assert fault in capfd.readouterr().err


def make_certificate(folder, name, host):
    paths = folder / f"{name}.crt", folder / f"{name}.key"
    words = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", f"/CN={name}"]
    words += ["-addext", f"subjectAltName={host}", "-out", paths[0], "-keyout", paths[1]]
    subprocess.run(words, check=True, capture_output=True)
    return paths


def test_passwords_and_tls_are_used_and_wrong_ones_are_refused(
    model, expected, tmp_path, monkeypatch
):
    certificate, key = make_certificate(tmp_path, "server", "IP:127.0.0.1")
    own, own_key = make_certificate(tmp_path, "client", "DNS:client")
    flags = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", own]
    flags += ["--requirepass", "p@ss/word", "--user", "kv", "on", ">secret", "~headrace:*", "+@all"]
    with kv_pool(tmp_path, *flags, tls=True) as pool:
        plain, secure = f"127.0.0.1:{pool.port}", f"127.0.0.1:{pool.tls_port}"
        trust, identity = f"ssl_ca_certs={certificate}", f"ssl_certfile={own}&ssl_keyfile={own_key}"
        assert ask_anew(model, kv_pool=f"rediss://kv:secret@{secure}/2?{trust}&{identity}")[1] == 0
        assert ask_anew(model, kv_pool=f"valkey://:p%40ss%2Fword@{plain}/2") == (expected, 192)
        for url, cause in {
            f"redis://{plain}": "NOAUTH",
            f"redis://:hunter2@{plain}": "WRONGPASS",
            f"redis://kv:secret@{plain}/99": "DB index is out of range",
            f"rediss://:hunter2@{secure}?{identity}": "its certificate is not trusted",
            f"rediss://:hunter2@localhost:{pool.tls_port}?{trust}&{identity}": "hostname mismatch",
            f"rediss://{secure}?ssl_ca_certs={tmp_path}/none": "none: No such file",
            "http://:hunter2@127.0.0.1": "expected redis://",
            "redis://:hunter2@127.0.0.1:port": "expected redis://",
            f"redis://:hunter2@{plain}?{trust}": "certificates are for TLS",
            f"rediss://:hunter2@{secure}?ssl_cert_reqs=none": "it takes only ssl_ca_certs",
        }.items():
            with pytest.raises(headrace.InputError, match=f"--kv-pool: .*{cause}") as refusal:
                headrace.LLM(model, kv_pool=url)
            assert "hunter2" not in str(refusal.value)
        monkeypatch.setenv("HEADRACE_KV_POOL_PASSWORD", "p@ss/word")
        assert ask_anew(model, kv_pool=f"redis://{plain}") == (expected, 0)
