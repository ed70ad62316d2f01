"""`headrace quantize`"""

import json

from headrace.options.converting import QuantizeOptions
from headrace.quantising import quantize_with


def run(options: QuantizeOptions) -> None:
    result = quantize_with(options)
    if options.json:
        print(json.dumps(result))
