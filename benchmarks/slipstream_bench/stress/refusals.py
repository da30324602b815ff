"""How long input past each limit takes to be refused, beside a stream and under a memory cap."""

import asyncio
import json
import resource
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
import numpy as np
import uvloop

from slipstream_bench import servers
from slipstream_bench.engines import Engine
from slipstream_bench.load.generator import Target
from slipstream_bench.stress.processes import running
from slipstream_engine.errors import SetupError
from slipstream_server.caps import DEFAULT_CAPS, flag_of
from slipstream_server.front_ends.roles import MODULE as FRONT_END

_SPARE_MEMORY_BYTES = 512 * 2**20
_CONTEXT, _STEP_MS = 32_768, 10


def _hostile_bodies() -> Iterator[tuple[str, bytes]]:
    """For each limit, about the costliest body that the others let through."""
    caps = DEFAULT_CAPS
    size, values = caps.max_request_bytes - 100, caps.max_json_values - 100

    def body(**fields: Any) -> bytes:
        return json.dumps({"prompt": "a"} | fields, separators=(",", ":")).encode()

    yield "max_request_bytes", body(prompt="a" * 4 * size)
    yield "max_json_depth", b"[" * size
    yield "max_json_values", b'{"prompt":[' + b"[]," * (size // 3) + b"[]]}"
    yield "max_schema_depth", body(guided_json='{"items":' * 100_000)
    yield "max_prompts", body(prompt=["a"] * values)
    yield "max_completions", body(n=10**30)
    yield "max_request_tokens", body(prompt=[1] * (_CONTEXT - 100), n=caps.max_completions)
    yield "max_stop_strings", body(stop=["ab"] * values)
    yield "max_logit_biases", body(logit_bias=dict.fromkeys(range(values), 1))
    yield "max_grammar_size", body(guided_regex="." * size)
    yield "context length", body(prompt="a " * (size // 2))


def slowest_refusal(engine: Engine) -> tuple[float, dict[str, float]]:
    launch = servers.waiting(1, _STEP_MS, 16, f"--model={engine.model}", f"--context={_CONTEXT}")
    with servers.started(launch, "the front end") as server:
        (front_end,) = running(server, FRONT_END)
        cap = front_end.memory_info().data + _SPARE_MEMORY_BYTES
        front_end.rlimit(resource.RLIMIT_DATA, (cap, cap))
        seconds, gap = uvloop.run(_run(server))
    details = {f"{name}, ms": 1e3 * each for name, each in seconds.items()}
    return max(seconds.values()), details | {"the stream's longest gap, ms": 1e3 * gap}


async def _run(server: Target) -> tuple[dict[str, float], float]:
    bodies, seconds, arrivals = list(_hostile_bodies()), {}, []

    async def read(response: aiohttp.ClientResponse) -> None:
        async for _ in response.content.iter_any():
            arrivals.append(time.perf_counter())

    asked = {"prompt": "a", "max_tokens": _CONTEXT - 9, "logprobs": None, "stream": True}
    async with (
        aiohttp.ClientSession(server.url) as session,
        session.post("/v1/completions", json=asked | {"ignore_eos": True}) as stream,
    ):
        reading = asyncio.create_task(read(stream))
        await asyncio.sleep(3)  # Past the first ids, which are special tokens and bytes.
        arrivals.clear()
        for name, body in bodies:
            start = time.perf_counter()
            async with session.post("/v1/completions", data=_in_parts(body)) as response:
                message = (await response.json())["error"]["message"]
            seconds[name] = time.perf_counter() - start
            if response.status >= 500 or not (name in message or flag_of(name) in message):
                raise SetupError(f"input past {name} got {response.status}: {message}")
            await asyncio.sleep(0.2)
        if reading.done():
            raise SetupError("the stream beside the refusals broke off")
        reading.cancel()
    return seconds, float(np.diff(arrivals).max())


async def _in_parts(body: bytes) -> Any:
    """With no Content-Length, which would give the size away."""
    for start in range(0, len(body), 2**20):
        yield body[start : start + 2**20]
