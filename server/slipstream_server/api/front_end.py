"""One front end, from its links to the replicas to the end of its drain."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from slipstream_server.api.grpc.server import serve_grpc
from slipstream_server.api.openai.server import serve_http
from slipstream_server.api.ports import Ports, address_of, listen
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.replicas import queueing_of
from slipstream_server.routing.balancer import ALONE, Seat
from slipstream_server.routing.replica_client import Replica
from slipstream_server.routing.router import Router
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.model_text import ModelText
from slipstream_server.service.service import Service


def make_service(
    model: str,
    text: ModelText,
    defaults: GenerationDefaults,
    options: ServerOptions,
    replicas: Sequence[Replica],
    seat: Seat = ALONE,
) -> Service:
    router, name = Router(replicas, queueing_of(options), seat), options.served_model_name or model
    return Service(name, text.tokenizer, text.template, router, defaults, options)


@contextlib.asynccontextmanager
async def listening(service: Service, ports: Ports, options: ServerOptions) -> AsyncIterator[None]:
    """Serves within the block. On leaving it, the ports stay open until old work has finished."""
    grpc_address = address_of(ports.grpc)
    ports.grpc.close()  # gRPC binds for itself.
    await service.start()
    listen(ports.http, "--port")
    async with (
        serve_grpc(service, grpc_address, options, shared=ports.shared),
        serve_http(service, ports.http, options),
    ):
        reporting = asyncio.create_task(service.monitor.run(options.stats_interval))
        try:
            yield
        finally:
            await service.drain(options.shutdown_timeout)
            reporting.cancel()
