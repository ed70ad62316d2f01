"""Random rows from a table, and a graph that trains on one.

ram    beside index_select
disk   from a file that is larger than the budget, beside numpy.memmap and fio, all cold
graph  `headrace graph train` with that file as its features
gpu    onto a card, beside index_select on the host and a copy
"""

import argparse
import json
import mmap
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from headrace import Table
from headrace._engine import format_size, parse_size, resident_bytes

CLASSES = 8


def seconds_of(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def medians(contenders, make_indices, turns):
    """They take turns, each with indices of its own."""
    rounds = [[seconds_of(each, make_indices()) for each in contenders] for _ in range(turns + 2)]
    return [statistics.median(column) for column in zip(*rounds[2:], strict=True)]


def in_ram(_):
    least = float("inf")
    for width in (16, 100, 512):
        rows = torch.ones(2**28 // width, width)
        table = Table(rows)
        for count in (1024, 65536):
            theirs, ours = medians(
                [lambda at, rows=rows: rows.index_select(0, at), table.__getitem__],
                lambda rows=rows, count=count: torch.randint(len(rows), (count,)),
                2**22 // count // 4 + 20,
            )
            least = min(least, theirs / ours)
            print(f"{count:6} rows of {4 * width:4} B: {ours * 1e6:8.1f} us, {theirs / ours:.2f}x")
    return least >= 1


def on_gpu(options):
    device = "cpu" if options.rehearse else "cuda"
    wait = torch.get_device_module(device).synchronize
    least = float("inf")
    for width in (100, 128, 513, 1024):
        rows = torch.ones(2 ** (22 if options.rehearse else 29) // width, width)
        table, count = Table(rows), len(rows) // 8
        staged = torch.empty(count, width, pin_memory=device == "cuda")

        def by_the_host(at, rows=rows, staged=staged):
            torch.index_select(rows, 0, at.cpu(), out=staged).to(device, non_blocking=True)
            wait()

        def make_indices(rows=rows, count=count):
            indices = torch.randint(len(rows), (count,), device=device)
            wait()
            return indices

        theirs, ours = medians([by_the_host, lambda at, t=table: (t[at], wait())], make_indices, 9)
        least = min(least, theirs / ours)
        print(
            f"rows of {4 * width:4} B: {staged.nbytes / ours / 1e9:.1f} GB/s, {theirs / ours:.2f}x"
        )
    return None if options.rehearse else least >= 2


def write_features(options):
    """A node's class is its number's remainder, and shows faintly in its first columns."""
    path = options.folder / "features.npy"
    if path.exists():
        return path
    part = np.random.default_rng(0).standard_normal((2**13, options.width), np.float32)
    rows = options.size // part.nbytes * len(part)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, options.width)}
        np.lib.format.write_array_header_1_0(file, header)
        for seed in range(rows // len(part)):
            noise = np.random.default_rng(seed).standard_normal((len(part), CLASSES))
            part[:, :CLASSES] = noise + np.tile(np.eye(CLASSES), (len(part) // CLASSES, 1))
            file.write(part.data)
        os.fsync(file.fileno())
    return path


def forget(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memmap_rate(path, advice):
    """Few enough rows that what it reads ahead stays within the budget's worth of page cache."""
    forget(path)
    array = np.load(path, mmap_mode="r")
    array._mmap.madvise(advice)
    indices = np.sort(np.random.randint(len(array), size=4096 if advice else 256))
    return len(indices) / seconds_of(array.__getitem__, indices)


def fio_rate(path, read_bytes, jobs, depth):
    words = [
        "fio",
        "--name=rows",
        f"--filename={path}",
        "--readonly",
        "--rw=randread",
        "--direct=1",
    ]
    words += [f"--bs={read_bytes}", "--blockalign=512", "--ioengine=io_uring", "--norandommap"]
    words += [f"--iodepth={depth}", f"--numjobs={jobs}", "--iodepth_batch_submit=16"]
    words += ["--iodepth_batch_complete_max=64", "--randrepeat=0", "--runtime=2", "--time_based"]
    output = subprocess.check_output([*words, "--group_reporting", "--output-format=json"])
    return json.loads(output)["jobs"][0]["read"]["iops"]


def from_disk(options):
    path, count = write_features(options), 16384
    row_bytes = 4 * options.width
    # NumPy's header moves the rows off the sectors, so each takes one more.
    read_bytes = -(-(row_bytes + 128) // 512) * 512
    rates = {"table": [], "reads": [], "memmap": [], "memmap, MADV_RANDOM": []}
    peak = 0
    for _ in range(3):
        for jobs, depth in [(1, 32), (1, 256), (2, 128)]:
            own = rates.setdefault(f"fio, {jobs} x {depth} in flight", [])
            own.append(fio_rate(path, read_bytes, jobs, depth))
        rates["memmap"].append(memmap_rate(path, mmap.MADV_NORMAL))
        rates["memmap, MADV_RANDOM"].append(memmap_rate(path, mmap.MADV_RANDOM))
        forget(path)
        Path("/proc/self/clear_refs").write_text("5")
        table = Table(path, ram=options.ram - resident_bytes() - count * row_bytes - 2**26)
        batches = torch.randint(len(table), (48, count))
        seconds = sum(seconds_of(table.__getitem__, batch) for batch in batches)
        rates["table"].append(batches.numel() / seconds)
        rates["reads"].append(table.stats()["transfers"] / seconds)
        status = Path("/proc/self/status").read_text()
        peak = max(peak, int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024)
        del table
    rate = {name: statistics.median(own) for name, own in rates.items()}
    for name, value in rate.items():
        print(f"{name:24} {value:9,.0f} a second")
    gain = rate["table"] / max(value for name, value in rate.items() if "memmap" in name)
    share = rate["reads"] / max(value for name, value in rate.items() if "fio" in name)
    print(f"{gain:.1f}x memmap, reads at {share:.0%} of fio's, peak memory {format_size(peak)}")
    return gain >= 5 and share >= 0.8 and peak <= options.ram


def train_graph(options):
    import pyarrow
    import pyarrow.csv

    nodes, dice = len(np.load(write_features(options), mmap_mode="r")), np.random.default_rng(0)
    sources = np.repeat(np.arange(nodes), 5)
    # Two edges in three join nodes of one class, and low numbers are hubs.
    targets = (dice.random(len(sources)) ** 2 * (nodes // CLASSES)).astype(int) * CLASSES
    targets += np.where(dice.random(len(sources)) < 2 / 3, sources, sources // CLASSES) % CLASSES
    labelled = dice.choice(nodes, nodes // 40, replace=False)
    for name, columns in [
        ("edges.csv", {"source": sources, "target": targets}),
        ("labels.csv", {"node": labelled, "label": labelled % CLASSES}),
    ]:
        pyarrow.csv.write_csv(pyarrow.table(columns), options.folder / name)
    forget(options.folder / "features.npy")
    run = options.folder / "run"
    shutil.rmtree(run, ignore_errors=True)
    words = [sys.executable, "-m", "headrace", "graph", "train", options.folder, "--out", run]
    start = time.monotonic()
    summary = json.loads(
        subprocess.check_output([*words, "--epochs", "1", "--ram", str(options.ram), "--json"])
    )
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()][:-1]
    total = {key: sum(line[key] for line in lines) for key in lines[0] if key != "warnings"}
    print(
        f"{nodes:,} nodes and {len(sources):,} edges in {time.monotonic() - start:.0f} s: "
        f"{total['seconds'] / len(lines):.3f} s a step, "
        f"{total['wait_seconds'] / total['seconds']:.0%} of it waiting, "
        f"{total['sampled_nodes'] / total['seconds']:,.0f} rows a second, accuracy "
        f"{summary['test_accuracy']:.1%}, peak memory {format_size(summary['peak_ram_bytes'])}"
    )
    return summary["peak_ram_bytes"] <= options.ram and summary["test_accuracy"] > 0.5


def main():
    parts = {"disk": from_disk, "graph": train_graph, "ram": in_ram, "gpu": on_gpu}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=["disk", "graph", "ram"])
    parser.add_argument("--size", type=parse_size, default="8GiB")
    parser.add_argument("--ram", type=parse_size, default="1.5GiB")
    parser.add_argument("--width", type=int, default=512, help="float32 values in a row")
    parser.add_argument("--folder", type=Path, help="keep the files here, for the next run")
    parser.add_argument("--rehearse", action="store_true", help="the gpu part, without one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(exist_ok=True)
        met = {name: parts[name](options) for name in options.parts}
    verdicts = {True: "met", False: "MISSED", None: "only rehearsed"}
    print(", ".join(f"{name}: {verdicts[own]}" for name, own in met.items()))
    return 1 if False in met.values() else 0


if __name__ == "__main__":
    sys.exit(main())
