"""Speculation, int4 and the int8 KV cache on a real model, and resident experts.

A speed is that of the tokens after an answer's first. The sides take turns, prompt by prompt.
"""

import asyncio
import itertools
import json
import math
import os
import re
import secrets
import subprocess
import time
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from unittest import mock

import headrace
from http_load import headrace_command, metric, post, server
from huggingface_hub import snapshot_download
from prompts import KINDS, prompts_of
from serving import MIB, Bench, disk_rate, options_parser, prompt_of, report, run_works
from shapes import write_model

TEMPERATURES = [0, 0.7]
# Without speculation every token costs the same, so a few tell the speed.
PLAIN_TOKENS = 9


def ask(port, prompt, temperature, tokens, **more):
    """Returns the tokens after the first, their seconds, and the text."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "seed": 1}
    body |= {"temperature": temperature, "top_k": 0, "top_p": 1, "min_p": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **more}
    arrivals = []
    status, text = asyncio.run(post(port, "/v1/chat/completions", body, arrivals.append))
    if status != 200:
        raise SystemExit(f"error: a request failed: {text[-400:]}")
    times = [at for at, line in arrivals if re.search(rb'"content": ?"[^"]', line)]
    pieces = re.findall(r'"content": ?("(?:[^"\\]|\\.)*")', text)
    count = int(re.findall(r'"completion_tokens": ?(\d+)', text)[-1])
    return count - 1, arrivals[-1][0] - times[0], "".join(map(json.loads, pieces))


class Side:
    """A server, and the tokens and seconds of its answers by temperature and kind."""

    def __init__(self, port, tokens, is_ours=True):
        self.port, self._tokens, self._is_ours = port, tokens, is_ours
        self._sums = defaultdict(Counter)
        ask(port, "Count to five.", 0, min(tokens, 12))

    def ask(self, prompt, kind, temperature):
        # No answer may be a draft for the next.
        more = {"cache_salt": secrets.token_hex(8)} if self._is_ours else {}
        tokens, seconds, text = ask(self.port, prompt, temperature, self._tokens, **more)
        self._sums[temperature, kind].update(tokens=tokens, seconds=seconds)
        return text if self._is_ours else ""

    def speed(self, temperature, kinds=KINDS):
        total = sum((self._sums[temperature, kind] for kind in kinds), Counter())
        return total["tokens"] / total["seconds"]

    def describe(self, temperature, kinds):
        each = ", ".join(f"{kind} {self.speed(temperature, [kind]):.1f}" for kind in kinds)
        return f"{self.speed(temperature, kinds):.2f} tokens/s ({each})"


class SpeculationBench(Bench):
    @cached_property
    def prompts(self):
        return prompts_of(self.options.data, self.options.prompts, self.options.tuning)

    def folder_of(self, name):
        wanted = ["*.json", "model.safetensors"]
        return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))

    def gguf_of(self, name, type_name):
        file = self.folder / Path(name).name / "bf16.gguf"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            headrace.export(name, out=file, gguf_type="bf16")
        return file if type_name == "bf16" else self.peer.quantise(file, type_name)[0]

    @contextmanager
    def ours(self, *flags, tokens=None):
        with server(headrace_command(self.options.model, "--device", "cpu", *flags)) as port:
            yield Side(port, tokens or self.options.tokens)

    @contextmanager
    def theirs(self, type_name, flash, draft_type, most, least_belief):
        def command(port):
            target = self.gguf_of(self.options.model, type_name)
            words = self.peer.server_command(target, flash, self.threads, 1, port, 2048)
            words += ["-md", self.gguf_of(self.options.draft, draft_type), "-td", self.threads]
            words += ["--spec-type", "draft-simple", "--spec-draft-n-max", most]
            return list(map(str, [*words, "--spec-draft-p-min", least_belief]))

        with server(command) as port:
            yield Side(port, self.options.tokens, is_ours=False)

    def best_of_theirs(self, type_name):
        """Its settings are searched one at a time, on prompts for tuning."""
        prompts, speeds = prompts_of(self.options.data, 3, True), {}

        def speed(settings):
            if settings not in speeds:
                with self.theirs(type_name, *settings) as side:
                    for kind, [prompt] in prompts.items():
                        side.ask(prompt, kind, 0)
                    speeds[settings] = side.speed(0)
            return speeds[settings]

        best = ("on", "Q8_0", 3, 0)
        depths = [(3, 0), (5, 0), (8, 0.4), (16, 0.6)]
        best = max(((*best[:2], *depth) for depth in depths), key=speed)
        best = max(best, ("off", *best[1:]), key=speed)
        return max(best, (best[0], "Q4_0", *best[2:]), key=speed)

    def take_turns(self, sides, kinds=KINDS, count=None):
        for temperature, kind in itertools.product(TEMPERATURES, kinds):
            for prompt in self.prompts[kind][:count]:
                texts = sorted((side.ask(prompt, kind, temperature) for side in sides), key=len)
                if not all(texts[-1].startswith(text.rstrip("\ufffd")) for text in texts):
                    raise SystemExit(f"error: speculation changed an answer: {texts}")

    @staticmethod
    def compare(work, own, other, name, target, kinds=KINDS):
        for temperature in TEMPERATURES:
            theirs = other.speed(temperature, kinds)
            figures = f"{own.describe(temperature, kinds)} against {theirs:.2f} {name}"
            ratio = own.speed(temperature, kinds) / theirs
            report(f"{work}, at temperature {temperature}", figures, ratio, target)

    def resident(self):
        for weights, type_name in (("bf16", "bf16"), ("int8", "Q8_0")):
            flags = ["--weights", weights, "--max-length", 2048, "--kv-tokens", 4096]
            with ExitStack() as stack:
                settings = None if self.options.no_peer else self.best_of_theirs(type_name)
                sides = [
                    self.ours(*flags, "--draft", self.options.draft),
                    self.ours(*flags, "--speculate", "off", tokens=2 * PLAIN_TOKENS),
                    *([self.theirs(type_name, *settings)] if settings else []),
                ]
                own, plain, *peers = sides = list(map(stack.enter_context, sides))
                self.take_turns(sides)
            self.compare(f"{weights} with the draft", own, plain, "plain", 2.2)
            for peer in peers:
                self.compare("  and", own, peer, f"of llama.cpp's {type_name} {settings}", 1.5)

    def editing(self):
        flags = ["--max-length", 2048, "--kv-tokens", 4096, "--speculate"]
        with self.ours(*flags, "ngram") as own, self.ours(*flags, "off", tokens=18) as plain:
            self.take_turns([own, plain], ["editing"])
        self.compare("N-grams alone", own, plain, "plain", 1.8, ["editing"])

    def streamed(self, count=None, plain_tokens=PLAIN_TOKENS):
        limit, file = 1536 * MIB, self.folder_of(self.options.model) / "model.safetensors"
        with (
            self.ours("--ram", limit, "--draft", self.options.draft) as drafted,
            self.ours("--ram", limit) as alone,
            self.ours("--ram", limit, "--speculate", "off", tokens=plain_tokens) as plain,
        ):
            self.take_turns([drafted, alone, plain], count=count)
            peak = max(metric(side.port, "peak_ram_bytes") for side in (drafted, alone, plain))
            read, steps = (metric(plain.port, f"{n}_total") for n in ("weight_read_bytes", "steps"))
        self.compare("Under --ram 1.5GiB with the draft", drafted, plain, "plain", 5)
        self.compare("  with no second model", alone, plain, "plain", 3)
        print(
            f"  Plain decoding read {read / steps * plain.speed(0) / 1e9:.2f} GB/s, of a disk that"
            f" gives {disk_rate(file, 3072 * MIB) / 1e9:.2f}. The highest peak was"
            f" {peak / MIB:.0f} MiB ({'met' if peak <= limit else 'MISSED'})",
            flush=True,
        )

    def slow_disk(self):
        print("With the disk held to 2 GB/s:")
        with mock.patch.dict(os.environ, HEADRACE_DISK_RATE="2GB"):
            self.streamed(self.options.slow_prompts // len(KINDS), 2)

    def beside_off(self, work, draft, streams, turns, **settings):
        """The turns are short and their order changes, as the machine's speed drifts."""
        flags = {"device": "cpu", "max_length": 512, "kv_tokens": 8192}
        ways = {"off": {"speculate": "off"}, "n-grams": {}, "a draft": {"draft": draft}}
        texts = [prompt[:300] for kind in KINDS for prompt in self.prompts[kind]] * 32
        seconds, guesses = Counter(), defaultdict(Counter)
        with ExitStack() as stack:
            open_one = partial(headrace.LLM, self.options.model, **flags)
            sides = deque((n, stack.enter_context(open_one(**own))) for n, own in ways.items())
            for turn in range(turns):
                sides.rotate()
                for name, llm in sides:
                    own = {"seed": turn, "ignore_eos": True, "cache_salt": str(turn), **settings}
                    start = time.perf_counter()
                    for answer in llm.generate(texts[turn * streams :][:streams], **own):
                        guesses[name].update(all=answer.draft_tokens, held=answer.accepted_tokens)
                    seconds[name] += time.perf_counter() - start
        for name in list(ways)[1:]:
            figures = f"{guesses[name]['held']} of {guesses[name]['all']} guesses held"
            report(f"{work}, with {name}", figures, seconds["off"] / seconds[name], 0.97)

    def useless(self):
        """The draft has random weights, and the answers avoid what they have said."""
        if not (draft := self.folder / "random").exists():
            write_model("SmolLM2-135M", draft)
        drawn = {"temperature": 100, "top_k": 20, "presence_penalty": 2, "max_tokens": 24}
        self.beside_off("Where nothing is accepted", draft, 1, 6 * self.options.rounds, **drawn)

    def streams(self):
        greedy = {"temperature": 0, "max_tokens": 48}
        self.beside_off("At 32 streams", self.options.draft, 32, self.options.rounds, **greedy)

    def text(self, characters):
        file = self.folder / "text.txt"
        file.write_text((self.options.data / "eval/wikitext2_test.txt").read_text()[:characters])
        return file

    def perplexity(self, characters, context, **options):
        result = headrace.evaluate(
            self.options.model, self.text(characters), max_length=context, device="cpu", **options
        )
        return result["metrics"]["perplexity"]

    def int4(self):
        file = self.gguf_of(self.options.model, "Q4_K_M")
        flags = {"weights": "int4", "speculate": "off", "device": "cpu", "max_length": 1024}
        with headrace.LLM(self.options.model, **flags) as llm:
            for work, prompt, output, target in (("decoding", 0, 48, 1.4), ("prefill", 512, 0, 2)):
                speed = partial(self.peer.tokens_per_second, file, threads=self.threads)
                ways = [partial(speed, on, prompt=prompt, output=output) for on in ("on", "off")]
                ours = partial(self.in_process, llm, prompt or 1, output or 1, 49_000)
                sides = (ours, max(ways, key=lambda way: way()))
                turns = [[side() for side in sides] for _ in range(self.options.rounds)]
                own, other = map(median, zip(*turns, strict=True))
                report(
                    f"int4 {work}", f"{own:.1f} tokens/s against {other:.1f}", own / other, target
                )
            own = llm.plan["placement"]["weights"]["ram_bytes"]
            bits = 8 * self.peer.quantise(file.with_stem("bf16"), "Q4_K_M")[1]
            own = 8 * own / llm.plan["parameters"]
        report("  its size", f"{own:.2f} bits a weight against {bits:.2f}", bits / own, 1)

    def int4_quality(self):
        """Both score the second half of each window of 512 tokens, as llama.cpp does."""
        text, tokens = self.text(self.options.characters), 512
        file = self.gguf_of(self.options.model, "Q4_K_M")
        words = [self.peer.programs / "llama-perplexity", "-m", file, "-f", text, "-c", tokens]
        words += ["-t", self.threads, "--no-escape"]
        ran = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
        theirs = float(re.search(r"PPL = ([\d.]+)", ran.stdout + ran.stderr)[1])
        own = {
            weights: halves_perplexity(self.folder_of(self.options.model), text, tokens, weights)
            for weights in ("bf16", "int4")
        }
        figures = f"{own['int4']:.3f} against {theirs:.3f}, where bf16 has {own['bf16']:.3f}"
        report("int4's perplexity", figures, theirs / own["int4"], 1)

    def kv(self):
        prompt, speeds = prompt_of(6000, 49_000), defaultdict(list)
        flags = {"device": "cpu", "max_length": 6400, "kv_tokens": 6400, "speculate": "off"}
        for weights in ("bf16", "int8", "int4"):
            with ExitStack() as stack:
                open_one = partial(headrace.LLM, self.options.model, weights=weights, **flags)
                sides = {t: stack.enter_context(open_one(kv_type=t)) for t in ("int8", "bf16")}
                for _, name in itertools.product(range(self.options.rounds + 1), sides):
                    start = time.perf_counter()
                    sides[name].generate(prompt, max_tokens=24, ignore_eos=True, temperature=0)
                    speeds[weights, name].append(24 / (time.perf_counter() - start))
            own, other = (median(speeds[weights, name][1:]) for name in sides)
            figures = f"{own:.1f} tokens/s against {other:.1f}"
            report(f"int8 KV at 6,000 tokens, with {weights} weights", figures, own / other, 1.25)

    def kv_quality(self):
        own, other = (self.perplexity(25_000, 6000, kv_type=name) for name in ("int8", "bf16"))
        figures = f"{own:.3f} against {other:.3f}, or {own / other - 1:+.2%}"
        report("int8 KV's perplexity", figures, 1.005 * other / own, 1)

    def experts(self):
        model = self.folder / "experts"
        if not model.exists():
            write_model("Qwen3-30B-A3B-4-layers", model)
            os.sync()
        flags = {"weights": "int8", "device": "cpu", "max_length": 1024, "speculate": "off"}
        with headrace.LLM(model, **flags) as llm:
            speed, ceiling = self.beside_memory(llm, 24)
            plan = llm.plan
        config = json.loads((model / "config.json").read_text())
        looked_up = config["vocab_size"] * config["hidden_size"]
        each = plan["placement"]["weights"]["ram_bytes"] / plan["parameters"]
        rate = speed * each * (plan["active_parameters"] - looked_up)
        figures = f"{speed:.1f} tokens/s, or {rate / 1e9:.1f} GB/s of {ceiling / 1e9:.1f}"
        report("Resident experts in int8", figures, rate / ceiling, 0.85, "%")


