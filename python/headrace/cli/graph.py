"""`headrace graph train`"""

import json
from pathlib import Path

from headrace.graph.training import train_with
from headrace.options import Options


def run(options: Options, folder: Path) -> None:
    summary = train_with(options, folder)
    if options.json:
        print(json.dumps(summary))
