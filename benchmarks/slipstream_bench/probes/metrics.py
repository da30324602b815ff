"""Reads a Slipstream server's metrics."""

import asyncio

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

_TIMEOUT_SECONDS = 300


async def read_metrics(session: aiohttp.ClientSession) -> dict[str, float]:
    """Sums each metric over its labels. Requests that ended in an answer count as "finished"."""
    async with session.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    totals: dict[str, float] = {"finished": 0}
    for sample in (x for family in families for x in family.samples):
        name = sample.name.removeprefix("slipstream_")
        if sample.labels.get("finish_reason") in ("stop", "length"):
            name = "finished"
        totals[name] = totals.get(name, 0) + sample.value
    return totals


async def await_metric(session: aiohttp.ClientSession, name: str, value: int) -> bool:
    """Returns whether it came to that value in time."""
    for _ in range(10 * _TIMEOUT_SECONDS):
        if (await read_metrics(session))[name] == value:
            return True
        await asyncio.sleep(0.1)
    return False
