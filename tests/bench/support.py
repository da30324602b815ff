"""Scripted OpenAI and JetStream servers, made-up results, and the command."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import msgspec
from aiohttp import web
from click.testing import CliRunner

from slipstream_bench.commands import main
from slipstream_bench.load.workload import Workload
from slipstream_bench.results.files import read_results
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "slipstream_bench"]
TOKEN = {"choices": [{"text": " "}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}
_TRIAL_TOKENS = 4


def usage(prompt=8, output=100, cached=0):
    counts = {"prompt_tokens": prompt, "completion_tokens": output}
    return {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


async def at_once(body):
    for event in (TOKEN, END, usage(output=body["max_tokens"])):
        yield event


@contextlib.contextmanager
def mock(answer=at_once, *, entry=None, gate=lambda request: None):
    """Gives its URL. `answer` makes the events of each request but the trial one. `entry` adds to
    the model's entry. `gate` sees every request first, and may give a response of its own."""

    @web.middleware
    async def gated(request, handler):
        return await handler(request) if (response := gate(request)) is None else response

    async def models(request):
        return web.json_response({"data": [{"id": "mock"} | (entry or {})]})

    async def complete(request):
        body, response = await request.json(), web.StreamResponse()
        await response.prepare(request)
        async for event in (at_once if body["max_tokens"] == _TRIAL_TOKENS else answer)(body):
            if not isinstance(event, bytes):
                event = f": ping\r\ndata:{json.dumps(event)}\r\n\r\n".encode()
            await response.write(event)
        return response

    app, loop = web.Application(middlewares=[gated]), asyncio.new_event_loop()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/{route:.*}", complete)])
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def jetstream(gate=lambda context: None, on_request=lambda request: None):
    """Gives the URL of a server that has none of our fields, and so reports no usage."""

    class JetStream(pb_grpc.OrchestratorServicer):
        def Decode(self, request, context):
            gate(context)
            on_request(request)
            for _ in range(request.max_tokens):
                yield pb.DecodeResponse(stream_content={"samples": [{"token_ids": [7]}]})

    server = grpc.server(ThreadPoolExecutor(2))
    pb_grpc.add_OrchestratorServicer_to_server(JetStream(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(0)


def call(*arguments, fails=False):
    """The command in this process, which is quicker. Gives its output, and then any error."""
    done = CliRunner().invoke(main._bench, list(map(str, arguments)))
    assert bool(done.exit_code) == fails, (done.output, done.exception)
    return done.output + str(done.exception) if fails else done.stdout


def bench(*arguments, status=0, **more):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=900, **more
    )
    assert done.returncode == status, done.stderr
    return done


def workload(**changes):
    return Workload(**{"input_len": 8, "output_len": 100, "num_prompts": 1} | changes)


def write_results(results, path):
    path.write_bytes(msgspec.json.encode(results))


def made_up(speed=100.0, **changes):
    (sample,) = read_results(ROOT / "tests/samples/result-v1.json")
    return msgspec.structs.replace(sample, output_throughput=speed, **changes)


def scripted(*events):
    async def answer(body):
        for event in events:
            if isinstance(event, float):
                await asyncio.sleep(event)
            else:
                yield event

    return answer
