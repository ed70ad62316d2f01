"""Training and inference on one GPU, beside Transformers or PEFT. The targets are for an H100.

Figures go to standard output as they are measured, and plans and profiles to standard error.
Headrace is imported late, as --prepare runs while it is being built.
"""

import argparse
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from shapes import SHAPES, bytes_of_a_token, miniature_of, write_data, write_model

GIB = 2**30


@dataclass
class Work:
    shape: str
    options: dict = field(default_factory=dict)  # Headrace's.
    quantisation: str | None = None
    # Its weights are a file in RAM, as a mixture is too large for a small disk.
    in_ram: bool = False
    has_peer: bool = True


@dataclass
class Training(Work):
    examples: int = 16
    length: int = 2048
    # The first step loads kernels, and has no update to apply. A work with none has no profile.
    warm_steps: int = 1
    timed_steps: int = 2
    peer_examples: int = 4  # In a micro-batch.
    least_rate: float = 0
    least_ratio: float = 0  # Of the peer's rate, and then in less memory too.

    def miniature(self):
        return replace(self, examples=min(self.examples, 4), length=self.length // 64)


@dataclass
class Inference(Work):
    # Streams, and the tokens of each one's prompt: one more than whole KV blocks hold.
    points: tuple = ((1, 129),)
    tokens: int = 64
    least_rates: dict = field(default_factory=dict)  # By streams, after the shortest prompt.
    least_share: float = 0  # Of the memory's bandwidth, for one such stream.

    def miniature(self):
        points = {(min(streams, 4), min(length, 257)): None for streams, length in self.points}
        return replace(self, points=tuple(points), tokens=8)


_7B = "Qwen2.5-7B"
PARTS = {
    "infer": [
        Inference(
            _7B,
            points=((1, 129), (16, 129), (256, 129), (1, 32769), (16, 4097)),
            least_rates={256: 10_000},
            least_share=0.75,
        )
    ],
    "weights": [
        Inference(_7B, quantisation="awq", has_peer=False, least_share=0.6),
        Inference(_7B, {"weights": "fp6"}, has_peer=False),
        Inference(_7B, {"vram": "8GiB"}, has_peer=False, tokens=8),
    ],
    "lora": [Training(_7B, {"lora": 16, "vram": "24GiB"}, least_ratio=2)],
    "speed": [
        Training(
            _7B, {"vram": "48GiB"}, examples=64, timed_steps=1, peer_examples=2, least_rate=9000
        )
    ],
    "long": [
        Training(
            _7B,
            {"vram": "24GiB", "optimizer": "adamw-8bit"},
            examples=1,
            length=131072,
            warm_steps=0,
            timed_steps=1,
        )
    ],
    "experts": [
        Inference(
            "Qwen3-30B-A3B",
            in_ram=True,
            points=((1, 129), (32, 129)),
            tokens=32,
            least_rates={1: 200},
        ),
        Training("Qwen3-30B-A3B-4-layers", in_ram=True),
    ],
    "linear": [
        Inference("Qwen3.5-0.8B", points=((1, 129), (64, 129), (1, 8193))),
        Training("Qwen3.5-0.8B", {"lora": 16}, examples=8),
    ],
}


def for_rehearsal(work):
    options = work.options | {"vram": "256MiB"}
    return replace(work.miniature(), shape=miniature_of(work.shape), options=options)


def stored_model(work, folder):
    """Written once, and whole or not at all."""
    model = folder / "-".join(filter(None, [work.shape, work.quantisation]))
    if not model.exists():
        partial = model.with_name(f"{model.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        if work.quantisation:
            from prequantised import QUANTISATIONS, write_prequantised

            write_prequantised(work.shape, partial, QUANTISATIONS[work.quantisation])
        else:
            write_model(work.shape, partial)
        os.sync()
        partial.rename(model)
    return model


@contextmanager
def model_in_ram(work, folder):
    # Not every build of Python has os.memfd_create.
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"model", 0), "wb") as file:
        folder.mkdir()
        (folder / "model.safetensors").symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        yield write_model(work.shape, folder)


@dataclass
class Side:
    """What one process reported."""

    name: str
    rates: dict = field(default_factory=dict)  # By point. None where memory ran out.
    facts: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)
    peak_bytes: int | None = None

    def hear(self, figure, on_card):
        self.faults += figure.pop("faults", [])
        self.facts |= figure
        if "rate" not in figure:
            return
        point = (figure["streams"], figure["length"]) if "streams" in figure else None
        self.rates[point] = figure["rate"]
        words = ["out of memory"]
        if figure["rate"] is not None:
            words = [f"{figure['rate']:,.1f} tokens/s"]
            words += [f"{figure['busy']:.0%} busy"] if on_card else []
        if figure.get("driver_busy"):
            words.append(f"{figure['driver_busy']:.0%} by the driver")
        if "prefill_rate" in figure:
            words.append(f"prefill {figure['prefill_rate']:,.0f} tokens/s")
        print(f"  {self.name}{describe(point)}: {', '.join(words)}", flush=True)


