"""`headrace serve`"""

from headrace.options import Options
from headrace.server.running import serve


def run(options: Options, model: str) -> None:
    serve(options, model)
