import gc
import os
import signal
from functools import cache
from pathlib import Path

import pytest
from helpers.support import ROOT, SMALL_MODEL, download, random_rows, write_rows
from helpers.talkers import Talker
from helpers.tiny_models import FAMILIES, save_tiny_model
from helpers.vision import save_vision_model
from huggingface_hub import constants

pytest.register_assert_rewrite("helpers.greedy", "helpers.rounding", "helpers.steps")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="how many runs the kill test kills")
    parser.addoption("--device", default="cpu", help="for the tests that are marked any_device")


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks all that the references have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    """Most tests expect the CPU's exact bits, even on a machine with a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_heard():
    """A shell's background job ignores SIGINT, and so would the runs that the tests interrupt."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def on_the_chosen_device(request, monkeypatch):
    if request.node.get_closest_marker("any_device") is not None:
        monkeypatch.setenv("HEADRACE_DEVICE", request.config.getoption("--device"))


@pytest.fixture(scope="session", autouse=True)
def own_profile_cache(tmp_path_factory):
    """Rates probed beside other tests must not end up in the user's plans.

    xdist's workers share one cache, as each probe takes seconds.
    """
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real chats, templates, configs and graphs."""
    named = os.environ.get("HEADRACE_TEST_DATA")
    folder = Path(named).absolute() if named else ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        assert not named, f"HEADRACE_TEST_DATA: {folder}: no such folder"
        pytest.skip("needs the real data files, which are not in the repository")
    return folder


@pytest.fixture(scope="session")
def small_model():
    return download(SMALL_MODEL)


@pytest.fixture(scope="session")
def smolvlm():
    return download("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def talker_of(tmp_path_factory):
    """By the name of one of TRL's templates."""
    return cache(lambda name: Talker(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """By a name of helpers.vision.VISION. Tests share it, so none may change it."""
    return cache(lambda name: save_vision_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def tiny(tmp_path):
    """A tiny Llama of its own, which the test may damage."""
    return save_tiny_model(FAMILIES["llama"], tmp_path / "tiny")


@pytest.fixture
def token_rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", random_rows(12))
