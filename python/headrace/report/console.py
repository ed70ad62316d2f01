"""Printing text that may come from users' files."""

import re

from rich.console import Console

from headrace.data.examples import Counts

# Control characters could drive the terminal, and lone surrogates cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def make_console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def describe_counts(counts: Counts) -> str:
    return (
        f"{counts.examples:,} examples, {counts.tokens:,} tokens, {counts.labels:,} with a label, "
        f"longest {counts.longest:,}"
    )
