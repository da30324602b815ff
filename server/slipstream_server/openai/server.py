"""uvicorn, as one part of a process that decides for itself when to start and stop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from slipstream_server.openai.app import create_app
from slipstream_server.options import ServerOptions
from slipstream_server.service import Service

# Longer than a proxy keeps an idle connection (600 s at Google's load balancers). If we closed
# first, the proxy could send a request into a closing connection.
_KEEP_ALIVE_SECONDS = 620
_LAST_WRITES_SECONDS = 2


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serve_http(
    service: Service, bound: socket.socket, options: ServerOptions
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        create_app(service, options),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([bound]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    try:
        if serving.done():
            serving.result()
        yield
    finally:
        server.should_exit = True
        await serving
