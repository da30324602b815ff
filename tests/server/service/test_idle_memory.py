import asyncio

from slipstream_server.service import idle_memory
from slipstream_server.service.pending import PendingRequests


def test_memory_is_released_once_after_work_and_never_during_it(monkeypatch):
    releases = []
    monkeypatch.setattr(idle_memory, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(idle_memory.gc, "collect", lambda: None)
    monkeypatch.setattr(idle_memory.host, "trim_heap", lambda: releases.append(1))

    async def released():
        for _ in range(10):
            await asyncio.sleep(0)
        return len(releases)

    async def counts():
        pending = PendingRequests(1)
        task = asyncio.create_task(idle_memory.release_memory_when_idle(pending))
        found = [await released()]
        with pending.track():
            found.append(await released())
        found += await released(), await released()
        task.cancel()
        return found

    assert asyncio.run(counts()) == [0, 0, 1, 1]
