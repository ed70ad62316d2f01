"""`headrace graph train`"""

import json

from headrace.graph.training import train_with
from headrace.options.training import GraphOptions


def run(options: GraphOptions) -> None:
    summary = train_with(options)
    if options.json:
        print(json.dumps(summary))
