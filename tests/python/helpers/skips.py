"""`--strict-skips`: a test that skips for a reason not listed here fails.

So a model that does not download, a missing llama-server or Redis, or a C++ helper that was not
built cannot pass for a success.
"""

import shutil

import pytest

# What a machine that runs every other test may still lack, or have.
EXPECTED = {
    "needs two GPUs",
    "needs a machine without NVIDIA's driver",
    "needs a disk with less than 2 TiB free",
    "needs a kernel that can reset the peak of memory",
    "needs the real data files, which are not in the repository",
    "needs ollama on the PATH",
}
if not shutil.which("nvcc"):
    EXPECTED.add("needs the C++ tests' build with nvcc, which `make test` makes")


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


def _judged(report, config):
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in EXPECTED:
            report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)
