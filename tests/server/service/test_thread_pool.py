"""Work on a thread still belongs to its request."""

import asyncio

from slipstream_server.service.thread_pool import ThreadPool
from slipstream_server.telemetry.logs import request_id


def test_work_logs_under_its_own_request_and_no_earlier_one():
    async def seen_by(owners):
        pool, seen = ThreadPool(), []
        for owner in owners:
            request_id.set(owner)
            seen.append(await pool.run(request_id.get))
        pool.close()
        return seen

    owners = ["first", "second", None] * 4
    assert asyncio.run(seen_by(owners)) == owners
