"""The requests that a front end is reading, serving or answering, and the memory of large ones."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from slipstream_server.errors import Overloaded
from slipstream_server.service.thread_pool import LARGE_BYTES


class Pending:
    """Lives on one event loop. Small requests always pass, so large ones cannot shut them out."""

    def __init__(self, max_bytes: int) -> None:
        self.none_left = asyncio.Event()
        self.none_left.set()
        self._max_bytes = max_bytes
        self._bytes = self._count = 0

    @contextlib.contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """For one request. Gives a function to call with the bytes that it holds by now."""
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
