"""Keeps a client without the key from holding a gRPC connection with a call that never ends."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from slipstream_server.errors import TimedOut


class Strangers:
    """A client that watches the server's health sends no key with that call, even if it has one.
    So its watch goes on once any other call on the same connection has shown the key."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.calls: dict[str, set[asyncio.Timeout]] = {}  # By the connection's address.

    @contextlib.asynccontextmanager
    async def limited(self, peer: str) -> AsyncIterator[None]:
        limit, calls = asyncio.timeout(self._seconds), self.calls.setdefault(peer, set())
        try:
            async with limit:
                calls.add(limit)
                yield
        except TimeoutError:
            raise TimedOut(
                f"a call without the key may last {self._seconds:g} seconds (--receive-timeout)"
            ) from None
        finally:
            calls.discard(limit)
            if not self.calls.get(peer):
                self.calls.pop(peer, None)

    def trust(self, peer: str) -> None:
        for limit in self.calls.pop(peer, ()):
            if not limit.expired():
                limit.reschedule(None)
