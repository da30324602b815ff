"""The API key, which both HTTP and gRPC take as a bearer token."""

import hashlib
import hmac
import ipaddress

from slipstream_engine.errors import SetupError
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import Unauthenticated


def check_exposure(options: ServerOptions, address: str) -> None:
    """Raises unless the server may listen on `address`, which is what --host resolves to."""
    if options.api_key and options.no_api_key:
        raise SetupError(
            "both an API key (--api-key or SLIPSTREAM_API_KEY) and --no-api-key "
            "(or SLIPSTREAM_NO_API_KEY) are given; remove one"
        )
    if not (options.api_key or options.no_api_key or ipaddress.ip_address(address).is_loopback):
        raise SetupError(
            f"--host {options.host} would let anyone who can reach this machine use the server. "
            "Set SLIPSTREAM_API_KEY, or pass --no-api-key if that is what you want"
        )


def check_key(key: str | None, authorization: bytes) -> None:
    """Raises unless the server has no key, or the header's value holds it."""
    if key is None:
        return
    scheme, _, given = authorization.strip().partition(b" ")
    if scheme.lower() != b"bearer":
        raise Unauthenticated("this server needs its API key, as `Authorization: Bearer KEY`")
    # Compare digests, so that the timing does not reveal the key's length either.
    if not hmac.compare_digest(
        *(hashlib.sha256(x).digest() for x in (given.strip(), key.encode()))
    ):
        raise Unauthenticated("the API key is wrong")
