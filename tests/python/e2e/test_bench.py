"""`headrace bench`, with a clock, energy counters and a driver that the tests control."""

import ctypes
import json
import random
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from headrace.bench import grid, load, meters
from headrace.cli import main
from headrace.infer.reply import Completion
from helpers.tiny_models import FAMILIES, save_tiny_model
from transformers import AutoModelForCausalLM

SMALL = ["--prompt-lengths", 8, "--output-lengths", 3, "--concurrency", 1, "--rounds", 1]


@pytest.fixture(autouse=True)
def powercap(tmp_path, monkeypatch):
    """Makes zones, and gives their counters."""
    monkeypatch.setattr(meters, "POWERCAP", tmp_path / "powercap")

    def zone(folder, name, microjoules=0):
        path = meters.POWERCAP / folder
        path.mkdir(parents=True)
        for file, value in (("name", name), ("max_energy_range_uj", 10**8)):
            (path / file).write_text(f"{value}\n")
        (path / "energy_uj").write_text(f"{microjoules}\n")
        return path / "energy_uj"

    return zone


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has no tokenizer, every token ends an answer, and its name is markup."""
    folder = tmp_path_factory.mktemp("bench") / "<b>&\x1b"
    return save_tiny_model(FAMILIES["llama"], folder, eos_token_id=list(range(211)))


def bench(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["bench", *map(str, words), "--threads", "1"]) == status
    return capsys.readouterr()


def test_every_point_is_measured_whole_and_uncached(model, tmp_path, capsys):
    flags = ["--prompt-lengths", "70,9,70", "--output-lengths", "1,5", "--concurrency", "1,3"]
    flags += ["--rounds", 2, "--kv-dir", tmp_path / "kv", "--kv-load", "always", "--out", tmp_path]
    table = bench(capsys, model, *flags)
    result = json.loads(bench(capsys, model, *flags, "--json").out)
    assert result == json.loads((tmp_path / "bench.json").read_text())
    assert "has no RAPL counters" in table.err
    assert [line.split()[:3] for line in table.out.splitlines()].count(["70", "5", "3"]) == 5
    points = result["points"]
    assert [(p["prompt_length"], p["output_length"], p["concurrency"]) for p in points] == [
        (i, o, c) for i in (9, 70) for o in (1, 5) for c in (1, 3)
    ]
    billions = AutoModelForCausalLM.from_pretrained(model).num_parameters() / 1e9
    for point in points:
        tokens, scaled = 2 * point["concurrency"] * point["output_length"], point["per_billion"]
        assert (point["output_tokens"], point["cached_tokens"]) == (tokens, 0)
        assert (point["tpot_seconds"] is None) == (point["output_length"] == 1)
        assert (
            0 < point["ttft_seconds"]["max"] <= point["latency_seconds"]["max"] < point["seconds"]
        )
        assert point["joules_per_token"] is scaled["tokens_per_joule"] is None
        speed = tokens / point["seconds"]
        assert scaled["output_tokens_per_second"] == pytest.approx(speed / billions)
        assert scaled["inverse_ttft"] == pytest.approx(1 / point["ttft_seconds"]["p50"] / billions)


def test_times_are_those_that_a_client_sees(monkeypatch):
    """An engine whose steps take 1 s, and 10 s more for each new prompt."""
    clock, running, prompts = SimpleNamespace(now=100.0), [], []
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Engine:
        open_count = property(lambda _: len(running))

        def variant(self):
            return SimpleNamespace(text=SimpleNamespace(vocabulary=1000))

        def start(self, variant, given, settings, usual, listener):
            prompts.append(given[0].ids)
            running.append([listener, settings.max_tokens])

        def wait_and_deliver(self):
            clock.now += 1 + 10 * sum(left == 4 for _, left in running)
            step, running[:] = running[:], [[hear, left - 1] for hear, left in running if left > 1]
            for hear, left in step:
                hear(Completion(token_ids=[0], finish_reason="length" if left == 1 else None))

    for _ in range(2):
        clients = load.Clients(Engine(), load.Load(6, 4, 2), random.Random(0))
        assert clients.run(3, lambda _: None) == 3 * 24
    times = [list(clients.times[key]) for key in load.TIMES]
    assert times == [[21] * 6, [1] * 6, [1] * 18, [24] * 6]
    assert prompts[:6] == prompts[6:]
    assert len(set(map(tuple, prompts))) == 6


def test_percentiles_equal_those_of_numpy():
    for seed in range(50):
        draw = random.Random(seed)
        values = [draw.expovariate(1) for _ in range(draw.randint(1, 200))]
        expected = [np.mean(values), *np.percentile(values, [0, 50, 90, 99, 100])]
        assert list(load.summarise(values).values()) == pytest.approx(expected)


def test_the_peak_is_each_points_own_where_the_kernel_allows(model, capsys, monkeypatch, tmp_path):
    if not grid._reset_peak():
        pytest.skip("needs a kernel that can reset the peak of memory")
    np.ones(2**27, np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(grid, "_CLEAR_REFS", tmp_path / "none" / "clear_refs")
        kept = json.loads(bench(capsys, model, *SMALL, "--json").out)
    own = json.loads(bench(capsys, model, *SMALL, "--json").out)
    assert ["since the start" in str(result["notes"]) for result in (kept, own)] == [True, False]
    for whole in (kept["points"][0], own):
        assert whole["peak_ram_bytes"] > own["points"][0]["peak_ram_bytes"] + 2**25


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt-lengths", "8,254"], "254 tokens and an answer of 3 do not fit in the model's"),
        (["--max-length", 10], "--max-length of 10"),
        (["--concurrency", "1,0"], "--concurrency: expected a whole number from 1"),
        (["--concurrency", 5000], "from 1 to 4096"),
        (["--output-lengths", "x"], "expected a whole number"),
        (["--output-lengths", ",".join(map(str, range(1, 18)))], "limit of 16"),
        (["--plot", "a.png"], ".html or .svg"),
        (["--plot", "mine.svg"], "so it is kept"),
        (["--out", "mine.svg"], "so it is kept"),
        (["--out", "none/a.json"], "not a folder"),
    ],
)
def test_what_cannot_work_is_refused_first(model, flags, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grid, "LoadedModel", None)
    Path("mine.svg").write_text("<svg/>")
    assert cause in bench(capsys, model, *SMALL, *flags, status=2).err


def test_plots_hold_every_point_and_keep_names_as_text(model, tmp_path, capsys):
    flags = [*SMALL, "--prompt-lengths", "4,8,16", "--concurrency", "1,2", "--max-sequences", 1]
    for name in ("a.html", "a.svg", "a.svg"):
        assert "the plan holds 1" in bench(capsys, model, *flags, "--plot", tmp_path / name).err
        text = (tmp_path / name).read_text()
        assert "&lt;b&gt;&amp;\\x1b" in text
        assert not any(part in text for part in ("<b>", "<script", "href", "url("))
        assert text.count("<title>3 out, 2 at once, 16 prompt tokens: ") == 6
    assert len(ElementTree.parse(tmp_path / "a.svg").findall(".//{*}circle/{*}title")) == 6 * 6
    many = [f"--{name}=1,2,3,4" for name in ("prompt-lengths", "output-lengths", "concurrency")]
    assert "16 lines" in bench(capsys, model, *many, "--plot", tmp_path / "a.svg", status=2).err


def advance(counter, joules):
    """At once, as the meters may read it at any time."""
    new = counter.with_name("new")
    new.write_text(str((int(counter.read_text()) + joules * 10**6) % 10**8))
    new.replace(counter)


def test_rapl_counts_each_socket_and_its_dram_once(powercap):
    zones = {
        powercap("intel-rapl:0", "package-0", 99 * 10**6): 7,
        powercap("intel-rapl:0:0", "core"): 5,
        powercap("intel-rapl:0:1", "dram"): 2,
        powercap("intel-rapl:1", "package-1-die-0"): 10,
        powercap("intel-rapl:1:0", "dram"): 1,
        powercap("intel-rapl:2", "psys"): 40,
        powercap("intel-rapl-mmio:0", "package-0"): 7,
    }
    own = meters.Meters(None)
    for _ in range(2):
        advance(list(zones)[3], 33)
        with own.measuring() as reading:
            for counter, joules in zones.items():
                advance(counter, joules)
        assert reading["joules"] == pytest.approx({"cpu": 17, "dram": 3})
    assert own.notes == []


def test_a_counter_may_wrap_any_number_of_times():
    for seed in range(20):
        steps = random.Random(seed).choices(range(1000), k=50)
        readings = iter(np.cumsum([seed, *steps]) % 1000)
        gauge = meters.counter_gauge(readings.__next__, 1, 1000)
        assert [gauge() for _ in steps] == steps


def test_energy_that_is_known_in_part_is_not_given(powercap):
    first, second = powercap("intel-rapl:0", "package-0"), powercap("intel-rapl:1", "package-1")
    own = meters.Meters(None)
    with own.measuring() as still:
        pass
    with own.measuring() as broken:
        advance(first, 5)
        second.unlink()
    late = meters.Meters(None)
    with late.measuring() as absent:
        advance(first, 5)
    assert still["joules"] is broken["joules"] is absent["joules"] is None
    assert ["stood still" in own.notes[0], "energy_uj" in own.notes[1]] == [True, True]
    assert "not measured" in late.notes[0]


@pytest.fixture
def driver(monkeypatch):
    """C functions with the driver's signatures. CUDA's card 1 is NVML's card 7."""
    state = SimpleNamespace(millijoules=2**40, used=2**33, has_counter=True, samples=0)
    pointer, wide, handle = ctypes.POINTER, ctypes.c_ulonglong, 2**40 + 7
    library = SimpleNamespace()

    def define(name, types, function):
        setattr(library, name, ctypes.CFUNCTYPE(ctypes.c_int, *types)(function))

    def put(target, *values, when=True):
        for at, value in enumerate(values if when else ()):
            target[at] = value
        return 0 if when else 3

    def memory(card, out):
        state.samples += 1
        return put(out, 2**36, 2**36 - state.used, state.used, when=card == handle)

    def energy(card, out):
        return put(out, state.millijoules, when=state.has_counter and card == handle)

    number, card = ctypes.c_int, ctypes.c_void_p
    define("cuInit", [ctypes.c_uint], lambda flags: flags)
    define("cuDeviceGet", [pointer(number), number], lambda out, i: put(out, 10 + i, when=i < 2))
    define(
        "cuDeviceGetPCIBusId",
        [pointer(ctypes.c_char), number, number],
        lambda out, size, device: put(out, *b"0000:%d:00.0\0" % device, when=size >= 13),
    )
    define("nvmlInit_v2", [], lambda: 0)
    define(
        "nvmlDeviceGetHandleByPciBusId_v2",
        [ctypes.c_char_p, pointer(card)],
        lambda bus, out: put(out, handle if bus == b"0000:11:00.0" else 1),
    )
    define("nvmlDeviceGetMemoryInfo", [card, pointer(wide)], memory)
    define("nvmlDeviceGetTotalEnergyConsumption", [card, pointer(wide)], energy)
    define("nvmlDeviceGetPowerUsage", [card, pointer(ctypes.c_uint)], lambda _, o: put(o, 250_000))
    names = ("libcuda.so.1", "libnvidia-ml.so.1")
    monkeypatch.setattr(ctypes, "CDLL", dict.fromkeys(names, library).__getitem__)
    return state


