"""Loads libtorch from the installed torch wheel.

`import torch` would take seconds and hundreds of megabytes of the memory budget, for Python
modules that the engine does not use.
"""

import ctypes
import importlib
import importlib.util
import re
import sys
from pathlib import Path


def _folder_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ImportError(f"Headrace needs {module}, which is not installed")
    return Path(spec.origin).parent


def _installed_version(torch: Path) -> str:
    if "torch" in sys.modules:
        return str(sys.modules["torch"].__version__)
    source = torch / "version.py"
    found = source.is_file() and re.search(r"__version__ = ['\"](.+?)['\"]", source.read_text())
    return found[1] if found else "an unknown version"


def _load() -> None:
    torch = _folder_of("torch")
    # The part after "+" names the accelerator, which makes no difference to the C++ interface.
    built = (_folder_of("headrace._engine") / "torch_version.txt").read_text().strip().split("+")[0]
    installed = _installed_version(torch)
    if installed.split("+")[0] != built:
        raise ImportError(
            f"Headrace was built for torch {built}, but torch {installed} is installed\n"
            f"  Run: pip install torch=={built}"
        )
    try:
        ctypes.CDLL(str(torch / "lib" / "libtorch_cpu.so"))
    except OSError:
        # Its own dependencies are somewhere unusual, and torch knows how to look for them.
        importlib.import_module("torch")


_load()
