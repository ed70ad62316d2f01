"""`headrace quantize`"""

import json

from headrace.options import Options
from headrace.quantising import quantize_with


def run(options: Options, model: str) -> None:
    result = quantize_with(options, model)
    if options.json:
        print(json.dumps(result))
