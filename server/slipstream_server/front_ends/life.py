"""One front end, from its links to the replicas to the end of its drain."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence

import uvloop

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.sizes import format_bytes
from slipstream_server.errors import Unavailable
from slipstream_server.generation_defaults import GenerationDefaults, read_generation_defaults
from slipstream_server.grpc.server import serve_grpc
from slipstream_server.model_text import ModelText
from slipstream_server.openai.server import serve_http
from slipstream_server.options import ServerOptions
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.ports import Ports, address_of, listen
from slipstream_server.replicas.balance import ALONE, Seat
from slipstream_server.replicas.replica import Link, Replica
from slipstream_server.replicas.router import Router
from slipstream_server.service import Service

log = logging.getLogger(__name__)


def queueing_of(options: ServerOptions) -> OrchestratorOptions:
    return OrchestratorOptions(
        max_queued_requests=options.max_queued_requests,
        prefix_caching=options.enable_prefix_caching,
    )


def defaults_of(checkpoint: Checkpoint, options: ServerOptions) -> GenerationDefaults:
    if options.generation_config == "auto":
        return read_generation_defaults(checkpoint.generation)
    return GenerationDefaults()


def make_service(
    model: str,
    text: ModelText,
    defaults: GenerationDefaults,
    options: ServerOptions,
    links: Sequence[Link],
    seat: Seat = ALONE,
) -> tuple[Service, Router]:
    replicas = [Replica(*link, step_timeout=options.step_timeout) for link in links]
    router, name = Router(replicas, queueing_of(options), seat), options.served_model_name or model
    return Service(name, text.tokenizer, text.template, router, defaults), router


@contextlib.asynccontextmanager
async def listening(service: Service, ports: Ports, options: ServerOptions) -> AsyncIterator[None]:
    """Serves within the block. On leaving it, the ports stay open until old work has finished."""
    grpc_address = address_of(ports.grpc)
    ports.grpc.close()  # gRPC binds for itself.
    listen(ports.http, "--port")
    await service.start()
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


def run_until_stopped(
    service: Service,
    router: Router,
    ports: Ports,
    options: ServerOptions,
    *,
    started: float,
    hear_stops: Callable[[Callable[[], None]], None],  # Sees to it that its argument is called.
    on_ready: Callable[[], None],
) -> None:
    """A first call to stop, or a replica's failure, starts the drain. Another cuts it short."""
    stop = asyncio.Event()

    def on_stop() -> None:
        if stop.is_set():
            service.fail_all(Unavailable("the server was shut down"))
        stop.set()

    async def run() -> None:
        hear_stops(on_stop)
        async with listening(service, ports, options):
            service.metrics.start_up_time.set(time.monotonic() - started)
            _describe(service)
            on_ready()
            reasons = [asyncio.create_task(event.wait()) for event in (stop, router.failed)]
            await asyncio.wait(reasons, return_when=asyncio.FIRST_COMPLETED)
            stop.set()
            log.info(
                "Finishing running requests (up to %g s, or signal again)", options.shutdown_timeout
            )

    service.metrics.load_time.set(time.monotonic() - started)
    gc.freeze()  # Or each full collection would walk all that start-up made.
    uvloop.run(run())


def _describe(service: Service) -> None:
    info, limits = service.info, service.limits
    weights = info.dtype if info.quantization == "none" else info.quantization
    weights += " with random weights" * info.dummy_weights
    log.info(
        "Model: %s in %s, with a context of %d", service.model_name, weights, limits.max_model_len
    )
    replicas = f", in {service.replica_count} replicas" * (service.replica_count > 1)
    log.info("Device: %d x %s, %s kernels%s", info.chips, info.device, info.kernels, replicas)
    log.info(
        "Memory: %s of weights, and %s of %s cache for %d tokens",
        format_bytes(info.weight_bytes),
        format_bytes(info.cache_bytes),
        info.kv_cache_dtype,
        limits.page_count * limits.page_size * service.replica_count,
    )
