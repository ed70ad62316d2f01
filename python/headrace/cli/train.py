"""`headrace train`"""

import json
from pathlib import Path

from headrace.options import Options
from headrace.ranks.launch import own_place
from headrace.training import train_with


def run(options: Options, model: str, data: list[Path]) -> None:
    summary = train_with(options, model, data)
    if options.json and own_place().rank == 0:
        print(json.dumps(summary))
