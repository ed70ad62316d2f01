"""With --strict-skips, as in CI, only the listed reasons may skip a test."""

import pytest

TESTS = """
import pytest

def test_expected():
    pytest.skip("needs two GPUs")

def test_in_the_body():
    pytest.skip("needs a model")

@pytest.mark.skipif(True, reason="needs a program")
def test_by_a_mark():
    pass
"""


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [([], {"skipped": 4}), (["--strict-skips"], {"skipped": 1, "failed": 1, "errors": 2})],
)
def test_an_unexpected_skip_fails_only_when_asked(flags, outcomes, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    pytester.makepyfile(test_some=TESTS, test_all="import pytest; pytest.importorskip('no_such')")
    result = pytester.runpytest("-p", "helpers.skips", "--continue-on-collection-errors", *flags)
    result.assert_outcomes(**outcomes)
