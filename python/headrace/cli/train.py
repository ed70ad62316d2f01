"""`headrace train`"""

import json
from pathlib import Path

from headrace.options import Options
from headrace.training import train_with


def run(options: Options, model: str, data: list[Path]) -> None:
    summary = train_with(options, model, data)
    if options.json:
        print(json.dumps(summary))
