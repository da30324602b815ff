"""Times the refusal of input that exceeds each limit, beside a stream and under a memory cap."""

import asyncio
import json
import resource
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp
import grpc
import numpy as np
import uvloop

from slipstream_bench.load.generator import Target
from slipstream_bench.load.grpc_client import open_channel
from slipstream_bench.load.watch import running
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_protos.jetstream_pb2 import DecodeRequest
from slipstream_server.config.caps import DEFAULT_CAPS, flag_of
from slipstream_server.launch.front_ends import MODULE as FRONT_END
from slipstream_server.service.json_shape import KEY_COST, OBJECT_COST

_SPARE_MEMORY_BYTES = 512 * 2**20
_CONTEXT, _STEP_MS = 32_768, 10


def _hostile_bodies() -> Iterator[tuple[str, bytes]]:
    """Yields, for each limit, about the costliest body that the other limits let through."""
    caps = DEFAULT_CAPS
    size, values = caps.max_request_bytes - 100, caps.max_json_values - 100

    def body(**fields: Any) -> bytes:
        prompt = {} if "messages" in fields else {"prompt": "a"}
        return json.dumps(prompt | fields, separators=(",", ":")).encode()

    yield "max_request_bytes", body(prompt="a" * 4 * size)
    yield "max_json_depth", b"[" * size
    yield "max_json_values", b'{"prompt":[' + b"[]," * (size // 3) + b"[]]}"
    yield "max_schema_depth", body(guided_json='{"items":' * 100_000)
    yield "max_prompts", body(prompt=["a"] * values)
    yield "max_completions", body(n=10**30)
    yield "max_request_tokens", body(prompt=[1] * (_CONTEXT - 100), n=caps.max_completions)
    yield "max_stop_strings", body(stop=["ab"] * values)
    yield "max_logit_biases", body(logit_bias=dict.fromkeys(range(values // (1 + KEY_COST)), 1))
    yield "max_grammar_size", body(guided_regex="." * size)
    yield "max_request_tokens, as text", body(prompt=["a " * 8000] * 1000)
    yield "context length", body(prompt="a " * (size // 2))
    yield "context length, by tokens alone", body(prompt="a " * (_CONTEXT * 32))
    call_cost = 1 + 2 * (OBJECT_COST + KEY_COST + 1)
    calls = [{"function": {"name": "f"}}] * (values // 1000 // call_cost - 1)
    turn: dict[str, Any] = {"role": "assistant", "tool_calls": calls}
    yield "context length, a chat of calls", body(messages=[turn] * 1000)
    turn["tool_calls"] = [{"function": {"name": "f", "arguments": "[" + "[]," * (size // 4)}}]
    yield "max_json_values, in a call's arguments", body(messages=[turn])
    brackets = {"role": "user", "content": "<" * 2**19}
    yield "opening brackets, in a chat", body(messages=[brackets] * 30)
    stops = DecodeRequest(text_content={"text": "a"}, stop=[""] * (size // 3))
    yield "max_json_values, gRPC", stops.SerializeToString()
    ids = DecodeRequest(token_content={"token_ids": [1] * size})
    yield "context length, gRPC", ids.SerializeToString()


def slowest_refusal(engine: EngineSpec) -> tuple[float, dict[str, float]]:
    flags = f"--model={engine.model}", f"--context={_CONTEXT}"
    launch, address = servers.mock_executor(1, _STEP_MS, 16, *flags).with_grpc()
    with servers.started(launch, "the front end") as server:
        (front_end,) = running(server.pid, FRONT_END)
        cap = front_end.memory_info().data + _SPARE_MEMORY_BYTES
        front_end.rlimit(resource.RLIMIT_DATA, (cap, cap))
        seconds, gap = uvloop.run(_run(server, address))
    details = {f"{name}, ms": 1e3 * each for name, each in seconds.items()}
    return max(gap, *seconds.values()), details | {"the stream's longest gap, ms": 1e3 * gap}


async def _run(server: Target, address: str) -> tuple[dict[str, float], float]:
    bodies, seconds, arrivals = list(_hostile_bodies()), {}, []

    async def read(response: aiohttp.ClientResponse) -> None:
        async for _ in response.content.iter_any():
            arrivals.append(time.perf_counter())

    asked = {"prompt": "a", "max_tokens": _CONTEXT - 9, "stream": True}
    async with (
        aiohttp.ClientSession(server.url) as session,
        open_channel(address) as channel,
        session.post("/v1/completions", json=asked | {"ignore_eos": True}) as stream,
    ):
        reading = asyncio.create_task(read(stream))
        await asyncio.sleep(3)  # Wait out the first ids, which are special tokens and bytes.
        arrivals.clear()
        for name, body in bodies:
            start = time.perf_counter()
            over_grpc, limit = name.endswith("gRPC"), name.partition(",")[0]
            message = await (_call(channel, body) if over_grpc else _post(session, body))
            seconds[name] = time.perf_counter() - start
            if not (limit in message or flag_of(limit) in message):
                raise SetupError(f"input past {name} got another answer: {message}")
            await asyncio.sleep(0.2)
        if reading.done():
            raise SetupError("the stream beside the refusals broke off")
        reading.cancel()
    return seconds, float(np.diff(arrivals).max())


async def _post(session: aiohttp.ClientSession, body: bytes) -> str:
    async def in_parts() -> AsyncIterator[bytes]:  # A Content-Length would be refused at once.
        for start in range(0, len(body), 2**20):
            yield body[start : start + 2**20]

    path = "/v1/chat/completions" if b'"messages"' in body[:100] else "/v1/completions"
    async with session.post(path, data=in_parts()) as response:
        return (await response.text())[:2000]


async def _call(channel: grpc.aio.Channel, body: bytes) -> str:
    decode: Any = channel.unary_stream("/jetstream_proto.Orchestrator/Decode")
    return str(await decode(body).details())
