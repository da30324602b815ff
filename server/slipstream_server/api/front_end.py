"""One front end, from its connections to the replicas to the end of its drain."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from slipstream_server.api.grpc.server import serve_grpc
from slipstream_server.api.guards.http_server import serve_http
from slipstream_server.api.http.app import create_app
from slipstream_server.api.ports import Ports, address_of, listen
from slipstream_server.config.options import ServerOptions
from slipstream_server.routing.balancer import ONLY_FRONT_END, FrontEndRank
from slipstream_server.routing.replica_client import ReplicaClient
from slipstream_server.routing.router import Router
from slipstream_server.service.adapter_loader import AdapterLoader
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.model_text import ModelText
from slipstream_server.service.service import Service


def make_service(
    model: str,
    text: ModelText,
    defaults: GenerationDefaults,
    options: ServerOptions,
    replicas: Sequence[ReplicaClient],
    front_end: FrontEndRank = ONLY_FRONT_END,
) -> Service:
    router, names = Router(replicas, options, front_end), options.model_names(model)
    return Service(names, text.tokenizer, text.template, router, defaults, options, options.seed)


@contextlib.asynccontextmanager
async def listening(
    service: Service, ports: Ports, options: ServerOptions, loader: AdapterLoader | None = None
) -> AsyncIterator[None]:
    """Serves within the block. On leaving it, the ports stay open until old work has finished."""
    grpc_address = address_of(ports.grpc)
    ports.grpc.close()  # gRPC binds for itself.
    if loader:
        await loader.start()
    await service.start()
    loader = loader if options.allowed_lora_paths else None  # Otherwise no client may reach it.
    listen(ports.http, "--port")
    async with (
        serve_grpc(service, grpc_address, options, loader, shared=ports.shared),
        serve_http(create_app(service, options, loader), ports.http, options, service.metrics),
    ):
        reporting = asyncio.create_task(
            service.monitor.run(options.stats_interval, quiet=options.disable_log_stats)
        )
        try:
            yield
        finally:
            await service.drain(options.shutdown_timeout)
            reporting.cancel()
