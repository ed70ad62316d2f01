"""Small helpers that several test files share."""

import json
import random
import subprocess
import sys

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 211


def random_rows(count, longest=70, seed=0, vocabulary=VOCABULARY):
    """Token rows of mixed lengths, each with some labels masked."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [generator.randrange(vocabulary) for _ in range(generator.randint(2, longest))]
        labels = [token if generator.random() < 0.7 else -100 for token in ids[:-1]]
        rows.append({"input_ids": ids, "labels": [*labels, ids[-1]]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def command(*arguments):
    return [sys.executable, "-m", "headrace", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)
