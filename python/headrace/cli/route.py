"""`headrace route`"""

from headrace.cluster.router import route
from headrace.options.serving import RouteOptions


def run(options: RouteOptions) -> None:
    route(options)
