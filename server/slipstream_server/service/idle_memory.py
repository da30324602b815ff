"""Gives a burst's memory back to the system once the front end is idle.

The heap otherwise keeps the most that it has ever held, so the process only grows.
"""

import asyncio
import gc

from slipstream_engine.platform import host
from slipstream_server.service.pending import PendingRequests

_QUIET_SECONDS = 0.25


async def release_memory_when_idle(pending: PendingRequests) -> None:
    released_at = pending.started
    while True:
        before = pending.started
        await asyncio.sleep(_QUIET_SECONDS)
        if released_at != before == pending.started and pending.none_left.is_set():
            gc.collect()
            host.trim_heap()
            released_at = before
