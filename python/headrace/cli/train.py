"""`headrace train`"""

import json
from pathlib import Path
from typing import Any

from headrace.training import train


def run(model: str, data: Path, as_json: bool, options: dict[str, Any]) -> None:
    summary = train(model, data, **options)
    if as_json:
        print(json.dumps(summary))
