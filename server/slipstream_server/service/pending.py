"""Counts the requests that a front end has in progress, and limits the memory of large ones."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from slipstream_server.errors import Overloaded
from slipstream_server.service.thread_pool import LARGE_BYTES


class PendingRequests:
    """For one event loop. Small requests are never refused, so large ones cannot shut them out."""

    def __init__(self, max_bytes: int) -> None:
        self.none_left = asyncio.Event()
        self.none_left.set()
        self._max_bytes = max_bytes
        self._bytes = self._count = 0

    @contextlib.contextmanager
    def track(self) -> Iterator[Callable[[int], None]]:
        """Tracks one request. Call the yielded function with the bytes that it holds so far."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if size > max(held, LARGE_BYTES):
                others = self._bytes - held
                if others and others + size > self._max_bytes:
                    raise Overloaded(
                        "the server holds too many large requests and replies "
                        "(--max-pending-bytes); try again shortly"
                    )
                self._bytes, held = others + size, size

        self._count += 1
        self.none_left.clear()
        try:
            yield hold
        finally:
            self._bytes, self._count = self._bytes - held, self._count - 1
            if not self._count:
                self.none_left.set()
