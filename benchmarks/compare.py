"""Runs Headrace and its peers in turn, each in a process of its own, and prints the ratios."""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from headrace import _engine
from headrace.hub import ModelSource

HERE = Path(__file__).parent
CPU_INFO = Path("/proc/cpuinfo").read_text()
# Without bf16 instructions, PyTorch's bf16 products are many times slower than its fp32 ones.
PEER_PRECISIONS = ["fp32", "bf16"] if "bf16" in CPU_INFO else ["fp32"]
KEEP_FREED_MEMORY = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**35))
THREADS = _engine.usable_cores()
LENGTH = 512


@dataclass
class Side:
    seconds: list = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def time(self):
        return median(self.seconds)


def run_process(side, arguments, environment=None, ranks=None):
    """Returns the lines of its output. Its peak memory is the kernel's count, of the largest rank.

    With a number of `ranks`, each has one thread.
    """
    if ranks and ranks > 1:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
        arguments = [*launcher, "--master-addr", "127.0.0.1", *arguments]
        environment = (environment or {}) | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, [*arguments, "--threads", 1 if ranks else THREADS])]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(
            command, stdout=out, stderr=errors, env=os.environ | (environment or {})
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-4000:]}")
        side.peak_bytes = max(side.peak_bytes, usage.ru_maxrss * 1024)
        return out.read().splitlines()


def measure_peaks(precision):
    return [_engine.measure_peak(getattr(_engine.Precision, precision), THREADS) for _ in range(3)]


def verdict(text, value, target, form="{:.2f}x"):
    outcome = "met" if value >= target else "MISSED"
    print(f"  {text}: {form.format(value)} (target {form.format(target)}, {outcome})")


