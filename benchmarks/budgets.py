"""Training in small budgets, the planner's accuracy, and the lean optimizers' quality."""

import argparse
import json
import multiprocessing
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from compare import Side, run_process, verdict
from headrace._engine import format_size
from shapes import SHAPES, write_data, write_model
from turns import time_in_turns

GIB = 2**30


@dataclass
class Run:
    summary: dict
    plan: dict
    steps: list
    peak_bytes: int

    @classmethod
    def take(cls, out):
        """Reads a run's folder, and removes it."""
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        plan = json.loads((out / "plan.json").read_text())
        shutil.rmtree(out)
        return cls({}, plan, steps, steps[-1]["peak_ram_bytes"])

    def later(self, key):
        """The first step has no update to apply, so it is not typical."""
        return median(line[key] for line in self.steps[1:] or self.steps)

    def tier(self, purpose, tier="ram"):
        return self.plan["placement"][purpose][f"{tier}_bytes"]


def at_most(text, value, limit, form):
    outcome = "met" if value <= limit else "MISSED"
    print(f"  {text}: {form(value)} (at most {form(limit)}, {outcome})")


def percent(value):
    return f"{value:.1%}"


class Bench:
    def __init__(self, options, folder):
        self.options = options
        self.folder = folder

    def job(self, name, lengths):
        model = self.folder / name
        if not model.exists():
            # A child's peak memory counts from this process's size, so torch stays out of it.
            writer = multiprocessing.Process(target=write_model, args=(name, model))
            writer.start()
            writer.join()
        return [model, write_data(name, self.folder / "data.jsonl", lengths), "--no-shuffle"]

    @staticmethod
    def words(job, out, *flags):
        return ["-m", "headrace", "train", *job, "--out", out, "--json", "--save-every", 0, *flags]

    def train(self, job, *flags, environment=None):
        out, side = self.folder / "run", Side()
        summary = json.loads(run_process(side, self.words(job, out, *flags), environment)[-1])
        return replace(Run.take(out), summary=summary, peak_bytes=side.peak_bytes)

    @staticmethod
    def plan(*words):
        command = [sys.executable, "-m", "headrace", "plan", *map(str, words), "--json"]
        return subprocess.run(command, capture_output=True, text=True)

    def fits(self, title, job, *flags, ram_gib=2):
        run = self.train(job, "--ram", f"{ram_gib}GiB", *flags)
        print(
            f"\n{title}: {run.summary['seconds']:.0f} s from load to export, a step in "
            f"{run.later('seconds'):.0f} s (planned {run.plan['step_seconds']:.0f}), "
            f"{format_size(run.plan['disk_bytes'])} of scratch"
        )
        at_most("peak memory", run.peak_bytes, ram_gib * GIB, format_size)

    def large(self):
        job = self.job("Qwen2.5-1.5B", [256] * 2)
        self.fits("Qwen2.5-1.5B's shape, two steps of 256 tokens", job, "--batch-tokens", 256)
        shutil.rmtree(job[0])

    def lora(self):
        job = self.job("Qwen2.5-7B", [256] * 2)
        title = "LoRA of rank 16 at Qwen2.5-7B's shape, two steps of 256 tokens"
        self.fits(title, job, "--batch-tokens", 256, "--lora", 16, ram_gib=3)
        shutil.rmtree(job[0])

    def long(self):
        self.fits("SmolLM2's shape, one 16,384-token sequence", self.job("SmolLM2-135M", [16384]))

    def offload(self):
        job = self.job("Qwen2.5-0.5B", [512] * 8 * (self.options.steps + 1))
        job += ["--batch-tokens", 4096]
        whole = json.loads(self.plan(*job, "--save-every", 0).stdout)
        held = {purpose: tiers["ram_bytes"] for purpose, tiers in whole["placement"].items()}
        # Each budget has room for all else, and for the buffers that stream what is left out.
        sides = {
            "optimizer": ("keep", held["optimizer"] - GIB // 5, 0.92),
            "activations": ("spill", held["activations"] * 0.7, 0.95),
        }
        print("\nQwen2.5-0.5B's shape, 8 x 512 tokens a step")
        for purpose, (fate, less_bytes, target) in sides.items():
            ram = int(whole["ram_bytes"] - less_bytes)
            flags = {"all in RAM": [], f"{purpose} on disk": ["--activations", fate, "--ram", ram]}
            outs = {self.folder / name: own for name, own in flags.items()}
            commands = {out: self.words(job, out, *own) for out, own in outs.items()}
            seconds = time_in_turns(commands, self.options.steps)
            runs = [Run.take(out) for out in outs]
            for out, run in zip(outs, runs, strict=True):
                print(
                    f"  {out.name:<20}{4096 / seconds[out]:5.1f} tokens/s ({seconds[out]:.1f} s, "
                    f"planned {run.plan['step_seconds']:.1f}), peak {format_size(run.peak_bytes)}; "
                    f"{purpose}: {format_size(run.tier(purpose))} in RAM and "
                    f"{format_size(run.tier(purpose, 'disk'))} on disk; "
                    f"{run.plan['recomputed_blocks']} blocks recomputed"
                )
            resident, streamed = seconds.values()
            verdict(f"speed with {purpose} on disk", resident / streamed, target, "{:.1%}")
        saved = runs[0].peak_bytes - runs[1].peak_bytes
        verdict("cut in the activations' memory", saved / held["activations"], 0.5, "{:.0%}")

    def mixes(self):
        draw = random.Random(0)
        names = [name for name in SHAPES if not name.startswith("Qwen2.5")]
        print("\nThe plan against the run, probing afresh each time")
        time_errors, memory_errors, over = [], [], 0
        for index in range(self.options.mixes):
            name = names[index % len(names)]
            heavy = name in ("SmolLM2-135M", "GPT-2")
            tokens = draw.choice([256, 512, 1024] if heavy else [1024, 2048, 4096])
            length = draw.choice([tokens // 8, tokens // 2, tokens])
            lengths = [length] * (3 * tokens // length)
            job = [*self.job(name, lengths), "--batch-tokens", tokens, "--save-every", 0]
            job += draw.choice([[], [], ["--optimizer", "adamw-8bit"], ["--precision", "fp32"]])
            most = json.loads(self.plan(*job).stdout)["ram_bytes"] / 2**20 + 20
            least = int(self.plan(*job, "--ram", 1).stderr.split()[-1].removesuffix("MiB."))
            ram = round(least * (most / least) ** draw.choice([0, 0.15, 0.3, 0.5, 0.75, 1]))
            cache = {"XDG_CACHE_HOME": str(self.folder / f"cache{index}")}
            run = self.train(job, "--ram", f"{ram}MiB", environment=cache)
            time_errors.append(run.plan["step_seconds"] / run.later("seconds") - 1)
            memory_errors.append(run.plan["ram_bytes"] / run.peak_bytes - 1)
            over += run.peak_bytes > ram * 2**20
            print(
                f"  {name:<13}{tokens // length:>2} x {length:<5}{' '.join(job[8:]):<11}"
                f"--ram {ram:>4}MiB  peak {run.peak_bytes / 2**20:5.0f} ({memory_errors[-1]:+.1%})"
                f"  step {run.later('seconds'):5.2f} s ({time_errors[-1]:+.0%})"
                f"  {run.plan['limited_by']}"
            )
        at_most("runs over --ram", over, 0, str)
        at_most("largest error in memory", max(map(abs, memory_errors)), 0.1, percent)
        at_most("median error in step time", median(map(abs, time_errors)), 0.15, percent)

    def planning(self):
        print("\n`headrace plan`, with the profile cached")
        subprocess.run([sys.executable, "-m", "headrace", "doctor"], capture_output=True)
        times = {}
        for config in sorted((self.options.data / "configs").glob("*.json")):
            start = time.monotonic()
            if self.plan(config).returncode == 0:
                times[config.stem] = time.monotonic() - start
        print("  " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in times.items()))
        at_most(f"slowest of {len(times)}", max(times.values()), 5, "{:.1f} s".format)

    def optimizers(self):
        chats = self.options.data / "finetune"
        job = [self.options.model, chats / "openai_messages_train.jsonl"]
        job += ["--eval-data", chats / "openai_messages_valid.jsonl", "--batch-tokens", 600]
        job += ["--steps", self.options.quality_steps, "--lr", self.options.lr]
        print(f"\nHeld-out loss after {self.options.quality_steps} steps of up to 600 tokens")
        losses = {}
        for optimizer in ("adamw", "adamw-bf16", "adamw-8bit"):
            summary = self.train(job, "--optimizer", optimizer).summary
            losses[optimizer] = summary["eval_loss"]
            print(f"  {optimizer:<12}{summary['eval_loss_before']:.4f} to {losses[optimizer]:.4f}")
        for optimizer in ("adamw-bf16", "adamw-8bit"):
            gap = abs(losses[optimizer] / losses["adamw"] - 1)
            at_most(f"{optimizer} against adamw", gap, 0.02, "{:.2%}".format)


def main():
    works = ["planning", "mixes", "large", "lora", "long", "offload", "optimizers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=works, nargs="+", default=works)
    parser.add_argument("--steps", type=int, default=1, help="timed in each offloading run")
    parser.add_argument("--mixes", type=int, default=25)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quality-steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    # Not in /tmp, which may be in RAM. It takes up to 30 GiB.
    with tempfile.TemporaryDirectory(dir="build") as folder:
        bench = Bench(options, Path(folder).absolute())
        for work in options.only:
            if work in ("planning", "optimizers") and not options.data.is_dir():
                print(f"\nSkipped {work}, which needs {options.data}")
            else:
                getattr(bench, work)()


if __name__ == "__main__":
    main()
