"""Held-out results of the small model before and after about 100,000 tokens of tuning."""

# ruff: noqa: RUF001  (Chinese punctuation is meant)
import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from opencc import OpenCC

EXAMPLES = Path(__file__).parents[1] / "examples"


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def headrace(*words):
    command = [sys.executable, "-m", "headrace", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout)


class Bench:
    """What it has finished stays in its folder, so a second start goes on from there."""

    def __init__(self, options):
        self.model, self.data, self.folder = options.model, options.data, options.folder
        self.folder.mkdir(parents=True, exist_ok=True)

    def write(self, name, rows):
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def train(self, name, model, data, recipe, *flags):
        out = self.folder / name
        job = [model, *data, "--config", EXAMPLES / recipe, "--out", out, *flags]
        summary = headrace("train", *job)
        keys = ("tokens", "steps", "rounds", "kept_rounds", "eval_loss_before", "eval_loss")
        keys += ("eval_reward_margin", "eval_reward_accuracy")
        self.show(name, {key: summary[key] for key in keys if key in summary})
        return out / "model"

    def score(self, name, model, data, *flags):
        out = self.folder / f"eval-{name}.json"
        if not out.exists():
            headrace("eval", model, data, "--out", out, *flags)
        self.show(name, json.loads(out.read_text())["metrics"])

    @staticmethod
    def show(name, figures):
        print(f"  {name:<24}" + ", ".join(f"{key} {value:.6g}" for key, value in figures.items()))

    def sft(self):
        print("\nSFT on facts about Super Bowl LIX")
        held_out = self.data / "finetune" / "prompt_completion_valid.jsonl"
        data = [self.data / "finetune" / "prompt_completion_train.jsonl"]
        tuned = self.train(
            "sft", self.model, data, "chat-sft.yaml", "--steps", 106, "--eval-data", held_out
        )
        for name, model in (("sft-before", self.model), ("sft-after", tuned)):
            self.score(
                name, model, held_out, "--metrics", "perplexity,bleu,rouge", "--max-tokens", 64
            )

    def rounds(self):
        """The rounds are chosen on one set of papers, and the result is scored on another."""
        print("\n--keep-if-better on SciTLDR")
        rows = read_rows(self.data / "finetune" / "summarise_scitldr.jsonl")
        rows = [row | {"system": "Summarise this abstract in one sentence."} for row in rows]
        random.Random(0).shuffle(rows)
        data, test = [self.write("papers", rows[:400])], self.write("papers-test", rows[450:550])
        flags = ["--eval-data", self.write("papers-held-out", rows[400:450])]
        flags += ["--schedule", "constant", "--epochs", 1]
        in_rounds = [*flags, "--keep-if-better", "--round-examples", 50]
        models = {
            "before": self.model,
            "plain": self.train("plain", self.model, data, "chat-sft.yaml", *flags),
            "rounds": self.train("rounds", self.model, data, "chat-sft.yaml", *in_rounds),
        }
        for name, model in models.items():
            self.score(
                f"papers-{name}", model, test, "--metrics", "perplexity,rouge", "--max-tokens", 64
            )

    def language(self):
        """Questions come in Simplified characters. Answers are made from them by OpenCC."""
        print("\nThree stages towards Traditional Chinese")
        folder, convert = self.data / "multilingual", OpenCC("s2tw").convert
        lines = (folder / "mgsm_zh_hans.tsv").read_text().splitlines()
        problems = [line.split("\t") for line in lines]
        answers = [
            (question, f"题目是：{question}答案为 {number}。") for question, number in problems
        ]
        chats = [{"prompt": question, "completion": convert(text)} for question, text in answers]
        pairs = [
            {
                "prompt": [{"role": "user", "content": question}],
                "chosen": [{"role": "assistant", "content": convert(text)}],
                "rejected": [{"role": "assistant", "content": text}],
            }
            for question, text in answers
        ]
        stages = [
            ("1-pretrain", sorted(folder.glob("zh_hant_*.txt")), []),
            ("2-sft", [self.write("chats", chats[:200])], []),
            (
                "3-dpo",
                [self.write("pairs", pairs[:120])],
                ["--eval-data", self.write("pairs-held-out", pairs[200:220])],
            ),
        ]
        prompts = self.write("prompts", [{"prompt": question} for question, _ in answers[200:]])
        flags = ["--script", "Hant", "--max-tokens", 128]
        model = self.model
        self.score("script-before", model, prompts, *flags)
        for name, data, more in stages:
            model = self.train(name, model, data, f"language/{name}.yaml", *more)
            self.score(f"script-{name}", model, prompts, *flags)


def main():
    works = ["sft", "rounds", "language"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=works, nargs="+", default=works)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--folder", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    if not options.data.is_dir():
        sys.exit(f"error: this needs the public data in {options.data}")
    sys.stdout.reconfigure(line_buffering=True)
    bench = Bench(options)
    for work in options.only:
        getattr(bench, work)()


if __name__ == "__main__":
    main()