def halves_perplexity(model, text, tokens, weights):
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text.read_text()).ids
    windows = [ids[at : at + tokens] for at in range(0, len(ids) - tokens + 1, tokens)]
    with headrace.LLM(model, weights=weights, device="cpu", max_length=2 * tokens) as llm:
        answers = llm.generate(windows, max_tokens=0, echo=True, logprobs=0)
    scores = [own.logprob for answer in answers for own in answer.logprobs[tokens // 2 + 1 :]]
    return math.exp(-sum(scores) / len(scores))


if __name__ == "__main__":
    WORKS = ["resident", "streamed", "slow_disk", "editing", "useless", "streams"]
    WORKS += ["int4", "int4_quality", "kv", "kv_quality", "experts"]
    parser = options_parser(__doc__, WORKS, 3, 14)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--prompts", type=int, default=30)
    parser.add_argument("--slow-prompts", type=int, default=30, help="of them, for the slow disk")
    parser.add_argument("--tokens", type=int, default=128, help="the most of an answer")
    parser.add_argument("--characters", type=int, default=50_000, help="for the perplexity")
    parser.add_argument("--tuning", action="store_true", help="take other prompts, to tune on")
    parser.add_argument("--no-peer", action="store_true")
    run_works(SpeculationBench, WORKS, parser)
