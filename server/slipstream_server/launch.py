"""Puts a server together, runs it, and takes it down."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import SourceOptions
from slipstream_server.command import allow_open_files
from slipstream_server.front_ends.life import (
    defaults_of,
    make_service,
    queueing_of,
    run_until_stopped,
)
from slipstream_server.front_ends.pool import run_pool
from slipstream_server.model_text import read_model
from slipstream_server.options import ServerOptions, default_front_ends
from slipstream_server.ports import Ports, reserve_ports
from slipstream_server.replicas.replica import Link
from slipstream_server.replicas.router import Router
from slipstream_server.replicas.supervisor import Assignment, run_replicas
from slipstream_server.service import Service

log = logging.getLogger(__name__)

_FILES_OF_OUR_OWN = 64


def serve(
    model: str,
    server: ServerOptions,
    assign: Callable[[Checkpoint], Sequence[Assignment]],
    source: SourceOptions = SourceOptions(),
) -> None:
    """Serves until SIGINT or SIGTERM, or until a replica or a front end fails."""
    started = time.monotonic()
    ports = reserve_ports(server)
    addresses, text = str(ports), read_model(model, source, server.chat_template)
    defaults = defaults_of(text.checkpoint, server)
    assignments = assign(text.checkpoint)
    count = server.api_server_count or default_front_ends(sum(x.chips for x in assignments))
    allow_open_files()  # Each front end has a socket to each replica.

    def on_ready() -> None:
        several = f", with {count} front ends" * (count > 1)
        log.info("Ready in %.0f s%s: %s", time.monotonic() - started, several, addresses)

    with run_replicas(assignments, queueing_of(server), front_ends=count) as links:
        _warn_of_risks(links[0], server, ports)
        if count > 1:
            return run_pool(
                model, text.checkpoint, server, ports, links, started=started, on_ready=on_ready
            )
        service, router = make_service(model, text, defaults, server, links[0])
        run_until_stopped(
            service,
            router,
            ports,
            server,
            started=started,
            hear_stops=_on_signals,
            on_ready=on_ready,
        )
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
    text = read_model(model, source, server.chat_template)
    defaults = defaults_of(text.checkpoint, server)
    with run_replicas(assign(text.checkpoint), queueing_of(server)) as (links,):
        yield make_service(model, text, defaults, server, links)


def _on_signals(stop: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)


def _warn_of_risks(replicas: Sequence[Link], server: ServerOptions, ports: Ports) -> None:
    capacity = sum(x.ready.limits.max_sequences + server.max_queued_requests for x in replicas)
    if (open_files := allow_open_files()) < capacity + _FILES_OF_OUR_OWN:
        log.warning(
            "Only %d files may be open, too few for the %d requests that can run or wait. "
            "Raise `ulimit -Hn`, or lower --max-queued-requests.",
            open_files,
            capacity,
        )
    if not (server.api_key or ipaddress.ip_address(ports.http.getsockname()[0]).is_loopback):
        log.warning("Anyone who can reach this machine can use the server; see --api-key")
