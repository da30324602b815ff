"""Bounds the memory of large requests that are arriving, or are not queued yet."""

import contextlib
from collections.abc import Callable, Iterator

from slipstream_server.errors import Overloaded
from slipstream_server.offload import LARGE_BYTES


class PendingBytes:
    """Lives on one event loop. Small requests always pass, so large ones cannot shut them out."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0

    @contextlib.contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with a request's size so far."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if size > LARGE_BYTES:
                others = self._total - held
                if others and others + size > self._limit:
                    raise Overloaded(
                        "too many large requests are waiting to be read (--max-pending-bytes); "
                        "try again shortly"
                    )
                self._total, held = others + size, size

        try:
            yield hold
        finally:
            self._total -= held
