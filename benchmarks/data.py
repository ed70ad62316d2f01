"""Measures how preparing data scales, in every container.

    python benchmarks/data.py [--rows 4000] [--model MODEL]

Each file is read in a process of its own, at one size and at ten times that. Time is the CPU time
from the first example to the last, so it leaves out start-up. Memory is the process's peak.
"""

import argparse
import csv
import gzip
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONTAINERS = ["jsonl", "jsonl.gz", "json", "csv", "tsv", "parquet", "txt"]
WORDS = "the a of water mill wheel turns river flows under stone bridge 12 café slowly, again."


def make_rows(count):
    generator = random.Random(0)
    for _ in range(count):
        prompt, completion = (" ".join(generator.choices(WORDS.split(), k=k)) for k in (40, 80))
        yield {"prompt": prompt, "completion": completion}


def write(path, rows):
    kind = path.name.split(".")[1]
    if kind == "parquet":
        import pyarrow.parquet

        # One row group, as pandas writes up to a million rows.
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
        if kind in ("csv", "tsv"):
            writer = csv.DictWriter(file, list(rows[0]), delimiter="," if kind == "csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
        elif kind == "json":
            json.dump(rows, file)
        else:
            spell = json.dumps if kind == "jsonl" else lambda row: " ".join(row.values())
            file.writelines(spell(row) + "\n" for row in rows)


def measure(model, path):
    from headrace.data.examples import ExampleReader
    from headrace.hub import ModelSource
    from headrace.options.training import DataOptions

    reader = ExampleReader(ModelSource(model), DataOptions())
    examples = reader.read([path])
    next(examples)
    start = time.process_time()
    for _ in examples:
        pass
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return time.process_time() - start, reader.counts.tokens, peak_kib / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=CONTAINERS, default=CONTAINERS)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.model, options.measure)))
        return
    print("| Container | Rows/s | Tokens/s | Time, 10x to 1x | Peak MiB, 1x | Peak MiB, 10x |")
    print("| --- " * 6 + "|")
    for container in options.only:
        results = []
        for count in (options.rows, 10 * options.rows):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"rows.{container}"
                write(path, list(make_rows(count)))
                words = [sys.executable, __file__, "--model", options.model, "--measure", path]
                results.append(json.loads(subprocess.check_output(words)))
        (short, _, small), (seconds, tokens, large) = results
        print(
            f"| {container} | {count / seconds:,.0f} | {tokens / seconds:,.0f} "
            f"| {seconds / short:.1f} | {small:.0f} | {large:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
