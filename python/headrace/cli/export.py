"""`headrace export`"""

import json

from headrace.exporting import export_with
from headrace.options import Options


def run(options: Options, place: str) -> None:
    result = export_with(options, place)
    if options.json:
        print(json.dumps(result))
