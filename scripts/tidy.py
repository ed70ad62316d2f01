"""Runs clang-tidy on every C++ file of a build. Usage: tidy.py CLANG_TIDY BUILD_FOLDER

Nearly all of clang-tidy's time goes to the headers of torch and of the standard library. So the
files of each target are checked as one unit, which reads those headers once.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path


def sources_in(file: str) -> list[str]:
    """A file that CMake made for a unity build stands for those that it includes."""
    return re.findall(r'#include "(.+)"', Path(file).read_text()) if "/Unity/" in file else [file]


def units(build: Path) -> dict[tuple[str, tuple[str, ...]], list[str]]:
    """The source files, by target and flags."""
    found = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        # The CUDA kernels are checked where the tests compile them as C++.
        if "cmake_pch" in entry["file"] or entry["file"].endswith(".cu"):
            continue
        # clang cannot read GCC's precompiled header.
        command = re.sub(r"-Winvalid-pch|-include \S+|-Werror| -o .*", "", entry["command"])
        target = re.findall(r"CMakeFiles/(\w+)\.dir", entry["command"])[-1]
        found[target, tuple(shlex.split(command)[1:])].extend(sources_in(entry["file"]))
    return found


def main() -> int:
    program, build = sys.argv[1], Path(sys.argv[2])

    def check(number: int, unit: tuple[tuple[str, tuple[str, ...]], list[str]]) -> int:
        (target, flags), files = unit
        # A target whose files differ in their flags is several units.
        joined = build / f"tidy_{number}_{target}.cpp"
        joined.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
        command = [program, "--quiet", "--config-file=.clang-tidy", joined, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        print(
            result.stdout + result.stderr if result.returncode else f"{target}: clean", flush=True
        )
        return result.returncode

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return int(any(list(pool.map(check, count(), units(build).items()))))


if __name__ == "__main__":
    sys.exit(main())
