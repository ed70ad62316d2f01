"""`headrace export`"""

import json

from headrace.convert.exporting import export_with
from headrace.options.converting import ExportOptions


def run(options: ExportOptions) -> None:
    result = export_with(options)
    if options.json:
        print(json.dumps(result))
