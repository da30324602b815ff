"""Keeps a client without the key from holding a gRPC connection with a call that never ends."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from slipstream_server.api.guards.grpc_writer import Context
from slipstream_server.errors import TimedOut


class Strangers:
    """A client that watches the server's health sends no key with that call, even if it has one.
    So its watch goes on once any other call on the same connection has shown the key."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: dict[str, set[asyncio.Timeout]] = {}  # By the connection's address.

    def limit(
        self, context: Context, has_key: bool
    ) -> contextlib.AbstractAsyncContextManager[None]:
        if not has_key:
            return self._limited(context.peer())
        for limit in self._calls.pop(context.peer(), ()) if self._calls else ():
            if not limit.expired():
                limit.reschedule(None)
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def _limited(self, peer: str) -> AsyncIterator[None]:
        limit, calls = asyncio.timeout(self._seconds), self._calls.setdefault(peer, set())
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
            if not self._calls.get(peer):
                self._calls.pop(peer, None)
