"""Probes of scaling: the host's cost for ten times the input, and throughput under overload."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
import uvloop

from slipstream_bench.load.generator import Target
from slipstream_bench.load.watch import cpu_seconds, process_tree
from slipstream_bench.load.workload import Workload
from slipstream_bench.measures.load import measure, measure_in_full, warm_up
from slipstream_bench.results.doubts import BUSY_GENERATOR
from slipstream_bench.results.ratios import ratio
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError

_LEAST_CPU_SECONDS = 1.5  # A process's CPU time has a resolution of only 10 ms.
_SLOTS = _QUEUE = 16
_PEAK_PROMPTS = 256
_PAIRS = 10  # A shared machine drifts by more than the loss, so a few pairs could not show it.
_fresh = itertools.count()  # Numbers the prompts, so that none is in the prefix cache.


def _chat(words: int, **more: Any) -> dict[str, Any]:
    content = f"{next(_fresh)} " + "the quick brown fox " * (words // 4)
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | more


# The requests to send at once, at a scale of 1 or 10.
_INPUTS: dict[str, Callable[[int], list[dict[str, Any]]]] = {
    "a prompt of 3,000 tokens": lambda scale: [_chat(3000 * scale)],
    "a queue of 100": lambda scale: [_chat(16, max_tokens=16) for _ in range(100 * scale)],
    "6 stop strings": lambda scale: [
        _chat(16, max_tokens=1000, stop=[f" t{n}{'#' * 1000}" for n in range(6 * scale)])
    ],
}


def tenfold_cost(engine: EngineSpec) -> tuple[float, dict[str, float]]:
    launch = servers.mock_executor(1, 0, _SLOTS, f"--model={engine.model}", "--context=32768")
    with servers.started(launch, "the front end") as server:
        ratios = {
            name: uvloop.run(_cost(server, make, 10)) / uvloop.run(_cost(server, make, 1))
            for name, make in _INPUTS.items()
        }
    return max(ratios.values()), ratios


async def _cost(server: Target, make: Callable[[int], list[dict[str, Any]]], scale: int) -> float:
    """Returns the CPU time that all the server's processes take for one batch of requests."""

    async def send(body: dict[str, Any]) -> None:
        async with session.post("/v1/chat/completions", json=body | {"ignore_eos": True}) as reply:
            if reply.status != 200:
                raise SetupError(f"a request within the limits failed: {await reply.text()}")
            await reply.read()

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(server.url, connector=connector) as session:
        await asyncio.gather(*map(send, make(scale)))  # Starts the template's processes.
        processes, times = process_tree(server.pid), 0
        before = cpu_seconds(processes)
        while (spent := cpu_seconds(processes) - before) < _LEAST_CPU_SECONDS:
            await asyncio.gather(*map(send, make(scale)))
            times += 1
    return spent / times


def overload_loss(engine: EngineSpec) -> tuple[float, dict[str, float]]:
    """The peak has as many clients as the server can hold. Overload is twice their request rate."""
    launch = engine.launch(max_num_seqs=_SLOTS, max_queued_requests=_QUEUE)
    work = Workload(num_prompts=_PEAK_PROMPTS, input_len=32, output_len=32)
    peaks, overloads = [], []
    with servers.started(launch, engine.label) as server:
        closed = msgspec.structs.replace(work, max_concurrency=_SLOTS + _QUEUE)
        warm_up(server, closed)
        for _ in range(_PAIRS):
            peaks.append(peak := measure_in_full(server, closed.reseeded(time.time_ns())))
            flood = msgspec.structs.replace(
                work, num_prompts=2 * _PEAK_PROMPTS, request_rate=2 * peak.request_throughput
            )
            overloads.append(overload := measure(server, flood.reseeded(time.time_ns())))
            if overload.cut_short:
                raise KeyboardInterrupt
            if overload.failures.keys() != {"HTTP 429"}:
                raise SetupError(f"overload must give only 429, and gave {overload.failures}")
    best, loaded = ([x.output_throughput for x in runs] for runs in (peaks, overloads))
    kept = ratio(loaded, best, paired=True)
    assert kept.interval
    refused = sum(x.failed for x in overloads) / (2 * _PEAK_PROMPTS * _PAIRS)
    cpu_at_peak, cpu_overloaded = (
        statistics.mean(x.generator_cpu_share or 0 for x in runs) for runs in (peaks, overloads)
    )
    details = {
        "95% interval from": 100 * (1 - kept.interval[1]),
        "to": 100 * (1 - kept.interval[0]),
        "peak, tokens/s": statistics.median(best),
        "overloaded": statistics.median(loaded),
        "refused, %": 100 * refused,
        "the generator's extra CPU time, % of a core": 100 * (cpu_overloaded - cpu_at_peak),
    }
    if busy := sum(BUSY_GENERATOR in run.doubts for run in peaks + overloads):
        details["runs in which the generator may be the limit"] = busy
    return 100 * (1 - kept.value), details
