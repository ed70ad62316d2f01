"""int8 and FP6 beside bf16 and llama.cpp: speed at Qwen2.5-0.5B's shape, and a real perplexity.

AWQ, GPTQ and FP8 checkpoints beside the memory's bandwidth, and beside the values they stand for.
"""

import os
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import headrace
from huggingface_hub import snapshot_download
from prequantised import QUANTISATIONS, save_prequantised, write_prequantised
from serving import Bench, options_parser, report, run_works
from shapes import SHAPES, bytes_of_a_token

PEERS = {"int8": "Q8_0", "fp6": "Q6_K"}
# Tokens in and out, and the least ratio of each pair.
TARGETS = {
    "Decoding": (0, 64, {("fp6", "bf16"): 2, ("fp6", "Q6_K"): 1.1, ("int8", "Q8_0"): 1}),
    "Prefill of 512": (512, 0, dict.fromkeys(PEERS.items(), 1)),
}


class FormatBench(Bench):
    def speed(self):
        ours, theirs, sizes = {}, {}, {}
        with ExitStack() as stack:
            for name in ("bf16", *PEERS):
                llm = headrace.LLM(
                    self.model, weights=name, device="cpu", speculate="off", max_length=1024
                )
                ours[name] = partial(self.in_process, stack.enter_context(llm))
                sizes[name] = llm.plan["placement"]["weights"]["ram_bytes"] / llm.plan["parameters"]
            for name in PEERS.values():
                file, sizes[name] = self.peer.quantise(self.folder / "f16.gguf", name)
                theirs[name] = partial(self.peer.tokens_per_second, file, threads=self.threads)

            def shown(name):
                return f"{name} {rates[name]:.1f} tokens/s ({sizes[name]:.3f} bytes a weight)"

            for work, (prompt, output, targets) in TARGETS.items():
                sides = {name: partial(own, prompt or 1, output or 1) for name, own in ours.items()}
                for name, other in theirs.items():
                    ways = [
                        partial(other, on, prompt=prompt, output=output) for on in ("on", "off")
                    ]
                    sides[name] = max(ways, key=lambda way: way())
                turns = [[side() for side in sides.values()] for _ in range(self.options.rounds)]
                rates = dict(zip(sides, map(median, zip(*turns, strict=True)), strict=True))
                for (own, other), target in targets.items():
                    figures = f"{shown(own)} against {shown(other)}"
                    report(work, figures, rates[own] / rates[other], target)

    def prequantised(self):
        for name in self.options.quantisation or QUANTISATIONS:
            folder = self.folder / f"{self.options.shape}-{name}"
            if not folder.exists():
                write_prequantised(self.options.shape, folder, QUANTISATIONS[name])
                os.sync()
            with headrace.LLM(folder, device="cpu", speculate="off", max_length=1024) as llm:
                speed, ceiling = self.beside_memory(llm)
                prefill = self.in_process(llm, 256, 1)
            rate = speed * bytes_of_a_token(folder)
            work = f"{self.options.shape} in {name}, prefill of 256 at {prefill:.1f} tokens/s"
            figures = f"decoding {speed:.1f}, or {rate / 1e9:.1f} GB/s of {ceiling / 1e9:.1f}"
            if name == "fp8":
                print(f"{work}: {figures}: {rate / ceiling:.0%}", flush=True)
            else:
                report(work, figures, rate / ceiling, 0.75, "%")
            if not self.options.keep:
                shutil.rmtree(folder)

    def score(self, model, **options):
        text = self.folder / "text.txt"
        text.write_text(self.options.text.read_text()[: self.options.characters])
        return headrace.evaluate(model, text, max_length=1024, device="cpu", **options)

    def prequantised_quality(self):
        source = Path(self.options.model)
        if not source.is_dir():
            wanted = ["*.json", "model.safetensors"]
            source = Path(snapshot_download(self.options.model, allow_patterns=wanted))
        for name in self.options.quantisation or QUANTISATIONS:
            checkpoint, plain = save_prequantised(source, self.folder / name, QUANTISATIONS[name])
            exact = self.score(plain, precision="fp32")["metrics"]["perplexity"]
            own = self.score(checkpoint)["metrics"]["perplexity"]
            print(f"Perplexity in {name}: {own:.3f}, {own / exact - 1:+.2%} of its values' in fp32")
            shutil.rmtree(checkpoint)
            shutil.rmtree(plain)

    def quality(self):
        score = partial(self.score, self.options.model)
        plain = score()
        before = plain["metrics"]["perplexity"]
        print(f"Perplexity of {plain['scored_tokens']:,} tokens: bf16 {before:.3f}")
        for name, most in (("int8", 0.005), ("fp6", 0.02)):
            own = score(weights=name)["metrics"]["perplexity"]
            verdict = "met" if own <= before * (1 + most) else "MISSED"
            print(f"  {name} {own:.3f}: {own / before - 1:+.2%} (at most {most:.1%}, {verdict})")


if __name__ == "__main__":
    WORKS = ["speed", "quality", "prequantised", "prequantised_quality"]
    parser = options_parser(__doc__, WORKS, 3, 12)
    parser.add_argument(
        "--shape", choices=SHAPES, default="Qwen2.5-1.5B", help="of the pre-quantised checkpoints"
    )
    parser.add_argument("--quantisation", choices=QUANTISATIONS, action="append")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("../shared/data/eval/wikitext2_test.txt"))
    parser.add_argument("--characters", type=int, default=100_000, help="of it, for the perplexity")
    run_works(FormatBench, WORKS, parser)
