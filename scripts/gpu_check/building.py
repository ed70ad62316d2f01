"""Packs what a host lacks, and builds there from the pack alone."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from gpu_check.runner import CheckError

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / ".gpu-check"
PACK, BUILD, SITE, HOST = (WORK / name for name in ("pack", "build", "site", "host"))
PACK_LIMIT_BYTES = 50 * 2**20
PACKAGES = [
    "nlohmann-json3-dev",
    "libxxhash-dev",
    "liburing-dev",
    "googletest",
]
# What inference needs beyond host.txt, and the Pythons that it is packed for.
WHEELS = ["pydantic>=2.12,<3", "llguidance>=1.9,<2", "pillow>=11"]
# The references go in the versions that the tests were written for, with what of theirs host.txt
# does not bring. An older Transformers computes some families otherwise.
REFERENCES = ["transformers", "peft", "tomlkit"]
REFERENCES += ["huggingface_hub", "httpx2", "httpcore2", "truststore"]
COMPILED_REFERENCES = ["kernels>=0.19.1,<0.20"]  # As that Transformers asks.
HOST_PYTHON = "3.12"
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# What a build must take from the pack, even where the system has it too.
PACKED_NAMES = re.compile(r"nlohmann|xxh|liburing|gtest|gmock")
# The finder of an editable install, as `make` leaves one, would come before PYTHONPATH.
WITHOUT_EDITABLE_INSTALL = """import sys
sys.meta_path[:] = [each for each in sys.meta_path if "headrace" not in type(each).__module__]
"""


def _download(folder, *words):
    pip = [sys.executable, "-m", "pip", "download", "-q", "--only-binary", ":all:", "-d", folder]
    if subprocess.run([*pip, *words]).returncode != 0:
        sys.exit(f"error: the wheels for {folder} could not be downloaded")


def pack():
    """Copies headers, static libraries, GoogleTest's source and some wheels."""
    listing = subprocess.run(["dpkg", "-L", *PACKAGES], capture_output=True, text=True)
    if listing.returncode != 0:
        sys.exit(f"error: packing needs these Debian packages: {' '.join(PACKAGES)}")
    shutil.rmtree(PACK, ignore_errors=True)
    for path in map(Path, listing.stdout.splitlines()):
        if not path.is_file() or "test" in path.parts:
            continue
        if path.name == "liburing.a":
            target = PACK / "lib" / path.name
        elif re.match(r"/usr/(include|src|share/cmake)/", str(path)):
            target = PACK / path.relative_to("/usr")
        else:
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    for version in {HOST_PYTHON, THIS_PYTHON}:
        for words in (WHEELS, ["--no-deps", *COMPILED_REFERENCES]):
            _download(PACK / "wheels" / version, "--python-version", version, *words)
    pins = re.findall(r"^\S+==\S+", (ROOT / "requirements-dev.txt").read_text(), re.M)
    pinned = {pin.split("==")[0]: pin for pin in pins}
    _download(PACK / "wheels/any", "--no-deps", *(pinned.get(name, name) for name in REFERENCES))
    size = sum(path.stat().st_size for path in PACK.rglob("*"))
    print(f"{PACK}: {size / 2**20:.1f} MiB")
    if size > PACK_LIMIT_BYTES:
        sys.exit("error: that is more than 50 MiB")


def enter_host_environment():
    """Starts this command again, in a virtual environment that has the packages of host.txt."""
    if Path(sys.prefix) == HOST:
        return
    wanted, made = Path(__file__).with_name("host.txt"), HOST / "host.txt"
    python = HOST / "bin/python"
    if not made.exists() or made.read_text() != wanted.read_text():
        print(f"Installing a GPU host's packages in {HOST}", flush=True)
        install = [python, "-m", "pip", "install", "-q", "--no-compile", "-r", wanted]
        for words in ([sys.executable, "-m", "venv", "--clear", HOST], install):
            if subprocess.run(words).returncode != 0:
                sys.exit(f"error: {wanted} could not be installed")
        shutil.copyfile(wanted, made)
    os.environ.pop("PYTHONPATH", None)
    os.execv(python, [python, *sys.argv])


def unpack():
    """All of SITE but the engine."""
    if not PACK.is_dir():
        raise CheckError(f"{PACK} is missing: run `scripts/gpu-check pack` first, and bring it")
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.copytree(ROOT / "python", SITE)
    for kind in (THIS_PYTHON, "any"):
        for wheel in (PACK / "wheels" / kind).glob("*.whl"):
            shutil.unpack_archive(wheel, SITE, "zip")
    (SITE / "sitecustomize.py").write_text(WITHOUT_EDITABLE_INSTALL)


def build(runner, targets):
    flags = [f"-DCMAKE_PREFIX_PATH={PACK}", f"-DPython_EXECUTABLE={sys.executable}"]
    flags += ["-DHEADRACE_PYTHON=ON", "-DHEADRACE_TESTS=ON", "--compile-no-warning-as-error"]
    flags += [f"-DHEADRACE_GTEST_SOURCE={PACK / 'src/googletest'}"]
    # With many cores the build takes as long as its largest group of files.
    flags += [f"-DCMAKE_UNITY_BUILD_BATCH_SIZE={8 if os.cpu_count() >= 8 else 20}"]
    runner.run("cmake", "-G", "Ninja", "-S", ROOT, "-B", BUILD, *flags)
    runner.run("cmake", "--build", BUILD, "--target", "_engine", *targets)
    runner.run("cmake", "--install", BUILD, "--prefix", SITE)
    engine = runner.run(sys.executable, "-c", "import headrace; print(headrace._engine.__file__)")
    if not Path(engine.strip()).is_relative_to(SITE):
        raise CheckError(f"Python loads {engine.strip()}, and not what was built here")

    inputs = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True)
    inputs += (BUILD / "build.ninja").read_text()
    from_system = set(re.findall(r"(?<=\s)/usr/(?:include|lib|share)/\S+", inputs))
    if strays := sorted(filter(PACKED_NAMES.search, from_system)):
        raise CheckError(f"it used {strays[0]}, which a GPU host lacks")
    return "built from the pack alone"
