"""`--kv-pool URL`, in the form that redis-py and valkey-py take."""

import os
from urllib.parse import parse_qsl, unquote, urlsplit

from headrace import _engine
from headrace.errors import InputError

_USES_TLS = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_FORM = "redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS"


def pool_address(url: str) -> _engine.PoolAddress:
    """No message repeats the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        port, database = parts.port or 6379, parts.path.strip("/") or "0"
    except ValueError:
        raise InputError(f"--kv-pool: expected {_FORM}") from None
    is_number = database.isascii() and database.isdecimal() and len(database) < 10
    if parts.scheme not in _USES_TLS or not parts.hostname or not is_number or parts.fragment:
        raise InputError(f"--kv-pool: expected {_FORM}")
    files = dict(parse_qsl(parts.query))
    if files.keys() - _FILES:
        raise InputError(f"--kv-pool: after the ? it takes only {', '.join(_FILES)}")
    if files and not _USES_TLS[parts.scheme]:
        raise InputError("--kv-pool: certificates are for TLS, which is rediss://")
    password = unquote(parts.password or "") or os.environ.get("HEADRACE_KV_POOL_PASSWORD", "")
    authorities, certificate, key = (files.get(name, "") for name in _FILES)
    return _engine.PoolAddress(
        parts.hostname,
        port,
        unquote(parts.username or ""),
        os.fsencode(password),
        int(database),
        _USES_TLS[parts.scheme],
        authorities,
        certificate,
        key,
    )
