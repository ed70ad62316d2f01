"""Runs the recipe of examples/speech on AN4, and scores it on unseen speakers.

    python benchmarks/media/osum.py an4.tar.xz WORK

The time is that of the three `train` commands, from start to export. Scoring comes on top.
`--set 1:lr=1e-3` changes a flag of a stage.
"""

import argparse
import json
import random
import sys
import tarfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean

import headrace
import yaml
from headrace.speech.errors import WordErrorRate

RECIPE = Path(__file__).parents[2] / "examples" / "speech"
sys.path[:0] = [str(RECIPE), str(Path(__file__).parents[1])]
import prepare  # noqa: E402
from budgets import at_most, percent  # noqa: E402
from compare import verdict  # noqa: E402

TEXT, SEX = ("text",), ("sex",)
SYSTEM = yaml.safe_load((RECIPE / "1-tagged.yaml").read_text())["system"]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def error_rate(outputs, clips):
    judge = WordErrorRate()
    for output, clip in zip(outputs, clips, strict=True):
        judge.add(output, [clip["text"]])
    return judge.result(len(clips))["wer"]


def with_shuffled_audio(clips):
    """Each gets the recording of another."""
    order = random.Random(0).sample(clips, len(clips))
    others = order[1:] + order[:1]
    return [clip | {"audio": other["audio"]} for clip, other in zip(order, others, strict=True)]


class Bench:
    def __init__(self, options):
        self.options, self.work, self.spent_seconds = options, options.work, 0
        with tarfile.open(options.an4) as archive:
            archive.extractall(self.work / "an4", filter="data")
        manifest = next((self.work / "an4").rglob("train.jsonl"))
        self.trained = prepare.read_clips(manifest)
        self.unseen = prepare.read_clips(manifest.with_name("test.jsonl"))
        assert {c["speaker"] for c in self.trained}.isdisjoint(c["speaker"] for c in self.unseen)
        self.unseen = self.unseen[: options.clips]
        if options.clips:
            prepare.write_rows(manifest, self.trained[: 4 * options.clips])
        self.data = prepare.prepare(manifest, self.work / "data")

    def train(self, name, model):
        given = (word.partition(":") for word in self.options.set)
        own = dict(pair.split("=", 1) for stage, _, pair in given if stage == name[0])
        job = {"model": model, "config": RECIPE / f"{name}.yaml", "save_every": 0} | own
        if self.options.steps:
            job |= {"steps": self.options.steps}
        out, start = self.work / name, time.monotonic()
        headrace.train(data=self.data[name], out=out, **job)
        taken, steps = time.monotonic() - start, lines_of(out / "metrics.jsonl")
        self.spent_seconds += taken
        tokens = json.loads((out / "data.json").read_text())["tokens"]
        epochs = sum(line["tokens"] for line in steps) / tokens
        print(
            f"\n{name}: {len(steps):,} steps, {epochs:.1f} epochs, "
            f"{taken / 60:.1f} min, last loss {mean(s['loss'] for s in steps[-20:]):.3f}",
            flush=True,
        )
        return out / "model"

    def answers(self, model, rows):
        data = prepare.write_rows(self.work / "asked.jsonl", rows)
        options = {"metrics": "exact", "show": len(rows), "max_tokens": 48, "system": SYSTEM}
        return [sample["output"] for sample in headrace.evaluate(model, data, **options)["samples"]]

    def score(self, model, row_of):
        """What follows any tags is the answer."""

        def said(clips, task):
            outputs = self.answers(model, [row_of(clip, task) for clip in clips])
            return [output.rpartition(">")[2].strip() for output in outputs]

        def share_right(clips):
            pairs = zip(said(clips, SEX), clips, strict=True)
            return mean(output == prepare.answer(clip, SEX) for output, clip in pairs)

        clips, shuffled = self.unseen, with_shuffled_audio(self.unseen)
        at_most("word error rate", error_rate(said(clips, TEXT), clips), 0.5, percent)
        verdict("with shuffled audio", error_rate(said(shuffled, TEXT), shuffled), 0.85, "{:.1%}")
        [(usual, _)] = Counter(clip["text"] for clip in self.trained).most_common(1)
        print(f"  always {usual!r}: {percent(error_rate([usual] * len(clips), clips))}")
        verdict("the speaker's sex", share_right(clips), 0.9, "{:.1%}")
        print(f"  with shuffled audio: {percent(share_right(shuffled))}")
        [(usual, count)] = Counter(clip["sex"] for clip in clips).most_common(1)
        print(f"  always {usual!r}: {percent(count / len(clips))}", flush=True)

    def score_requests(self, model):
        draw = random.Random(1)
        tasks = [draw.choice(prepare.tasks_of(clip)) for clip in self.unseen]
        pairs = zip(self.unseen, tasks, strict=True)
        rows = [prepare.free_form(clip, task, draw, "held_out") for clip, task in pairs]
        chosen = ("".join(output.rpartition(">")[:2]) for output in self.answers(model, rows))
        right = [tags == prepare.tags(task) for tags, task in zip(chosen, tasks, strict=True)]
        verdict("held-out wordings that get the right task", mean(right), 0.9, "{:.1%}")
        [(usual, count)] = Counter(tasks).most_common(1)
        print(f"  always {prepare.tags(usual)}: {percent(count / len(tasks))}")

    def run(self):
        model, draw = self.work / "composed", random.Random(0)
        layers = self.options.projector_layers
        headrace.compose(config=RECIPE / "compose.yaml", out=model, projector_layers=layers)
        speakers = len({clip["speaker"] for clip in self.unseen})
        print(f"Scores are of {len(self.unseen)} recordings by {speakers} unseen speakers.")
        model = self.train("1-tagged", model)
        self.score(model, prepare.tagged)
        model = self.train("2-requests", model)
        model = self.train("3-free-form", model)
        print("  Asked in held-out wordings:")
        self.score(model, lambda clip, task: prepare.free_form(clip, task, draw, "held_out"))
        self.score_requests(model)
        at_most("minutes of training", self.spent_seconds / 60, 60, "{:.1f}".format)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("an4", type=Path, help="an archive with train.jsonl and test.jsonl")
    parser.add_argument("work", type=Path, help="a new folder, which keeps the runs")
    parser.add_argument("--projector-layers", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="STAGE:FLAG=VALUE")
    parser.add_argument("--steps", type=int, help="of each stage, for a rehearsal")
    parser.add_argument("--clips", type=int, help="to score, for a rehearsal")
    options = parser.parse_args()
    options.work.mkdir(parents=True)
    Bench(options).run()


if __name__ == "__main__":
    main()
