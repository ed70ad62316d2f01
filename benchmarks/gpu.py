"""Training and inference at the shape of Qwen2.5-7B on one GPU. The targets are for an H100."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import headrace
from shapes import write_data, write_model

GIB = 2**30
# Steps, examples in each, their length, and --vram in GiB.
JOBS = {"speed": (4, 64, 2048, 48), "long": (2, 1, 131072, 24)}


def train(options, folder):
    steps, examples, length, vram = JOBS[options.job]
    name, device = "Qwen2.5-7B", "cuda"
    if options.rehearse:
        name, device, length, vram = "Mistral-7M", "simulated", length // 32, 1
    model = write_model(name, folder / "model")
    data = write_data(name, folder / "data.jsonl", [length] * (steps * examples))
    words = ["train", model, data, "--out", folder / "run", "--device", device, "--save-every", 0]
    words += ["--vram", f"{vram}GiB", "--batch-tokens", examples * length]
    subprocess.run([sys.executable, "-m", "headrace", *map(str, words)], check=True)
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    plan = json.loads((folder / "run" / "plan.json").read_text())
    return [json.loads(line) for line in lines], plan


def infer(options, folder):
    """There is no target yet: it fails only if a kernel falls back, or a prompt is not cached."""
    name, device, vram = "Qwen2.5-7B", "cuda", "8GiB"
    if options.rehearse:
        name, device, vram = "Mistral-7M", "simulated", "64MiB"
    model, passed = write_model(name, folder / "model"), True

    def rate(prompts, max_tokens):
        start = time.perf_counter()
        answers = llm.generate(prompts, max_tokens=max_tokens, ignore_eos=True)
        tokens = len(prompts) * max(max_tokens, len(prompts[0]))
        return f"{tokens / (time.perf_counter() - start):,.1f} tokens/s", answers[0].cached_tokens

    for title, settings, tokens in (
        ("resident", {}, 64),
        ("resident in FP6", {"weights": "fp6"}, 64),
        (f"under --vram {vram}", {"vram": vram}, 8),
    ):
        with headrace.LLM(model, device=device, max_length=4096, **settings) as llm:
            rate([[1] * 64], 2)
            print(title, *llm.plan["warnings"], sep="\n")
            for streams in (1, 4, 16, 64):
                print(f"  decoding {streams}:", rate([[i] for i in range(streams)], tokens)[0])
            prompt = list(range(4000))
            print("  prefill of 4,000:", rate([prompt], 1)[0])
            passed = passed and rate([prompt], 1)[1] > 3900 and not llm.plan["warnings"]
    return 0 if passed else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*JOBS, "infer"])
    parser.add_argument("--folder", type=Path, default=Path(), help="needs 32 GB, and scratch")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, simulated")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if options.job == "infer":
            return infer(options, Path(folder))
        steps, plan = train(options, Path(folder))

    def total(key):
        """The first step loads kernels, and has no update to apply."""
        return sum(step[key] for step in steps[1:])

    speed, busy = total("tokens") / total("seconds"), 1 - total("wait_seconds") / total("seconds")
    print(f"\n{speed:,.0f} tokens/s (planned {plan['tokens_per_second']:,.0f}), {busy:.1%} busy")
    checks = {"every loss is finite": all(not step.get("skipped") for step in steps)}
    for tier in ("ram", "vram"):
        if (peak := steps[-1].get(f"peak_{tier}_bytes")) is not None:
            limit = plan[f"{tier}_limit_bytes"]
            checks[f"{peak / GIB:.2f} GiB is within --{tier} {limit / GIB:.2f}GiB"] = peak <= limit
    if options.job == "speed" and not options.rehearse:
        checks |= {"9,000 tokens/s": speed >= 9000, "90% busy": busy >= 0.9}
    for text, holds in checks.items():
        print(f"{text}: {'met' if holds else 'MISSED'}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
