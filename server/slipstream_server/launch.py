"""Puts a server together, runs it, and takes it down."""

import asyncio
import contextlib
import errno
import gc
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import uvloop

from slipstream_engine.checkpoints.folder import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.sizes import format_bytes
from slipstream_server.command import allow_open_files
from slipstream_server.errors import Unavailable
from slipstream_server.grpc.server import serve_grpc
from slipstream_server.openai.server import serve_http
from slipstream_server.options import ServerOptions
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.replica import Replica
from slipstream_server.service import Service
from slipstream_server.text.chat_template import ChatTemplate
from slipstream_server.text.tokenizer import load_tokenizer
from slipstream_server.worker import open_executor

log = logging.getLogger(__name__)

_FILES_OF_OUR_OWN = 64


@dataclass(frozen=True)
class Ports:
    """Sockets that are bound but not listening. A busy port is found before the model loads,
    and a client is refused, not left hanging, until the server is ready."""

    http: socket.socket
    grpc: socket.socket


def serve(model: str, server: ServerOptions, engine: EngineOptions) -> None:
    """Serves until SIGINT or SIGTERM."""
    started = time.monotonic()
    ports = reserve_ports(server)
    folder = find_model(model)
    read_config(folder)  # An unsupported model is the first thing to hear about.
    tokenizer = load_tokenizer(folder)
    template = ChatTemplate(folder, tokenizer.special_tokens)
    queueing = OrchestratorOptions(
        max_queued_requests=server.max_queued_requests, prefix_caching=server.enable_prefix_caching
    )
    replica = Replica(open_executor(model, engine), queueing, step_timeout=server.step_timeout)
    service = Service(server.served_model_name or model, tokenizer, template, replica)
    capacity = replica.limits.max_sequences + server.max_queued_requests
    if (open_files := allow_open_files()) < capacity + _FILES_OF_OUR_OWN:
        log.warning(
            "Only %d files may be open, too few for the %d requests that can run or wait. "
            "Raise `ulimit -Hn`, or lower --max-queued-requests.",
            open_files,
            capacity,
        )
    gc.freeze()  # Or each full collection would walk all that start-up made, stalling every stream.
    uvloop.run(_serve_until_signal(service, ports, server.shutdown_timeout, started))


def reserve_ports(options: ServerOptions) -> Ports:
    if options.port == options.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {options.port}")
    return Ports(
        _bind(options.host, options.port, "--port"),
        _bind(options.host, options.grpc_port, "--grpc-port"),
    )


@contextlib.asynccontextmanager
async def front_ends(service: Service, ports: Ports, drain_seconds: float) -> AsyncIterator[None]:
    """Serves within the block. On leaving it, the ports stay open until old work has finished."""
    grpc_address = address_of(ports.grpc)
    ports.grpc.close()  # gRPC binds for itself.
    try:
        ports.http.listen()
    except OSError as error:  # Another server started at the same time, and was quicker.
        raise SetupError(f"{address_of(ports.http)} is in use; choose another --port") from error
    async with serve_grpc(service, grpc_address), serve_http(service, ports.http):
        service.start()
        try:
            yield
        finally:
            await service.drain(drain_seconds)


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _serve_until_signal(
    service: Service, ports: Ports, drain_seconds: float, started: float
) -> None:
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            service.fail_all(Unavailable("the server was shut down"))
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    addresses = f"HTTP on http://{address_of(ports.http)}, gRPC on {address_of(ports.grpc)}"
    async with front_ends(service, ports, drain_seconds):
        _describe(service)
        log.info("Ready in %.0f s: %s", time.monotonic() - started, addresses)
        await stop.wait()
        log.info("Finishing running requests (up to %g s, or signal again)", drain_seconds)


def _describe(service: Service) -> None:
    info, limits = service.info, service.limits
    weights = info.dtype if info.quantization == "none" else info.quantization
    weights += " with random weights" * info.dummy_weights
    log.info(
        "Model: %s in %s, with a context of %d", service.model_name, weights, limits.max_model_len
    )
    log.info("Device: %d x %s, %s kernels", info.chips, info.device, info.kernels)
    log.info(
        "Memory: %s of weights, and %s of %s cache for %d tokens",
        format_bytes(info.weight_bytes),
        format_bytes(info.cache_bytes),
        info.kv_cache_dtype,
        limits.page_count * limits.page_size,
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
