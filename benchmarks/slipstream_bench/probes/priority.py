"""Times an urgent request's first token under a saturating load, with and without priority."""

import asyncio
import random
import statistics
import time

import aiohttp
import uvloop

from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError

_CLIENTS_A_SLOT = 3  # So for each request that runs, two wait.
_PROMPT, _ANSWERS = 128, (64, 192)  # The answers' lengths vary, so that slots come free evenly.
_URGENT_PROMPT, _URGENT_REQUESTS = 64, 7


def urgent_wait(engine: EngineSpec) -> tuple[float, dict[str, float]]:
    """The ratio of the medians. Both servers get the same requests, priorities included."""
    medians, details = {}, {}
    for policy in ("priority", "fcfs"):
        with servers.started(engine.launch(scheduling_policy=policy), engine.label) as server:
            waits = uvloop.run(first_token_seconds(server.url))
        medians[policy] = statistics.median(waits)
        details[f"{policy}, median ms"] = 1e3 * medians[policy]
        details[f"{policy}, longest ms"] = 1e3 * max(waits)
    return medians["priority"] / medians["fcfs"], details


async def first_token_seconds(url: str) -> list[float]:
    rng, is_steady = random.Random(0), asyncio.Event()
    unlimited, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=unlimited, timeout=patient) as session:
        async with session.get("/v1/models") as reply:
            facts = (await reply.json())["data"][0]["slipstream"]

        async def complete(priority: int, length: int, max_tokens: int) -> float:
            prompt = rng.choices(range(facts["vocab_size"]), k=length)
            body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
            start = time.perf_counter()
            async with session.post("/v1/completions", json=body | {"priority": priority}) as reply:
                text = await reply.text()
            if not reply.ok:
                raise SetupError(f"a request of priority {priority} got {reply.status}: {text}")
            return time.perf_counter() - start

        async def keep_busy() -> None:
            try:
                while True:
                    await complete(1, _PROMPT, rng.randint(*_ANSWERS))
                    is_steady.set()
            finally:
                is_steady.set()

        clients = _CLIENTS_A_SLOT * facts["max_sequences"] * facts["replicas"]
        load, waits = [asyncio.create_task(keep_busy()) for _ in range(clients)], list[float]()
        try:
            await is_steady.wait()
            for _ in range(_URGENT_REQUESTS):
                # Without a pause, each would arrive at the same point of a step.
                await asyncio.sleep(rng.random())
                waits.append(await complete(0, _URGENT_PROMPT, 1))
            for client in filter(asyncio.Task.done, load):
                client.result()
        finally:
            for client in load:
                client.cancel()
            await asyncio.gather(*load, return_exceptions=True)
    return waits
