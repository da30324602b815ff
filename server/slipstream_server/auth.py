"""The API key, which both front ends take as a bearer token."""

import hashlib
import hmac

from slipstream_server.errors import Unauthenticated


def check_key(key: str | None, authorization: bytes) -> None:
    """Raises unless the server has no key, or the header's value holds it."""
    if key is None:
        return
    scheme, _, given = authorization.strip().partition(b" ")
    if scheme.lower() != b"bearer":
        raise Unauthenticated("this server needs its API key, as `Authorization: Bearer KEY`")
    # As digests, so that the time does not tell the key's length either.
    if not hmac.compare_digest(
        *(hashlib.sha256(x).digest() for x in (given.strip(), key.encode()))
    ):
        raise Unauthenticated("the API key is wrong")
