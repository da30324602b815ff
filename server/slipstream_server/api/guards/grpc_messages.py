"""Keeps gRPC messages that are still arriving from filling the front end's memory.

grpcio buffers a message in native code, and reports its size only once it is complete. So these
messages cannot be counted as HTTP bodies are, and the process's growth while they arrive stands
in for their size.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import psutil

from slipstream_engine.platform import host
from slipstream_server.config.caps import Caps
from slipstream_server.errors import Overloaded, TimedOut

_CHECK_SECONDS = 0.1
# A message is slow after this many checks. By the clock, a busy event loop would make all slow.
_SLOW_CHECKS = 5


class IncomingMessages:
    def __init__(self, caps: Caps) -> None:
        self._seconds = caps.receive_timeout
        self._process = psutil.Process()
        self._budget = caps.max_pending_bytes
        # Resident bytes, before the messages now arriving, and when the heap was last trimmed.
        self._before = self._trimmed = self._process.memory_info().rss
        self._ages: dict[asyncio.Timeout, int] = {}  # In checks, by each message's timeout.
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def receiving(self) -> AsyncIterator[None]:
        limit = asyncio.timeout(self._seconds)
        try:
            async with limit:
                self._ages[limit] = 0
                self._schedule_check()
                yield
        except TimeoutError:
            if limit not in self._ages:
                raise Overloaded(
                    "the request was still arriving when the server ran short of memory "
                    "(--max-pending-bytes); try again shortly"
                ) from None
            late = f"the request did not arrive in {self._seconds:g} seconds (--receive-timeout)"
            raise TimedOut(late) from None
        finally:
            self._ages.pop(limit, None)

    def _schedule_check(self) -> None:
        if self._ages and not self._timer:
            if max(self._ages.values()) <= 1:  # None has lasted from one check to the next.
                self._measure_anew()
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _measure_anew(self) -> None:
        self._before = self._process.memory_info().rss
        # Messages could fill freed memory unseen, and then grow by the budget again and again.
        if self._before > self._trimmed + self._budget:
            host.trim_heap()
            self._before = self._trimmed = self._process.memory_info().rss
        self._trimmed = min(self._trimmed, self._before)

    def _check(self) -> None:
        self._timer, self._ages = None, {x: count + 1 for x, count in self._ages.items()}
        slow = [x for x, count in self._ages.items() if count > _SLOW_CHECKS and not x.expired()]
        if slow[1:] and self._process.memory_info().rss > self._before + self._budget:
            for limit in slow[1:]:  # The oldest may finish, as a lone large body always may.
                del self._ages[limit]
                limit.reschedule(0)
        self._schedule_check()
