"""Counts the requests that a front end has in progress, and limits the memory of large ones."""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator

from slipstream_server.errors import Overloaded
from slipstream_server.service.thread_pool import LARGE_BYTES


class PendingRequests:
    """For one event loop. Small requests are never refused, so large ones cannot shut them out."""

    def __init__(self, max_bytes: int) -> None:
        self.none_left = asyncio.Event()
        self.none_left.set()
        self.started = 0  # It counts every request so far.
        self._max_bytes = max_bytes
        self._bytes = self._count = 0

    @contextlib.contextmanager
    def track(self) -> Iterator["Reservation"]:
        reservation = Reservation(self)
        token = current_reservation.set(reservation)
        self._count += 1
        self.started += 1
        self.none_left.clear()
        try:
            yield reservation
        finally:
            reservation.close()
            current_reservation.reset(token)
            self._count -= 1
            if not self._count:
                self.none_left.set()

    def resize(self, held: int, size: int) -> None:
        """A request that is alone may exceed the limit, so that every valid one can be served."""
        others = self._bytes - held
        if size > held and others and others + size > self._max_bytes:
            raise Overloaded(
                "the server holds too many large requests and replies "
                "(--max-pending-bytes); try again shortly"
            )
        self._bytes = others + size


class Reservation:
    """The bytes that one request holds. To grow past the limit raises `Overloaded`."""

    def __init__(self, pending: PendingRequests) -> None:
        self._pending: PendingRequests | None = pending
        self._message = self._output = 0

    def __call__(self, size: int) -> None:
        """Holds the bytes of a body, or of an encoded reply, until the request ends."""
        self._resize(max(size, self._message), self._output)

    def hold_output(self, size: int) -> None:
        """Sets the bytes of generated output that wait for the client."""
        self._resize(self._message, size)

    def close(self) -> None:
        self._resize(0, 0)
        self._pending = None

    def _resize(self, *sizes: int) -> None:
        message, output = (size * (size > LARGE_BYTES) for size in sizes)
        if self._pending:
            self._pending.resize(self._message + self._output, message + output)
            self._message, self._output = message, output


# The `LLM` class has none, since its caller asked for all that it holds.
current_reservation = contextvars.ContextVar[Reservation | None]("reservation", default=None)
