"""What is checked. A new GPU feature adds to these, or a part of its own."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from gpu_check.building import BUILD, ROOT, WORK, build, unpack
from gpu_check.runner import CheckError, quoted

# A card holds this many processes with ease.
MOST_PROCESSES = 12
# The parts that benchmarks/gpu.py times.
TIMED = ("infer", "weights", "lora", "speed", "long", "experts", "linear")
# The most seconds that each part may take on a card, in the order of `all`.
LIMITS = {"doctor": 60, "test": 240} | dict.fromkeys(TIMED, 300)
LIMITS |= {"products": 90, "tables": 90, "sanitize": 240}


def in_parallel(action, items, threads):
    pool = ThreadPoolExecutor(max(threads, 1))
    try:
        return list(pool.map(action, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Parts:
    """Each public method is the part of its name."""

    def __init__(self, names, cpu_only):
        self.is_built = False
        self._names, self._cpu_only = names, cpu_only
        self._device = "simulated" if cpu_only else "cuda"
        self._suite = BUILD / "tests/cpp" / ("fake_cuda_tests" if cpu_only else "gpu_tests")
        self._rehearse = ["--rehearse"] if cpu_only else []
        self._processes = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)

    def action(self, name):
        return (lambda runner: self._time(runner, name)) if name in TIMED else getattr(self, name)

    def _benchmark(self, *words):
        script = ROOT / "benchmarks/gpu.py"
        return [sys.executable, script, *words, "--folder", WORK / "models", *self._rehearse]

    def build(self, runner):
        """The card waits for the build in any case, so the models are written meanwhile."""
        unpack()
        targets = [self._suite.name] if {"test", "sanitize"} & set(self._names) else []
        targets += ["gpu_products_bench"] if "products" in self._names else []
        timed = [name for name in self._names if name in TIMED]

        def compile_engine():
            self.is_built = runner.check("engine", lambda: build(runner, targets))

        def write_models():
            runner.check("models", lambda: runner.run(*self._benchmark(*timed, "--prepare")))

        in_parallel(lambda task: task(), [compile_engine, *[write_models] * bool(timed)], 2)

    def doctor(self, runner):
        words = [sys.executable, "-m", "headrace", "doctor", "--device", self._device, "--json"]
        report = json.loads(runner.run(*words, folder=WORK))
        hardware = json.dumps(report["hardware"])
        findings = [f"{each['rate']}: {each['cause']}" for each in report["findings"]]
        found = quoted("\n".join([hardware, *findings]))
        if odd := [kernel["name"] for kernel in report["kernels"] if kernel["status"] != "ok"]:
            raise CheckError(f"these kernels fell back: {', '.join(odd)}{found}")
        return f"the measured rates, as a hardware file has them{found}"

    def _each_test(self, runner, pattern, launcher=(), processes=None, **environment):
        """Each has a process of its own, as a fault on a card spoils all later calls of one."""
        listing = runner.run(self._suite, "--gtest_list_tests", f"--gtest_filter={pattern}")
        names = [
            suite + test
            for suite, tests in re.findall(r"^(\S+\.).*\n((?:  .*\n)+)", listing, re.M)
            for test in re.findall(r"^  (\S+)", tests, re.M)
        ]
        environment |= {"HEADRACE_NEED_GPU": "1", "OMP_NUM_THREADS": "1"}

        def passes(name):
            def run():
                words = [*launcher, self._suite, f"--gtest_filter={name}", "--gtest_brief=1"]
                runner.run(*words, folder=WORK, **environment)

            return runner.check(name, run)

        passed = sum(in_parallel(passes, names, processes or self._processes))
        if passed < max(len(names), 1):
            raise CheckError(f"{passed} of {len(names)} passed")
        return f"{passed} passed"

    def test(self, runner):
        # The other files import references that the host need not have.
        tests = (ROOT / "tests/python").rglob("test_*.py")
        files = sorted(path for path in tests if "pytest.mark.any_device" in path.read_text())
        native = max(self._processes // 3, 1)

        def against_transformers():
            words = [sys.executable, "-m", "pytest", *files, "-p", "no:cacheprovider", "-q"]
            words += [
                "-m",
                "any_device",
                "--device",
                self._device,
                "--tb",
                "short",
                "--show-capture",
                "no",
            ]
            words += ["--continue-on-collection-errors", "--dist", "worksteal"]
            words += ["--numprocesses", max(self._processes - native, 1)]
            words += [] if self._cpu_only else ["--timeout", 120]
            said = runner.run(*words, folder=WORK, OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
            return quoted("\n".join(re.findall(r"^(?:SKIPPED|\d+ passed).*", said, re.M)))

        checks = {
            self._suite.name: lambda: self._each_test(runner, "*", processes=native),
            "against Transformers": against_transformers,
        }
        in_parallel(lambda title: runner.check(title, checks[title]), checks, 2)

    def sanitize(self, runner):
        if self._cpu_only:
            return "not run, as it needs a GPU"
        for tool in ("memcheck", "synccheck", "racecheck"):
            launcher = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
            launcher += ["--kernel-name", "kns=headrace"]
            # Each tensor gets a block of its own, so that a stray access lands outside any.
            runner.check(
                tool,
                lambda launcher=launcher: self._each_test(
                    runner, "CudaKernels.*", launcher, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
                ),
            )
        return None

    def products(self, runner):
        return quoted(runner.run(BUILD / "benchmarks/gpu_products_bench", self._device))

    def tables(self, runner):
        words = [sys.executable, ROOT / "benchmarks/tables.py", "--parts", "gpu", *self._rehearse]
        return quoted(runner.run(*words, folder=WORK))

    def _time(self, runner, name):
        return quoted(runner.run(*self._benchmark(name), folder=WORK))
