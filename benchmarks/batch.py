"""`headrace batch` in bf16: beside llama.cpp's server on sorted prompts, and streamed from disk."""

import itertools
import json
import random
import subprocess
import sys
import time
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import headrace
from http_load import complete_in_lanes, server
from huggingface_hub import snapshot_download
from llama_peer import TYPES, LlamaCpp
from serving import forget_pages, options_parser, report, run_works
from shapes import write_model

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX, SUFFIX, GROUP, OUTPUT = 2000, 200, 16, 16
SHOTS, QUESTIONS, GSM_OUTPUT = 5, 48, 48
IDS = range(1000, 40_000)


def groups_of(count):
    """Shuffled."""
    draw = random.Random(0)
    prefixes = [draw.choices(IDS, k=PREFIX) for _ in range(count)]
    places = draw.sample(range(count * GROUP), count * GROUP)
    return (prefixes[place // GROUP] + draw.choices(IDS, k=SUFFIX) for place in places)


def read_lines(path, count=None):
    with path.open() as file:
        return list(map(json.loads, itertools.islice(file, count)))


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.threads = headrace._engine.usable_cores()
        self.model = Path(
            snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.safetensors"])
        )
        self.data, self.out = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, prompts, max_tokens):
        body = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        with self.data.open("w") as file:
            for number, prompt in enumerate(prompts):
                line = {"custom_id": str(number), "method": "POST", "url": "/v1/completions"}
                print(json.dumps(line | {"body": body | {"prompt": prompt}}), file=file)

    def command(self, model, *flags):
        self.out.unlink(missing_ok=True)
        words = ["batch", model, self.data, "--out", self.out, "--device", "cpu", "--json", *flags]
        return [sys.executable, "-m", "headrace", *map(str, words)]

    def run(self, model, *flags):
        done = subprocess.run(self.command(model, *flags), capture_output=True, text=True)
        if done.returncode or json.loads(done.stdout)["failed"]:
            sys.exit(f"error: the batch failed: {done.stderr}")
        return json.loads(done.stdout)

    @cached_property
    def peer(self):
        return LlamaCpp(self.options.build.parent / "llama.cpp")

    @cached_property
    def peer_way(self):
        """Its best type and attention, for a suffix after a prefix."""
        self.peer.convert(self.model, self.folder)
        speed = partial(self.peer.tokens_per_second, threads=self.threads, depth=1024)
        ways = itertools.product((self.folder / f"{name}.gguf" for name in TYPES), ("on", "off"))
        return max(ways, key=lambda way: speed(*way, prompt=SUFFIX))

    def side_by_side(self, work, prompts, max_tokens, slots, *flags):
        """Our time includes reading, planning and loading the model. The peer's does not."""
        self.write(prompts, max_tokens)
        order = sorted(range(len(prompts)), key=prompts.__getitem__)

        def theirs(lanes):
            command = partial(self.peer.server_command, *self.peer_way, self.threads, lanes)
            with server(partial(command, context=2304)) as port:
                return complete_in_lanes(port, [prompts[i] for i in order], max_tokens, lanes)

        tried = {lanes: theirs(lanes) for lanes in slots}
        lanes = min(tried, key=lambda lanes: tried[lanes][0])
        turns = [(self.run(self.model, *flags), tried[lanes])]
        turns += [
            (self.run(self.model, *flags), theirs(lanes)) for _ in range(self.options.rounds - 1)
        ]
        own, other = median(t[0]["seconds"] for t in turns), median(t[1][0] for t in turns)
        result, (_, replies) = turns[0]
        tokens = result["prompt_tokens"] + result["output_tokens"]
        if tokens != sum(r["tokens_evaluated"] + r["tokens_predicted"] for r in replies):
            sys.exit("error: the two sides did not see the same tokens")
        file, flash = self.peer_way
        text = f"{tokens / own:,.0f} tokens/s against {tokens / other:,.0f} "
        text += f"({file.stem}, flash attention {flash}, {lanes} slots)"
        report(work, text, other / own, 1.2)
        texts = {
            int(r["custom_id"]): r["response"]["body"]["choices"][0]["text"]
            for r in read_lines(self.out)
        }
        alike = sum(texts[i][:8] == r["content"][:8] for i, r in zip(order, replies, strict=True))
        computed = sum(reply["timings"]["prompt_n"] for reply in replies)
        print(
            f"  prompt tokens computed: {result['computed_prompt_tokens']:,} against {computed:,}. "
            f"{alike} of {len(order)} answers start alike."
        )
        return result

    def groups(self):
        room, prompts = 2 * (PREFIX + GROUP * (SUFFIX + OUTPUT)), list(groups_of(4))
        # With a slot for each group, the peer too computes each prefix once.
        result = self.side_by_side("Four groups", prompts, OUTPUT, [4], "--kv-tokens", room)
        saved = 1 - result["computed_prompt_tokens"] / result["prompt_tokens"]
        best = 1 - (PREFIX / GROUP + SUFFIX) / (PREFIX + SUFFIX)
        text = f"{saved:.2%} of {best:.2%}, with {result['peak_kv_tokens']:,} tokens of KV at most"
        report("  prefill saved", text, saved, best - 0.01, "%")

    def gsm8k(self):
        shots = read_lines(self.options.data / "finetune" / "gsm8k_train.jsonl", SHOTS)
        start = "".join("Question: {question}\nAnswer: {answer}\n\n".format_map(s) for s in shots)
        asked = read_lines(self.options.data / "eval" / "gsm8k_test.jsonl", QUESTIONS)
        prompts = [f"{start}Question: {row['question']}\nAnswer:" for row in asked]
        self.side_by_side(f"{SHOTS}-shot GSM8K", prompts, GSM_OUTPUT, [2, 4, 8])

    def planning(self):
        """The planner alone on the long prompts, and the command up to its plan on short ones."""
        planner, seconds = headrace._engine.BatchPlanner(), 0.0
        for prompt in groups_of(50_000 // GROUP):
            start = time.perf_counter()
            planner.add([prompt], "", 1, OUTPUT)
            seconds += time.perf_counter() - start
        start = time.perf_counter()
        work = planner.plan().workload
        seconds += time.perf_counter() - start
        text = f"{seconds:.1f} s, saving {1 - work.unshared_tokens / work.prompt_tokens:.2%}"
        report("Planning 50,000 prompts of 2,200 tokens, against 10 s", text, 10 / seconds, 1)

        self.write((f"Is {i} a prime number? Answer yes or no." for i in range(50_000)), OUTPUT)
        start = time.perf_counter()
        with subprocess.Popen(
            self.command(self.model), stderr=subprocess.PIPE, text=True
        ) as process:
            started = any(line.startswith("step") for line in process.stderr)
            seconds = time.perf_counter() - start
            process.kill()
        work = "  from the command's start to its first step, on 50,000 lines of text"
        report(work, f"{seconds:.1f} s", started * 10 / seconds, 1)

    def streamed(self):
        model, draw, turns = self.folder / "large", random.Random(0), []
        if not model.exists():
            write_model("Qwen2.5-1.5B", model)
        third = (model / "model.safetensors").stat().st_size // 3
        self.write((draw.choices(IDS, k=24) for _ in range(128)), 4)
        for _ in range(self.options.rounds):
            resident = self.run(model)
            forget_pages(model)
            turns.append((resident, self.run(model, "--ram", third)))
        # Loading is left out, which favours the resident side.
        whole, part = (
            median(r["answering_seconds"] for r in side) for side in zip(*turns, strict=True)
        )
        result, peak = turns[0][1], max(turn[1]["peak_ram_bytes"] for turn in turns)
        tokens = result["prompt_tokens"] + result["output_tokens"]
        text = f"{tokens / part:.1f} tokens/s against {tokens / whole:.1f}, in {result['steps']} "
        text += f"passes, peak {peak / 2**20:.0f} MiB of {third / 2**20:.0f}"
        report(
            "Qwen2.5-1.5B's shape in a third of its size",
            text,
            (peak <= third) * whole / part,
            0.8,
            "%",
        )


if __name__ == "__main__":
    WORKS = ["groups", "gsm8k", "planning", "streamed"]
    parser = options_parser(__doc__, WORKS, 1, 4)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    run_works(Bench, WORKS, parser)
