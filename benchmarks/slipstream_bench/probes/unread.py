"""A probe of the memory that clients can hold by asking for large replies and never reading."""

import asyncio
import contextlib
import itertools
import json
import socket
import time
from typing import Any

import aiohttp
import grpc
import numpy as np
import psutil
import uvloop

from slipstream_bench.load import grpc_client
from slipstream_bench.load.client import LoadMessage, Stream
from slipstream_bench.load.workload import Workload
from slipstream_bench.probes.metrics import read_metrics
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc

_CLIENTS, _SLOTS, _STEP_MS, _CONTEXT = 100, 128, 4, 8192
# Both come within 5% of --max-request-tokens, by many choices and by long ones.
_MANY = {"n": 1000, "max_tokens": 1}
_LONG = {"n": 24, "max_tokens": 8000, "ignore_eos": True}
_PROMPT = list(range(1000, 1195))
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 20}
_SCORED = {"prompt": _PROMPT, "echo": True, "logprobs": 20}
_REQUESTS: list[tuple[str, dict[str, Any]]] = [
    ("/v1/completions", _SCORED | _MANY | {"stream": True}),
    ("/v1/chat/completions", _CHAT | _LONG | {"stream": True}),
    ("grpc", {"num_samples": 1000, "max_tokens": 1, "score_prompt": True}),
    ("/v1/completions", _SCORED | _MANY),
    ("/v1/chat/completions", _CHAT | _LONG),
    ("grpc", {"num_samples": 24, "max_tokens": 8000, "ignore_eos": True}),
]


def unread_memory(engine: EngineSpec) -> tuple[float, dict[str, float]]:
    """Returns the peak growth of all the server's processes. No client is ever timed out."""
    flags = (f"--model={engine.model}", f"--context={_CONTEXT}", "--send-timeout=3600")
    launch, address = servers.mock_executor(1, _STEP_MS, _SLOTS, *flags).with_grpc()
    with servers.started(launch, "the front end") as server:
        return uvloop.run(_run(server.url, address, psutil.Process(server.pid)))


async def _run(url: str, address: str, server: psutil.Process) -> tuple[float, dict[str, float]]:
    megabytes: list[float] = []
    stream = Stream()

    async def watch_memory() -> None:
        while True:
            processes = [server, *server.children(recursive=True)]
            megabytes.append(sum(x.memory_info().rss for x in processes) / 1e6)
            await asyncio.sleep(0.05)

    async def keep_streaming() -> None:
        async with grpc_client.connect(f"grpc://{address}", Workload(), None) as client:
            await client.describe(None)
            while True:  # If a stream fails, so does the probe.
                await client.send([LoadMessage("user", _PROMPT)], _CONTEXT - 200, stream)

    async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
        session = await stack.enter_async_context(aiohttp.ClientSession(url))
        await session.post("/tokenize", json=_CHAT)  # The template's process starts here.
        tasks = [group.create_task(watch_memory()), group.create_task(keep_streaming())]
        start = time.monotonic()
        # A request that is alone may exceed the budget, so the largest of all comes first.
        async with session.post("/v1/chat/completions", json=_CHAT | _LONG) as largest:
            largest.raise_for_status()
        for path, body in itertools.islice(itertools.cycle(_REQUESTS), _CLIENTS):
            if path == "grpc":
                # Without this option, the client's library would read megabytes ahead.
                channel = grpc.aio.insecure_channel(address, [("grpc.http2.bdp_probe", 0)])
                stub = pb_grpc.OrchestratorStub(await stack.enter_async_context(channel))
                asked = pb.DecodeRequest(token_content={"token_ids": _PROMPT}, logprobs=20, **body)
                stack.callback(stub.Decode(asked).cancel)
            else:
                stack.enter_context(post_and_never_read(url, path, body))
            await _await_requests(session, "waiting", 0)  # Otherwise the queue would refuse most.
        await _await_requests(session, "running", 1)
        await asyncio.sleep(5)  # The last replies may still be being encoded.
        for task in tasks:
            task.cancel()
    return max(megabytes) - megabytes[0], {
        "at the end, MB": megabytes[-1] - megabytes[0],
        "the other stream's tokens/s": len(stream.arrivals) / (time.monotonic() - start),
        "its longest gap, s": float(np.diff(stream.arrivals).max()),
    }


def post_and_never_read(url: str, path: str, body: dict[str, Any]) -> socket.socket:
    link, text = socket.socket(), json.dumps(body).encode()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(("127.0.0.1", int(url.rpartition(":")[2])))
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(text)}\r\n\r\n"
    link.sendall(head.encode() + text)
    return link


async def _await_requests(session: aiohttp.ClientSession, state: str, at_most: int) -> None:
    async with asyncio.timeout(300):
        while True:
            await asyncio.sleep(0.2)
            if (await read_metrics(session))[f"requests_{state}"] <= at_most:
                return
