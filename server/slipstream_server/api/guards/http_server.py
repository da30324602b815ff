"""Runs uvicorn inside a process that handles its own signals, and decides when to stop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from slipstream_server.api.guards.http_connection import ConnectionPool
from slipstream_server.api.guards.tls_handshakes import Handshakes
from slipstream_server.api.tls import tls_context
from slipstream_server.config.options import KEEP_ALIVE_SECONDS, ServerOptions
from slipstream_server.telemetry.metrics import FrontEndMetrics

_LAST_WRITES_SECONDS = 2


class _ServerWithoutSignals(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serve_http(
    app: ASGIApp, bound: socket.socket, options: ServerOptions, metrics: FrontEndMetrics
) -> AsyncIterator[None]:
    connections, tls = ConnectionPool(options, metrics), tls_context(options)
    protocol: Any = Handshakes(connections, tls).protocol if tls else connections.protocol()
    config = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    server = _ServerWithoutSignals(config)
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