def test_the_card_that_computes_gives_its_energy_and_its_peak(driver):
    with meters.Meters(1).measuring() as reading:
        driver.millijoules, driver.used = driver.millijoules + 2500, 2**34
        seen = driver.samples + 2
        for _ in range(3000):
            time.sleep(0.01 * (driver.samples < seen))
        driver.used = 2**33
    assert reading == {"joules": {"gpu": 2.5}, "peak_vram_bytes": 2**34}
    assert "cuDeviceGet failed with status 3" in meters.Meters(2).notes[1]


def test_a_card_without_a_counter_has_its_power_integrated(driver, monkeypatch):
    driver.has_counter, clock = False, SimpleNamespace(now=5)
    monkeypatch.setattr(meters, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with meters.Meters(1).measuring() as reading:
        clock.now += 2
    assert reading["joules"] == {"gpu": 500}
    gauge = meters.power_gauge(iter([100, 300]).__next__)
    clock.now += 2
    assert gauge() == 400


def test_energy_is_shared_among_the_measured_tokens(model, driver, powercap, capsys, monkeypatch):
    package, run = powercap("intel-rapl:0", "package-0"), load.Clients.run

    def costly(*arguments):
        driver.millijoules += 9000
        advance(package, 3)
        return run(*arguments)

    monkeypatch.setattr(load.Clients, "run", costly)
    monkeypatch.setattr(grid, "card_index", lambda *_: 1)
    [point] = json.loads(bench(capsys, model, *SMALL, "--json").out)["points"]
    assert (point["joules_per_token"], point["tokens_per_joule"]) == pytest.approx((4, 0.25))
    assert "8.00 GiB    4.000    0.2500" in bench(capsys, model, *SMALL).out


def test_the_card_is_the_one_that_the_engine_opens(monkeypatch):
    on_card = {"vram_bytes": 1}
    monkeypatch.setenv("HEADRACE_DEVICE", "cuda:2")
    names = ("auto", "cuda", "cuda:3", "simulated")
    assert [grid.card_index(name, on_card) for name in names] == [2, 0, 3, None]
    monkeypatch.delenv("HEADRACE_DEVICE")
    assert [grid.card_index("auto", plan) for plan in (on_card, {"vram_bytes": 0})] == [0, None]
