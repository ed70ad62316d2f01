"""`--kv-pool`, on a real Redis server."""

import random
import signal
import struct
import subprocess
import time

import headrace
import pytest
import xxhash
from pool import kv_pool
from support import VOCABULARY
from tiny_models import FAMILIES, save_tiny_model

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
    for key in pool.names():
        if pool.ask("GET", key)[16:20] == struct.pack("<i", PROMPT[0]):
            pool.ask("DEL", key)
    assert len(pool.names()) == 5
    assert ask_anew(model, kv_dir=tmp_path / "kv", **options) == (expected, 192)
    assert ask_anew(model, kv_dir=tmp_path / "kv", device=device) == (expected, 192)
    assert ask_anew(model, **options) == (expected, 192)
    assert ask_anew(model, precision="fp32", **options)[1] == 0


def test_a_block_is_stored_as_the_manual_says(model, pool):
    ask_anew(model, PROMPT[:33], kv_pool=pool.url)
    [key] = pool.names()
    prefix, shape, digits = key.rsplit(":", 2)
    layers, size = map(int, shape.split("x"))
    value = pool.ask("GET", key)
    high, low, *tokens = struct.unpack_from("<2Q32i", value)
    assert (prefix, digits, tokens) == ("headrace:kv1", f"{high:016x}{low:016x}", PROMPT[:32])
    stored = list(struct.iter_unpack(f"<{size}sQ", value[144:]))
    assert len(stored) == layers == 2
    for layer, (data, checksum) in enumerate(stored):
        assert xxhash.xxh3_64_intdigest(data, (high + layer) % 2**64) == checksum
    assert 86000 < int(pool.ask("TTL", key)) <= 86400


@pytest.mark.parametrize(
    "harm", ["key", "tokens", "first layer", "last byte", "cut", "swap", "type"]
)
def test_a_damaged_block_is_a_miss_and_is_mended(harm, model, pool, expected):
    ask_anew(model, kv_pool=pool.url)
    key, other = pool.names()[:2]
    value = bytearray(pool.ask("GET", key))
    if harm == "type":
        pool.ask("DEL", key)
        pool.ask("LPUSH", key, "x")
    elif harm in ("cut", "swap"):
        pool.ask("SET", key, data=value[:-9] if harm == "cut" else pool.ask("GET", other))
    else:
        value[{"key": 3, "tokens": 40, "first layer": 999, "last byte": -1}[harm]] ^= 1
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
