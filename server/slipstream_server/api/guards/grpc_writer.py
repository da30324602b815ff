"""Writes one gRPC call's replies and status, for a client that may wait long or never read."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, Coroutine
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message

from slipstream_server.errors import NotReading

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# nginx counts pings as signs of life only once it has the headers. They otherwise go with the first
# reply, which costs less, and lets the client retry a call that fails before it.
_HEADERS_SECONDS = 5


class Writer:
    def __init__(self, context: Context, timeout: float) -> None:
        self.unread_bytes: int | None = None  # Of the reply that is being written.
        self._context, self._timeout = context, timeout
        # The write that has the headers. If it were cancelled, grpcio would add them to the status
        # again and fail, and the call would never end.
        self._opening: asyncio.Task[None] | None = None

    async def write_all(self, replies: AsyncIterable[Message]) -> None:
        """Raises if a write takes too long. All writes share one timer, to keep tokens cheap."""
        loop, context, timeout = asyncio.get_running_loop(), self._context, self._timeout
        deadline, is_open = math.inf, False
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if not self._opening:
                self._open(context.send_initial_metadata(()))
            if (left := deadline - time.monotonic()) > 0:
                timer = loop.call_later(min(left, timeout), check)
            else:
                limit.reschedule(loop.time())

        timer = loop.call_later(min(timeout, _HEADERS_SECONDS), check)
        try:
            async with asyncio.timeout(None) as limit:
                async for reply in replies:
                    data = reply.SerializeToString()
                    deadline, self.unread_bytes = time.monotonic() + timeout, len(data)
                    await (context.write(data) if is_open else self._write_first(data))
                    deadline, self.unread_bytes, is_open = math.inf, None, True
        except TimeoutError:
            raise NotReading.for_seconds(timeout) from None
        finally:
            timer.cancel()

    async def abort(self, status: grpc.StatusCode, details: str) -> None:
        """Waits until the client has read all that came before, or has left."""
        if self._opening:
            await self._opening
        # Once escaped, the details must fit the 8 KB of metadata that clients accept.
        await self._context.abort(status, details.encode()[:2000].decode(errors="ignore"))

    async def _write_first(self, data: bytes) -> None:
        if self._opening:
            await asyncio.shield(self._opening)
            await self._context.write(data)
        else:
            await asyncio.shield(self._open(self._context.write(data)))

    def _open(self, write: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._opening = asyncio.create_task(write)
        # It fails if the client leaves, and then nobody may be waiting to hear of it.
        self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._opening
