"""One front end, from its links to the replicas to the end of its drain."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from slipstream_server.generation_defaults import GenerationDefaults
from slipstream_server.grpc.server import serve_grpc
from slipstream_server.model_text import ModelText
from slipstream_server.openai.server import serve_http
from slipstream_server.options import ServerOptions
from slipstream_server.ports import Ports, address_of, listen
from slipstream_server.replicas.balance import ALONE, Seat
from slipstream_server.replicas.replica import Replica
from slipstream_server.replicas.roles import queueing_of
from slipstream_server.replicas.router import Router
from slipstream_server.service import Service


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
        reporting = asyncio.create_task(service.throughput.run(options.stats_interval))
        try:
            yield
        finally:
            await service.drain(options.shutdown_timeout)
            reporting.cancel()
