"""RUN/failures.jsonl: which rank ended each attempt."""

import json
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

FAILURES_NAME = "failures.jsonl"


def count_failures(out: Path) -> Counter[str]:
    """By seat. It only informs, so what cannot be read is passed over."""
    counts: Counter[str] = Counter()
    with suppress(OSError), (out / FAILURES_NAME).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                counts[str(json.loads(line)["seat"])] += 1
    return counts


def add_failure(out: Path, seat: str, cause: str) -> None:
    line = {"version": 1, "time": round(time.time()), "seat": seat, "cause": cause}
    with suppress(OSError), (out / FAILURES_NAME).open("a") as lines:
        lines.write(json.dumps(line) + "\n")


def describe_repeats(seat: str, count: int) -> str:
    host, _, number = seat.rpartition("/")
    return f"local rank {number} of {host} has failed {count} times in this run"
