"""`headrace merge`"""

import json

from headrace.merging import merge_with
from headrace.options import Options


def run(options: Options, model: str, place: str | None) -> None:
    result = merge_with(options, model, place)
    if options.json:
        print(json.dumps(result))
