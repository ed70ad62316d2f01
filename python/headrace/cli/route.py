"""`headrace route`"""

from headrace.cluster.router import route
from headrace.options import Options


def run(options: Options) -> None:
    route(options)
