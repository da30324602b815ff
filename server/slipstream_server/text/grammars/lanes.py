"""Queues for a sandbox, in which quick work never waits behind slow work.

A short grammar can be slow too, so size cannot tell the two apart. Each call is first given a
moment, and starts again in the slow lane if that was not enough.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from slipstream_server.errors import Overloaded
from slipstream_server.processes.sandbox import OutOfTime, Sandbox
from slipstream_server.processes.threads import DaemonThreads

_QUICK_SECONDS = 0.5
_SHORT = 8 * 2**10  # In characters. Many long ones can each use up their moment.
_WIDTH = 2


class Lanes:
    """All its methods run on one event loop."""

    def __init__(self, function: Callable[[Any], Any], timeout: float) -> None:
        self._timeout = timeout
        self._sandbox = Sandbox(function, timeout, "--grammar-timeout")
        self._short, self._long, self._slow = (DaemonThreads(_WIDTH) for _ in range(3))

    async def run(self, argument: Any, size: int) -> Any:
        if self._timeout > _QUICK_SECONDS:
            with contextlib.suppress(OutOfTime):
                lane = self._short if size <= _SHORT else self._long
                return await self._run_in(lane, argument, _QUICK_SECONDS)
        return await self._run_in(self._slow, argument, self._timeout)

    def close(self) -> None:
        for lane in (self._short, self._long, self._slow):
            lane.shutdown()
        self._sandbox.close()

    async def _run_in(self, lane: DaemonThreads, argument: Any, seconds: float) -> Any:
        call = lane.submit(self._sandbox, argument, seconds=seconds)
        answer = asyncio.wrap_future(call)
        try:
            await asyncio.wait([answer], timeout=self._timeout)
            if call.cancel():  # It has not begun.
                raise Overloaded(
                    "too many grammars are waiting to compile (--grammar-timeout); "
                    "try again shortly"
                )
            return await answer
        finally:
            answer.cancel()
