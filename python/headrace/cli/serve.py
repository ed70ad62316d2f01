"""`headrace serve`"""

from headrace.options.serving import ServeOptions
from headrace.server.running import serve


def run(options: ServeOptions) -> None:
    serve(options, options.need("model"))
