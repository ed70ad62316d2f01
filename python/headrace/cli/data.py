"""`headrace data`"""

import json
from bisect import bisect_left
from itertools import accumulate
from typing import Any

from rich.table import Table
from rich.text import Text

from headrace import _engine
from headrace.adapters import source_of
from headrace.data.counts import Counts
from headrace.data.examples import ExampleReader
from headrace.data.feed import marked_pieces
from headrace.data.row_encoder import ROW_BYTES
from headrace.options.training import DataOptions
from headrace.report.console import describe_counts, make_console, make_table, printable

_SHARES = {"least": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95, "99%": 0.99, "most": 1}


def _distribution(counts: Counts) -> Table:
    table = make_table("per example", _SHARES)
    for name, tally in (("tokens", counts.lengths), ("labels", counts.label_counts)):
        values = sorted(tally)
        ranks = list(accumulate(tally[value] for value in values))
        places = (bisect_left(ranks, share * counts.examples) for share in _SHARES.values())
        table.add_row(name, *(f"{values[place]:,}" for place in places))
    return table


def run(options: DataOptions) -> None:
    model, data = options.need("model"), options.need("data")
    reader = ExampleReader(source_of(model, options), options)
    _engine.check_ram(ROW_BYTES, options.ram)
    console = make_console(stderr=options.json)
    for index, example in enumerate(reader.read(data)):
        if options.json:
            line: dict[str, Any] = {"input_ids": example.ids, "labels": example.labels}
            line |= {"label": example.mark} if options.objective == "kto" else {}
            for file in (each.file for each in example.media if each.part == 0):
                line.setdefault(f"{file.modality}s", []).append(file.name)
            print(json.dumps(line))
        elif index < options.show:
            sides = {
                "dpo": (" (chosen)", " (rejected)")[index % 2],
                "kto": " (good)" if example.mark else " (bad)",
            }
            side = sides.get(options.objective, "")
            title = f"{reader.counts.place}{side}: {len(example.ids):,} tokens"
            console.print(printable(title), style="bold")
            # Brackets as well as colour, so that the marks survive a pipe.
            pieces = [
                (f"⟦{printable(text)}⟧", "green") if trained else (printable(text), "dim")
                for text, trained in marked_pieces(example, reader.codec)
            ]
            console.print(Text.assemble(*pieces), end="\n\n")
    if not options.json:
        console.print("Tokens in ⟦brackets⟧ are trained.")
    console.print(describe_counts(reader.counts))
    console.print(_distribution(reader.counts))
    errors = make_console(stderr=True)
    for warning in reader.counts.warnings():
        errors.print(printable(f"warning: {warning}"))
