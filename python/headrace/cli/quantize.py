"""`headrace quantize`"""

import json

from headrace.convert.quantising import quantize_with
from headrace.options.converting import QuantizeOptions


def run(options: QuantizeOptions) -> None:
    result = quantize_with(options)
    if options.json:
        print(json.dumps(result))
