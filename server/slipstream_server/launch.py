"""Puts a server together, runs it, and takes it down."""

import asyncio
import contextlib
import errno
import gc
import ipaddress
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass

import uvloop

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import SourceOptions
from slipstream_engine.sizes import format_bytes
from slipstream_server.command import allow_open_files
from slipstream_server.errors import Unavailable
from slipstream_server.generation_defaults import GenerationDefaults, read_generation_defaults
from slipstream_server.grpc.server import serve_grpc
from slipstream_server.model_text import read_model
from slipstream_server.openai.server import serve_http
from slipstream_server.options import ServerOptions
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.replicas.router import Router
from slipstream_server.replicas.supervisor import Assignment, run_replicas
from slipstream_server.service import Service

log = logging.getLogger(__name__)

_FILES_OF_OUR_OWN = 64


@dataclass(frozen=True)
class Ports:
    """Sockets that are bound but not listening. A busy port is found before the model loads,
    and a client is refused, not left hanging, until the server is ready."""

    http: socket.socket
    grpc: socket.socket


def serve(
    model: str,
    server: ServerOptions,
    assign: Callable[[Checkpoint], Sequence[Assignment]],
    source: SourceOptions = SourceOptions(),
) -> None:
    """Serves until SIGINT or SIGTERM, or until a replica fails."""
    started = time.monotonic()
    ports = reserve_ports(server)
    with open_service(model, server, assign, source) as (service, router):
        service.metrics.load_time.set(time.monotonic() - started)
        _warn_of_risks(service, server, ports)
        gc.freeze()  # Or each full collection would walk all that start-up made.
        uvloop.run(_serve_until_stopped(service, router.failed, ports, server, started))
    if router.failure:
        raise SetupError(router.failure)  # So that a service manager starts it afresh.


@contextlib.contextmanager
def open_service(
    model: str,
    server: ServerOptions,
    assign: Callable[[Checkpoint], Sequence[Assignment]],
    source: SourceOptions,
) -> Iterator[tuple[Service, Router]]:
    """Enters with the replicas ready, and the service not started. They die with this thread."""
    checkpoint, tokenizer, template = read_model(model, source, server.chat_template)
    defaults = GenerationDefaults()
    if server.generation_config == "auto":
        defaults = read_generation_defaults(checkpoint.generation)
    queueing = OrchestratorOptions(
        max_queued_requests=server.max_queued_requests, prefix_caching=server.enable_prefix_caching
    )
    with run_replicas(assign(checkpoint), queueing, step_timeout=server.step_timeout) as replicas:
        router, name = Router(replicas, queueing), server.served_model_name or model
        yield Service(name, tokenizer, template, router, defaults), router


def reserve_ports(options: ServerOptions) -> Ports:
    if options.port == options.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {options.port}")
    return Ports(
        _bind(options.host, options.port, "--port"),
        _bind(options.host, options.grpc_port, "--grpc-port"),
    )


@contextlib.asynccontextmanager
async def front_ends(service: Service, ports: Ports, options: ServerOptions) -> AsyncIterator[None]:
    """Serves within the block. On leaving it, the ports stay open until old work has finished."""
    grpc_address = address_of(ports.grpc)
    ports.grpc.close()  # gRPC binds for itself.
    try:
        ports.http.listen()
    except OSError as error:  # Another server started at the same time, and was quicker.
        raise SetupError(f"{address_of(ports.http)} is in use; choose another --port") from error
    await service.start()
    async with serve_grpc(service, grpc_address, options), serve_http(service, ports.http, options):
        reporting = asyncio.create_task(service.throughput.run(options.stats_interval))
        try:
            yield
        finally:
            await service.drain(options.shutdown_timeout)
            reporting.cancel()


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _serve_until_stopped(
    service: Service, failed: asyncio.Event, ports: Ports, options: ServerOptions, started: float
) -> None:
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            service.fail_all(Unavailable("the server was shut down"))
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    addresses = f"HTTP on http://{address_of(ports.http)}, gRPC on {address_of(ports.grpc)}"
    async with front_ends(service, ports, options):
        service.metrics.start_up_time.set(time.monotonic() - started)
        _describe(service)
        log.info("Ready in %.0f s: %s", time.monotonic() - started, addresses)
        reasons = [asyncio.create_task(event.wait()) for event in (stop, failed)]
        await asyncio.wait(reasons, return_when=asyncio.FIRST_COMPLETED)
        stop.set()
        log.info(
            "Finishing running requests (up to %g s, or signal again)", options.shutdown_timeout
        )


def _warn_of_risks(service: Service, server: ServerOptions, ports: Ports) -> None:
    capacity = service.replica_count * (service.limits.max_sequences + server.max_queued_requests)
    if (open_files := allow_open_files()) < capacity + _FILES_OF_OUR_OWN:
        log.warning(
            "Only %d files may be open, too few for the %d requests that can run or wait. "
            "Raise `ulimit -Hn`, or lower --max-queued-requests.",
            open_files,
            capacity,
        )
    if not (server.api_key or ipaddress.ip_address(ports.http.getsockname()[0]).is_loopback):
        log.warning("Anyone who can reach this machine can use the server; see --api-key")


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


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # For a name such as localhost, IPv4 is what most clients try.
        family, kind, protocol, _, address = min(candidates, key=lambda each: each[0])
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use; choose another with {flag}") from error
        raise SetupError(f"cannot listen on --host {host} {flag} {port}: {error}") from error
    return bound
