"""The test accuracy of `headrace graph train` with its defaults, over several seeds."""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import headrace.graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="+", type=Path, help="folders as `graph train` takes them")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for graph in options.graphs:
        with tempfile.TemporaryDirectory() as work, contextlib.redirect_stderr(io.StringIO()):
            runs = [
                headrace.graph.train(graph, out=Path(work) / str(seed), seed=seed)
                for seed in range(options.seeds)
            ]
        scores = [run["test_accuracy"] for run in runs]
        print(
            f"{graph.name}: {statistics.mean(scores):.3f}, from {min(scores):.3f} to "
            f"{max(scores):.3f}, in {statistics.mean(run['seconds'] for run in runs):.1f} s a run"
        )


if __name__ == "__main__":
    main()