def describe(point):
    return " at {} x {:,}".format(*point) if point else ""


def measure(name, function, job):
    """The peak is the driver's, so it counts the same things for both sides."""
    from headrace.bench.meters import Card, Meters

    side, card = Side(name), None if job["rehearse"] else 0
    before = 0 if card is None else Card(card).used_bytes()
    words = [sys.executable, Path(__file__).with_name("gpu_sides.py"), function, json.dumps(job)]
    with (
        Meters(card).measuring() as reading,
        subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as child,
    ):
        for line in child.stdout:
            if line.startswith("{"):
                side.hear(json.loads(line), card is not None)
    if child.returncode != 0:
        side.faults.append(f"it ended with status {child.returncode}")
    if reading["peak_vram_bytes"]:
        side.peak_bytes = reading["peak_vram_bytes"] - before
        print(f"  {name}: {side.peak_bytes / GIB:.1f} GiB of the card", flush=True)
    return side


def targets(work, ours, peer, model):
    """Each one's text, and whether it is met."""
    from headrace._engine import parse_size

    if "vram" in work.options and ours.peak_bytes:
        yield (
            f"within --vram {work.options['vram']}",
            ours.peak_bytes <= parse_size(work.options["vram"]),
        )
    if isinstance(work, Inference):
        shortest = work.points[0][1]
        for streams, least in work.least_rates.items():
            rate = ours.rates.get((streams, shortest)) or 0
            yield f"{least:,} tokens/s{describe((streams, shortest))}", rate >= least
        if work.least_share and (rate := ours.rates.get((1, shortest))):
            most = ours.facts["bytes_per_second"]
            share = rate * bytes_of_a_token(model) / most
            text = f"one stream reads {share:.0%} of {most / 1e9:,.0f} GB/s"
            yield f"{text}, against {work.least_share:.0%}", share >= work.least_share
    elif rate := ours.rates.get(None):
        error = rate / ours.facts["planned_rate"] - 1
        if work.warm_steps:  # The plan is not for a first step.
            yield f"the plan's step time is off by {error:+.0%}, against 20%", abs(error) <= 0.2
        if work.least_rate:
            yield f"{work.least_rate:,} tokens/s", rate >= work.least_rate
        if work.least_ratio and (theirs := peer.rates.get(None)):
            yield f"{work.least_ratio}x {peer.name}", rate >= work.least_ratio * theirs
            yield "in less memory", (ours.peak_bytes or 0) < (peer.peak_bytes or 0)


def compare(work, model, scratch, rehearse):
    """Returns whether nothing failed and, on a card, every target is met."""
    kind = "infer" if isinstance(work, Inference) else "train"
    job = asdict(work) | {"config": SHAPES[work.shape], "model": str(model), "rehearse": rehearse}
    job["options"]["device"] = "simulated" if rehearse else "cuda"
    title = "decoding, at streams x context"
    if isinstance(work, Training):
        title = f"training on {work.examples} x {work.length:,} tokens a step"
        data = write_data(work.shape, scratch / "data.jsonl", [work.length] * work.examples)
        job |= {"data": str(data), "run": str(scratch / "run")}
    flags = [f"--{name} {value}" for name, value in work.options.items()]
    print(*filter(None, [work.shape, work.quantisation, *flags]), f"- {title}", flush=True)

    ours = measure("Headrace", f"{kind}_ours", job)
    peer = Side("PEFT" if "lora" in work.options else "Transformers")
    if work.has_peer:
        peer = measure(peer.name, f"{kind}_peer", job)
    for point, theirs in peer.rates.items():
        if theirs and ours.rates.get(point):
            print(f"  {ours.rates[point] / theirs:.2f}x {peer.name}{describe(point)}")
    passed = not ours.faults and not peer.faults
    for side in (ours, peer):
        for fault in dict.fromkeys(side.faults):
            print(f"  {side.name} FAILED: {fault}")
    for text, is_met in targets(work, ours, peer, model):
        print(f"  {text}: {'only rehearsed' if rehearse else 'met' if is_met else 'MISSED'}")
        passed = passed and (is_met or rehearse)
    return passed


def run(work, options):
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        scratch = Path(name)
        if not work.in_ram:
            return compare(work, stored_model(work, options.folder), scratch, options.rehearse)
        with model_in_ram(work, scratch / "model") as model:
            return compare(work, model, scratch, options.rehearse)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--folder", type=Path, required=True, help="keeps the models: 23 GB")
    parser.add_argument("--prepare", action="store_true", help="only write the models")
    parser.add_argument("--rehearse", action="store_true", help="tiny models, simulated")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    works = [work for part in options.parts for work in PARTS[part]]
    if options.rehearse:
        works = list(map(for_rehearsal, works))
    if options.prepare:
        for work in works:
            if not work.in_ram:
                stored_model(work, options.folder)
        return 0
    results = [run(work, options) for work in works]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
