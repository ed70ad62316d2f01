"""Who may ask: the API key, and against web pages the Host and the Origin."""

import hmac
import os
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.server.errors import ApiError

_LOCAL = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|\[::(1|ffff:127(\.\d+){3})\]")


def refusal(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, error.headers)


def with_key(app: ASGIApp, api_key: str) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        is_right = scheme.lower() == b"bearer" and hmac.compare_digest(key, os.fsencode(api_key))
        if is_right or scope["path"] == "/health":
            return await app(scope, receive, send)
        error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return await refusal(error)(scope, receive, send)

    return checked


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Answers preflights itself, as they carry no key."""
    return CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])


def local_only(app: ASGIApp, hosts: Sequence[str], origins: Sequence[str] = ()) -> ASGIApp:
    """Any page may post to loopback, and one whose name is rebound to it may read the answer too.

    The browser then names the page in Origin or in Host. This machine's own pages may pass.
    """
    own = {name.lower() for name in (*hosts, socket.gethostname())}

    def is_own(authority: str) -> bool:
        name = re.sub(r"\.?(:\d*)?$", "", authority.lower(), count=1)
        return name in own or bool(_LOCAL.fullmatch(name))

    def fault(headers: Headers) -> str | None:
        if not is_own(host := headers.get("host", "localhost")):
            return f"the Host {host[:200]!r} is not this server's: see --allow-host"
        for origin in headers.getlist("origin"):
            if not ({origin, "*"} & set(origins) or is_own(origin.partition("://")[2])):
                return f"pages of {origin[:200]!r} may not ask: see --allow-origin"
        return None

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        cause = fault(Headers(scope=scope))
        await (refusal(ApiError(403, cause)) if cause else app)(scope, receive, send)

    return checked
