"""The identity of a prefix, which the prefix cache and the router share.

A full page's key is a hash of its tokens and of the key before it. A collision would hand one user
another's cache, so the hash is cryptographic.
"""

import hashlib
from array import array
from collections.abc import Sequence

from slipstream_server.orchestrator.messages import Request


def root_key(request: Request, *, is_long: bool) -> bytes:
    """The key before the first page. It covers all else that decides whether pages may be shared.

    LongRoPE's two sets of factors make different keys and values of the same tokens, and so does
    each adapter.
    """
    adapter = request.adapter.digest if request.adapter else ""
    scope = f"{is_long:d}{adapter}:".encode() + request.cache_salt.encode()
    # The personalization keeps a chosen salt from giving a root that equals some page's key.
    return hashlib.blake2b(scope, digest_size=32, person=b"root").digest()


def page_keys(previous: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The keys of the full pages of `tokens`, which follow the page or root `previous`."""
    keys = []
    for end in range(page_size, len(tokens) + 1, page_size):
        page = array("i", tokens[end - page_size : end]).tobytes()
        previous = hashlib.blake2b(previous + page, digest_size=32).digest()
        keys.append(previous)
    return keys
