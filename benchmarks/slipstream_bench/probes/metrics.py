"""Reads a Slipstream server's metrics."""

import aiohttp
from prometheus_client.parser import text_string_to_metric_families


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