class Bench:
    def __init__(self, options, folder):
        self.options = options
        self.folder = folder
        self.config = json.loads((ModelSource(options.model).folder / "config.json").read_text())
        self.data = folder / "data.jsonl"
        self.peaks = {"fp32": [], "bf16": []}

    def write_data(self, rows):
        self.data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def write_token_rows(self, batch):
        draw = random.Random(0)
        ids = range(self.config["vocab_size"])
        count = batch * (self.options.steps + 1)
        self.write_data({"input_ids": draw.choices(ids, k=LENGTH)} for _ in range(count))

    def headrace(self, side, *flags, ranks=None):
        """Returns the run's summary and the seconds of each step."""
        out = self.folder / "run"
        job = ["-m", "headrace", "train", self.options.model, self.data, "--out", out]
        summary = json.loads(
            run_process(
                side, [*job, "--no-shuffle", "--json", "--save-every", 0, *flags], ranks=ranks
            )[-1]
        )
        lines = (out / "metrics.jsonl").read_text().splitlines()
        shutil.rmtree(out)
        return summary, [json.loads(line)["seconds"] for line in lines]

    def peer(self, sides, name, flags, environment=None, warm_up=1, ranks=None):
        for precision in PEER_PRECISIONS:
            side = sides.setdefault(f"{name} ({precision})", Side())
            job = [HERE / "peer.py", self.options.model, self.data, "--precision", precision]
            side.seconds += json.loads(run_process(side, [*job, *flags], environment, ranks)[-1])[
                warm_up:
            ]

    def sample_peaks(self):
        for precision, samples in self.peaks.items():
            samples += measure_peaks(precision)

    @staticmethod
    def table(title, tokens, sides):
        print(f"\n{title}")
        for name, side in sides.items():
            spread = f"{min(side.seconds):.1f} to {max(side.seconds):.1f} s"
            memory = _engine.format_size(side.peak_bytes)
            print(f"  {name:<48}{tokens / side.time:7.1f} tokens/s  {memory:>9}  {spread}")

    @staticmethod
    def speed_up(sides, prefix):
        best = min(side.time for name, side in sides.items() if name.startswith(prefix))
        return best / sides["Headrace"].time

    def operations_per_token(self):
        """Forward and backward: the products, and the causal half of attention."""
        hidden, layers = self.config["hidden_size"], self.config["num_hidden_layers"]
        keys = hidden * self.config["num_key_value_heads"] // self.config["num_attention_heads"]
        layer = hidden * (2 * hidden + 2 * keys + 3 * self.config["intermediate_size"] + LENGTH)
        return 6 * (layers * layer + hidden * self.config["vocab_size"])

    def dense(self):
        self.write_token_rows(4)
        sides = {"Headrace": Side()}
        for _ in range(self.options.rounds):
            for name, flags in [("Transformers", []), ("Transformers, compiled", ["--compile"])]:
                self.peer(sides, name, ["--batch", 4, *flags])
                self.sample_peaks()
                _, seconds = self.headrace(sides["Headrace"], "--batch-tokens", 4 * LENGTH)
                sides["Headrace"].seconds += seconds[1:]
                self.sample_peaks()
                self.peer(sides, f"{name}, tuned malloc", ["--batch", 4, *flags], KEEP_FREED_MEMORY)
        self.table("4 x 512 tokens a step, all labelled", 4 * LENGTH, sides)
        verdict("against Transformers as it comes", self.speed_up(sides, "Transformers ("), 1.4)
        verdict("against its best run", self.speed_up(sides, "Transformers"), 1.1)
        rate = self.operations_per_token() * 4 * LENGTH / sides["Headrace"].time
        # Where the CPU multiplies bf16 pairs faster, that is the ceiling.
        peak = max(median(samples) for samples in self.peaks.values())
        verdict(f"{rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s at peak", rate / peak, 0.7, "{:.0%}")

    def lora(self, batch=4, compiles=True):
        self.write_token_rows(batch)
        sides, tokens = {"Headrace": Side()}, batch * LENGTH
        job = ["--batch", batch, "--lora", 16]
        for _ in range(self.options.rounds):
            for name, flags, environment in [
                ("PEFT", [], None),
                ("PEFT, tuned malloc", [], KEEP_FREED_MEMORY),
                ("PEFT, compiled, tuned malloc", ["--compile"], KEEP_FREED_MEMORY),
            ][: 3 if compiles else 2]:
                _, seconds = self.headrace(
                    sides["Headrace"], "--batch-tokens", tokens, "--lora", 16
                )
                sides["Headrace"].seconds += seconds[1:]
                self.peer(sides, name, job + flags, environment)
        self.table(f"LoRA of rank 16 on every projection, {batch} x 512 tokens", tokens, sides)
        verdict("against PEFT as it comes", self.speed_up(sides, "PEFT ("), 1.4)
        verdict("against its best run", self.speed_up(sides, "PEFT"), 1.4)

    def ranks(self):
        self.write_token_rows(4)
        runs = {
            "Headrace": (2, []),
            "one rank": (1, []),
            "split sequences": (2, ["--sequence-parallel", 2]),
        }
        sides = {name: Side() for name in runs}
        for _ in range(self.options.rounds):
            for name, (ranks, flags) in runs.items():
                _, seconds = self.headrace(
                    sides[name], "--batch-tokens", 4 * LENGTH, *flags, ranks=ranks
                )
                sides[name].seconds += seconds[1:]
            self.peer(sides, "DDP, tuned malloc", ["--batch", 4], KEEP_FREED_MEMORY, ranks=2)
        self.table("Two ranks of one thread, 4 x 512 tokens a step", 4 * LENGTH, sides)
        verdict("against one such rank", self.speed_up(sides, "one rank"), 1.7)
        verdict("against Transformers with DDP", self.speed_up(sides, "DDP"), 1)

    def chats(self):
        """TRL takes 8 chats a step. Headrace gets the step size that also makes ten steps."""
        self.write_data(map(json.loads, self.options.chats.read_text().splitlines()[:80]))
        rows = run_process(
            Side(), ["-m", "headrace", "data", self.options.model, self.data, "--json"]
        )
        lengths = [len(json.loads(row)["input_ids"]) for row in rows]
        size = next(
            size for size in range(sum(lengths) // 10, 2**20) if count_steps(lengths, size) <= 10
        )
        sides = {"Headrace": Side()}
        for _ in range(self.options.rounds):
            # With loading and export, which holds the last update.
            summary, _ = self.headrace(sides["Headrace"], "--batch-tokens", size)
            sides["Headrace"].seconds.append(summary["seconds"])
            self.peer(sides, "TRL", ["--trl"], warm_up=0)
        title = f"{summary['steps']} steps on {len(lengths)} chats of {self.options.chats.name}"
        self.table(title, sum(lengths), sides)
        verdict("against TRL", self.speed_up(sides, "TRL"), 2.2)

    def capped(self):
        self.write_token_rows(8)
        sides = {"Headrace": Side()}
        for _ in range(self.options.rounds):
            _, seconds = self.headrace(sides["Headrace"], "--batch-tokens", 4096, "--ram", "1.5GiB")
            sides["Headrace"].seconds += seconds[1:]
            self.peer(sides, "Transformers, checkpointing", ["--batch", 8, "--checkpointing"])
        self.table("4,096 tokens a step, Headrace with --ram 1.5GiB", 4096, sides)
        verdict("the cap over the peak", 1.5 * 2**30 / sides["Headrace"].peak_bytes, 1)
        verdict("against Transformers", self.speed_up(sides, "Transformers"), 1)


def count_steps(lengths, size):
    steps, room = 0, 0
    for length in lengths:
        if length > room:
            steps, room = steps + 1, size
        room -= length
    return steps


def main():
    works = ["dense", "lora", "chats", "capped", "ranks"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=works, nargs="+", default=works)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=Path, required=True, help="JSONL of 80 or more")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each side gets")
    parser.add_argument("--steps", type=int, default=3, help="timed in a turn, after one warm-up")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    name = re.search(r"model name\s*: (.*)", CPU_INFO)
    print(f"{options.model} on {name[1] if name else os.uname().machine}, {THREADS} threads")
    # Not under /tmp, which may be in RAM.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=HERE.parent / "build") as folder:
        bench = Bench(options, Path(folder))
        for work in options.only:
            getattr(bench, work)()


if __name__ == "__main__":
    main()
