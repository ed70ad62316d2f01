"""What a user sees of a GPU, on the fake CUDA of tests/cpp/fake_cuda.

The engine's own kernels cannot be launched there, so they fail their checks and the references run.
"""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys

import headrace
import pytest
from helpers.support import ROOT, read_rows, run_cli, run_json

BUILT = ROOT / "build/dev/tests/cpp"


@pytest.fixture(scope="module")
def card():
    """Gives the environment of a process that has the stand-in, with these settings."""
    library = BUILT / "fake_cuda/libcuda.so.1"
    if not library.exists():
        pytest.skip("needs the C++ tests' build with nvcc, which `make test` makes")

    def environment(**settings):
        usual = os.environ | {"LD_PRELOAD": str(library), "HEADRACE_DEVICE": ""}
        settings["dry"] = 10**6  # Only the probes are that large.
        return usual | {f"FAKE_CUDA_{key.upper()}": str(value) for key, value in settings.items()}

    return environment


@pytest.fixture
def job(tiny, token_rows, tmp_path):
    return ["train", tiny, token_rows, "--out", tmp_path / "run", "--batch-tokens", 200]


def one_message(result, status):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    (message,) = re.findall(r"^error: .*", result.stderr, re.M | re.S)
    assert len(message.splitlines()) == 2
    return " ".join(message.split())


def test_without_a_driver_cuda_is_refused_and_auto_takes_the_cpu(job):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("needs a machine without NVIDIA's driver")
    message = one_message(run_cli(*job, "--device", "cuda"), 2)
    assert "--device cuda: no NVIDIA driver was found" in message
    said = run_cli(*job, env=os.environ | {"HEADRACE_DEVICE": ""}).stderr
    assert "cpu, " in said


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"driver": 12040}, "runs CUDA up to 12.4, but the installed torch needs 13 Update the"),
        ({"capability": 75}, "the Stand-in has compute capability 7.5"),
        ({"start_error": 803}, "(CUDA error 803) The driver was updated"),
        ({"mib": 501}, "cuda:0 is out of memory"),
    ],
)
def test_an_unusable_card_stops_cuda_and_makes_auto_warn(settings, cause, card, job):
    refusal = run_cli(*job, "--device", "cuda", env=card(**settings))
    assert cause in one_message(refusal, 1 if "mib" in settings else 2)
    result = run_cli(*job, env=card(**settings))
    assert result.returncode == 0
    assert "the GPU cannot be used, so the CPU computes" in result.stderr
    assert cause in " ".join(result.stderr.split())


def test_a_card_that_is_not_there_is_refused(card, job):
    refusal = run_cli(*job, "--device", "cuda:1", env=card())
    assert "there is no GPU 1 The last one is --device cuda:0" in one_message(refusal, 2)


def test_the_doctor_shows_each_kernel_the_link_and_the_page_lock(card, tmp_path):
    report = run_json("doctor", env=card(lock_mib=100))
    statuses = {
        each["name"]: each["status"] for each in report["kernels"] if each["device"] != "cpu"
    }
    assert (statuses["linear"], statuses["attention"], statuses["rope"]) == ("ok", "ok", "mismatch")
    assert report["hardware"]["link"]["bytes_per_second"] > 0
    assert report["devices"][1].items() >= {"name": "cuda:0", "page_locked_bytes": 0}.items()
    assert "page_lock_limit_bytes" in report["devices"][1]
    causes = " ".join(finding["cause"] for finding in report["findings"])
    assert "refused to page-lock" in causes
    assert "rope runs its slower reference" in causes


@pytest.mark.parametrize(
    ("settings", "status", "cause"),
    [
        ({"lock_mib": 0}, 2, "the driver refused to page-lock"),
        ({"taken_mib": 8000}, 1, "cuda:0 is out of memory"),
    ],
)
def test_memory_that_is_refused_gives_one_message(settings, status, cause, card, job):
    assert cause in one_message(run_cli(*job, env=card(**settings)), status)


def test_after_an_error_in_mid_run_the_same_command_goes_on(card, job, tiny, token_rows, tmp_path):
    words = [*job, "--steps", 6, "--save-every", 1, "--precision", "fp32", "--vram", "2GiB"]
    run_json("plan", tiny, "--precision", "fp32", env=card())  # The probe makes copies too.
    message = one_message(run_cli(*words, env=card(fail_after=150)), 1)
    assert "cuda:0 failed: CUDA error: uncorrectable ECC error" in message
    again = run_cli(*words, "--json", env=card())
    assert "resumed" in again.stderr
    assert "norm runs its slower reference on cuda:0" in again.stderr
    assert 0 < json.loads(again.stdout)["peak_vram_bytes"] <= 2 * 2**30
    recipe = {"steps": 6, "batch_tokens": 200, "precision": "fp32"}
    headrace.train(tiny, token_rows, out=tmp_path / "cpu", **recipe)
    actual, expected = (read_rows(tmp_path / run / "metrics.jsonl") for run in ("run", "cpu"))
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in actual] == pytest.approx(
            [line[key] for line in expected], 1e-4
        )


@pytest.mark.any_device
def test_no_kernel_falls_back_to_its_reference(tiny):
    with headrace.LLM(tiny) as llm:
        assert llm.plan["warnings"] == []


def test_the_metrics_have_the_time_in_which_the_card_ran_kernels(card, job, tmp_path):
    driver = {"LD_LIBRARY_PATH": str(BUILT / "fake_nvml")}
    run_json(*job, "--steps", 4, env=card(copy_microseconds=20000) | driver)
    lines = read_rows(tmp_path / "run" / "metrics.jsonl")
    kernels, seconds = (sum(line[key] for line in lines) for key in ("kernel_seconds", "seconds"))
    assert 0 < kernels <= 1.01 * seconds / 4


def test_a_card_gets_the_nvrtc_of_torchs_wheels_with_its_builtins(card, tiny):
    script = (
        "import headrace, sys\n"
        "headrace.LLM(sys.argv[1], device='cuda')\n"
        "print(open('/proc/self/maps').read())"
    )
    maps = subprocess.check_output([sys.executable, "-c", script, tiny], env=card(), text=True)
    loaded = set(re.findall(r"(\S+)/(libnvrtc[\w-]*)\.so", maps))
    assert {name for _, name in loaded} == {"libnvrtc", "libnvrtc-builtins"}
    assert all("-packages/nvidia/" in folder for folder, _ in loaded)


def test_a_process_can_use_the_cpu_and_then_the_card(card, tiny, token_rows, tmp_path):
    script = (
        "import headrace, sys\n"
        "for device in ('cpu', 'cuda'):\n"
        "    headrace.train(*sys.argv[1:3], out=f'{sys.argv[3]}/{device}', device=device, steps=1)"
    )
    words = [sys.executable, "-c", script, tiny, token_rows, tmp_path]
    result = subprocess.run(words, env=card(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "cuda:0, Stand-in" in result.stderr
