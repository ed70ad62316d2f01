"""`headrace merge`"""

import json

from headrace.convert.merging import merge_with
from headrace.options.converting import MergeOptions


def run(options: MergeOptions) -> None:
    result = merge_with(options)
    if options.json:
        print(json.dumps(result))
