"""Keeps gRPC messages that are still arriving from filling the front end's memory.

The library gathers a message out of our sight, and tells its size only at the end. So they cannot
be counted as HTTP's bodies are, and the process's own growth stands in for their size.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import psutil

from slipstream_server.config.caps import Caps
from slipstream_server.errors import Overloaded, TimedOut

_LOOK_SECONDS = 0.1
# Counted in looks and not by the clock, so that a busy event loop makes no message slow.
_SLOW_LOOKS = 5


class Arrivals:
    def __init__(self, caps: Caps) -> None:
        self._seconds = caps.receive_timeout
        self._process = psutil.Process()
        self._most_bytes = self._process.memory_info().rss + caps.max_pending_bytes
        self._looks: dict[asyncio.Timeout, int] = {}  # That each message has been there for.
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def awaiting_one(self) -> AsyncIterator[None]:
        limit = asyncio.timeout(self._seconds)
        try:
            async with limit:
                self._looks[limit] = 0
                self._look_soon()
                yield
        except TimeoutError:
            if limit not in self._looks:
                raise Overloaded(
                    "the request was still arriving when the server ran short of memory "
                    "(--max-pending-bytes); try again shortly"
                ) from None
            late = f"the request did not arrive in {self._seconds:g} seconds (--receive-timeout)"
            raise TimedOut(late) from None
        finally:
            self._looks.pop(limit, None)

    def _look_soon(self) -> None:
        if self._looks and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._timer, self._looks = None, {x: count + 1 for x, count in self._looks.items()}
        slow = [x for x, count in self._looks.items() if count > _SLOW_LOOKS and not x.expired()]
        if slow[1:] and self._process.memory_info().rss > self._most_bytes:
            for limit in slow[1:]:  # The oldest may finish, as a lone large body always may.
                del self._looks[limit]
                limit.reschedule(0)
        self._look_soon()
