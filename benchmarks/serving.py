"""Inference in bf16 beside llama.cpp, at the shapes of Qwen2.5 with random weights.

Their answers repeat themselves, so speculation is off.
"""

import argparse
import itertools
import json
import mmap
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from statistics import harmonic_mean, median

import headrace
from http_load import complete_all, headrace_command, metric, server
from llama_peer import TYPES, LlamaCpp
from shapes import write_model

STREAMS, STREAM_PROMPT, STREAM_OUTPUT = 32, 32, 96
MIB = 2**20
DRAW = random.Random(0)


def prompt_of(length, vocabulary=100_000):
    return DRAW.choices(range(1000, vocabulary), k=length)


def report(work, figures, ratio, target, unit="x"):
    shown = (lambda value: f"{value:.0%}") if unit == "%" else (lambda value: f"{value:.2f}x")
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{work}: {figures}: {shown(ratio)} (at least {shown(target)}, {verdict})", flush=True)


def forget_pages(folder):
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(path, size):
    """The best of several ways to read the start of this file into memory, and do nothing else."""
    memory = mmap.mmap(-1, min(size, 1024 * MIB), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory[::4096] = bytes(len(memory) // 4096)
    file, view = os.open(path, os.O_RDONLY | os.O_DIRECT), memoryview(memory)

    def rate(piece, depth):
        def read(at):
            return os.preadv(file, [view[at % len(view) :][:piece]], at)

        with ThreadPoolExecutor(depth) as pool:
            start = time.perf_counter()
            return sum(pool.map(read, range(0, size, piece))) / (time.perf_counter() - start)

    best = max(rate(2 * MIB, 16), rate(4 * MIB, 4), rate(16 * MIB, 3))
    os.close(file)
    return best


def reading_seconds(trace):
    """From asking for the first block to the arrival of the last."""
    events = json.loads(trace.read_text())["traceEvents"]
    reads = [e for e in events if e["name"] == "KV blocks" and "read" in e["cat"]]
    return (max(e["ts"] + e["dur"] for e in reads) - min(e["ts"] for e in reads)) / 1e6


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.threads = headrace._engine.usable_cores()

    @cached_property
    def peer(self):
        return LlamaCpp(self.options.build.parent / "llama.cpp")

    @cached_property
    def model(self):
        model = self.folder / "small"
        if not model.exists():
            self.peer.add_vocabulary(write_model("Qwen2.5-0.5B", model, eos_token_id=151643))
            self.peer.convert(model, self.folder)
            os.sync()
        return model

    def side_by_side(self, ours, theirs):
        """Finds llama.cpp's best type and attention, and then takes the medians of turns."""
        ways = list(itertools.product((self.folder / f"{t}.gguf" for t in TYPES), ("on", "off")))
        file, flash = max(ways, key=lambda way: theirs(*way))
        turns = [(ours(), theirs(file, flash)) for _ in range(self.options.rounds)]
        own, other = (median(side) for side in zip(*turns, strict=True))
        text = f"{own:.1f} tokens/s against {other:.1f} ({file.stem}, flash attention {flash})"
        return own, text, own / other

    def in_process(self, llm, prompt, output, vocabulary=100_000):
        def seconds():
            start = time.perf_counter()
            llm.generate(prompt_of(prompt, vocabulary), max_tokens=output, ignore_eos=True)
            return time.perf_counter() - start

        return 2 * max(prompt, output) / (seconds() + seconds())

    def prefill(self):
        with headrace.LLM(self.model, device="cpu", speculate="off") as llm:
            theirs = partial(self.peer.tokens_per_second, threads=self.threads, prompt=512)
            _, text, ratio = self.side_by_side(partial(self.in_process, llm, 512, 1), theirs)
        report("Prefill of 512 tokens", text, ratio, 1.2)

    def beside_memory(self, llm, tokens=6):
        """Tokens a second, and the memory's bytes a second. Turns are short, as both drift."""
        program = self.options.build / "benchmarks" / "bandwidth_bench"
        with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:

            def ceiling():
                os.write(reader.stdin.fileno(), b"\n")
                return float(reader.stdout.readline())

            turns = [
                (ceiling(), self.in_process(llm, 1, tokens))
                for _ in range(16 * self.options.rounds)
            ]
        ceiling, speed = map(harmonic_mean, zip(*turns, strict=True))
        return speed, ceiling

    def decode(self):
        with headrace.LLM(self.model, device="cpu", speculate="off") as llm:
            theirs = partial(self.peer.tokens_per_second, threads=self.threads, output=48)
            _, text, ratio = self.side_by_side(partial(self.in_process, llm, 1, 48), theirs)
            speed, ceiling = self.beside_memory(llm)
            rate = speed * 2 * llm.plan["parameters"]
        report("Decoding one stream", text, ratio, 1.0)
        text = f"{rate / 1e9:.1f} GB/s of {ceiling / 1e9:.1f}"
        report("  its share of the memory's bandwidth", text, rate / ceiling, 0.85, "%")

    def streams(self):
        def speed(command_for):
            with server(command_for) as port:
                complete_all(port, [prompt_of(8)], 2)
                prompts = [prompt_of(STREAM_PROMPT) for _ in range(STREAMS)]
                seconds, tokens = complete_all(port, prompts, STREAM_OUTPUT)
            return (tokens + STREAMS * STREAM_PROMPT) / seconds

        def theirs(file, flash):
            return speed(partial(self.peer.server_command, file, flash, self.threads, STREAMS))

        ours = partial(speed, headrace_command(self.model, "--device", "cpu", "--speculate", "off"))
        report(f"{STREAMS} streams over HTTP", *self.side_by_side(ours, theirs)[1:], 1.3)

    def restore(self):
        prefix, trace, turns = prompt_of(4096), self.folder / "trace.json", []
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            flags = ["--device", "cpu", "--speculate", "off", "--kv-dir", cache, "--trace", trace]

            def first_token():
                forget_pages(Path(cache))
                with server(headrace_command(self.model, *flags)) as port:
                    seconds, _ = complete_all(port, [prefix + prompt_of(16)], 1)
                    names = ("kv_loaded_bytes_total", "kv_load_seconds_total")
                    return seconds, *(metric(port, name) for name in names)

            cold, _, _ = first_token()
            for _ in range(self.options.rounds):
                seconds, size, with_checks = first_token()
                disk = disk_rate(next(Path(cache).rglob("blocks")), int(size))
                turns.append((seconds, size / reading_seconds(trace), size / with_checks, disk))
        warm, rate, checked, disk = map(median, zip(*turns, strict=True))
        text = f"{warm * 1e3:.0f} ms against {cold:.1f} s"
        report("First token after 4,096 cached and 16 new ones", text, cold / warm, 100)
        text = f"{rate / 1e9:.2f} GB/s ({checked / 1e9:.2f} with the checks) of {disk / 1e9:.2f}"
        report("  its reads' share of the disk's rate", text, rate / disk, 0.8, "%")

    def larger(self):
        model, times, rates, disks = self.folder / "large", [], [], []
        if not model.exists():
            write_model("Qwen2.5-7B", model)
        forget_pages(model)
        with server(
            headrace_command(model, "--device", "cpu", "--speculate", "off", "--ram", "3GiB")
        ) as port:
            for _ in range(self.options.rounds):
                before = metric(port, "weight_read_bytes_total")
                seconds, tokens = complete_all(port, [prompt_of(4)], 3)
                rates.append((metric(port, "weight_read_bytes_total") - before) / seconds)
                times.append(seconds / tokens)
                disks.append(disk_rate(model / "model.safetensors", 4096 * MIB))
            peak = metric(port, "peak_ram_bytes") / 2**30
        rate, disk = median(rates), median(disks)
        text = f"{median(times):.1f} s a token, peak {peak:.2f} GiB, "
        text += f"{rate / 1e9:.2f} GB/s of {disk / 1e9:.2f}"
        report("Qwen2.5-7B under --ram 3GiB", text, rate / disk if peak <= 3 else 0, 0.8, "%")


def options_parser(description, works, rounds, gigabytes):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=works, action="append")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--build", type=Path, default=Path("build/dev"))
    parser.add_argument("--keep", type=Path, help=f"a folder to keep {gigabytes} GB of models in")
    return parser


def run_works(bench_type, works, parser):
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.build) as folder:
        bench = bench_type(options, options.keep or Path(folder))
        bench.folder.mkdir(exist_ok=True)
        for work in options.only or works:
            getattr(bench, work)()


if __name__ == "__main__":
    WORKS = ["prefill", "decode", "streams", "restore", "larger"]
    run_works(Bench, WORKS, options_parser(__doc__, WORKS, 3, 19))
