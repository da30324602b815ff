"""uvicorn, as one part of a process that decides for itself when to start and stop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from slipstream_server.api.guards.http_connection import Connections
from slipstream_server.api.openai.app import create_app
from slipstream_server.api.tls import tls_context
from slipstream_server.config.options import KEEP_ALIVE_SECONDS, ServerOptions
from slipstream_server.service.service import Service

_LAST_WRITES_SECONDS = 2


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serve_http(
    service: Service, bound: socket.socket, options: ServerOptions
) -> AsyncIterator[None]:
    connections, tls = Connections(options), tls_context(options)
    config = uvicorn.Config(
        create_app(service, options),
        http=connections.protocol(),
        ssl_context_factory=(lambda *_: tls) if tls else None,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([bound]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    sweeping = asyncio.create_task(connections.sweep())
    try:
        if serving.done():
            serving.result()
        yield
    finally:
        server.should_exit = True
        await serving
        sweeping.cancel()
