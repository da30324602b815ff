"""Puts a server together, runs it, and takes it down."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from collections.abc import Callable, Sequence

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import SourceOptions
from slipstream_engine.platform import host
from slipstream_engine.sizes import format_bytes
from slipstream_server.api.ports import address_of, hold_ports, reserve_ports
from slipstream_server.api.tls import tls_context
from slipstream_server.cli.command import allow_open_files
from slipstream_server.config.options import EXIT_SECONDS, ServerOptions, default_front_ends
from slipstream_server.launch.fallbacks import start_replicas
from slipstream_server.launch.front_ends import Setting, front_end_roles
from slipstream_server.launch.replicas import Assignment
from slipstream_server.processes import control
from slipstream_server.processes.supervisor import Child, Supervisor
from slipstream_server.replica.listener import new_door
from slipstream_server.service.model_text import defaults_of, read_model

log = logging.getLogger(__name__)

_FILES_OF_OUR_OWN = 64
_FILES_A_CLIENT = 2.1  # One for each port, and some for the connections that are refused.


def serve(
    model: str,
    options: ServerOptions,
    assign: Callable[[Checkpoint], Sequence[Assignment]],
    source: SourceOptions = SourceOptions(),
) -> None:
    """Serves until SIGINT or SIGTERM, or until a replica or a front end keeps failing."""
    started = time.monotonic()
    scheme = "https" if tls_context(options) else "http"
    ports = reserve_ports(options)
    addresses = f"HTTP on {scheme}://{address_of(ports.http)}, gRPC on {address_of(ports.grpc)}"
    checkpoint = read_model(model, source, options.chat_template).checkpoint
    host.give_back_freed_memory()  # The tokenizer was read only for its faults.
    defaults, assignments = defaults_of(checkpoint, options), assign(checkpoint)
    count = options.api_server_count or default_front_ends(sum(x.chips for x in assignments))
    open_files = allow_open_files()
    # With no file left, a front end could not reach a replica.
    fitting = max(1, int((open_files - _FILES_OF_OUR_OWN) / _FILES_A_CLIENT))
    options = dataclasses.replace(options, max_connections=min(options.max_connections, fitting))
    with contextlib.ExitStack() as stack:
        options = stack.enter_context(hold_ports(ports, options, shared=count > 1))
        doors = [stack.enter_context(new_door()) for _ in assignments]
        setting = Setting(
            model=model, checkpoint=checkpoint, defaults=defaults, options=options, started=started
        )
        roles = stack.enter_context(front_end_roles(setting, doors, count))
        supervisor = stack.enter_context(
            Supervisor(
                max_restarts=options.max_restarts, heartbeat_timeout=options.heartbeat_timeout
            )
        )
        front_ends = list(map(supervisor.add, roles))
        engines = start_replicas(supervisor, assignments, doors, options, checkpoint.identity)
        for front_end in front_ends:
            front_end.greeting = control.Open(engines)
            front_end.tell(front_end.greeting)
        supervisor.await_ready(front_ends)
        supervisor.is_starting = False
        shutdown = _Shutdown(supervisor, front_ends, options.shutdown_timeout)
        _warn_of_risks(engines, options, open_files)
        _describe(options.served_model_name or model, engines)
        several = f", with {count} front ends" * (count > 1)
        log.info("Ready in %.0f s%s: %s", time.monotonic() - started, several, addresses)
        shutdown.supervise_until_done()


class _Shutdown:
    """A first signal, or a crash loop, starts the drain. Another signal cuts it short."""

    def __init__(self, supervisor: Supervisor, front_ends: Sequence[Child], seconds: float) -> None:
        self._supervisor = supervisor
        self._front_ends = front_ends
        self._seconds = seconds
        self._deadline = math.inf
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._drain())

    def supervise_until_done(self) -> None:
        supervisor = self._supervisor
        while not (supervisor.is_stopping or supervisor.failure):
            supervisor.poll()
        if not supervisor.is_stopping:
            log.error("Shutting down, since %s", supervisor.failure)
            self._drain()
        log.info("Finishing running requests (up to %g s, or signal again)", self._seconds)
        for front_end in self._front_ends:
            if not front_end.ready_at:  # It is being replaced, and has no clients.
                supervisor.kill(front_end)
        while any(x.link for x in self._front_ends) and time.monotonic() < self._deadline:
            supervisor.poll()
        for stuck in (x for x in self._front_ends if x.link):
            supervisor.kill(stuck)
            how = f"{stuck.role.name} did not finish its shutdown, and was killed"
            supervisor.failure = supervisor.failure or how
        if supervisor.failure:
            raise SetupError(supervisor.failure)  # So that a service manager starts it afresh.

    def _drain(self) -> None:
        draining = 0 if self._supervisor.is_stopping else self._seconds
        self._deadline = min(self._deadline, time.monotonic() + draining + EXIT_SECONDS)
        self._supervisor.is_stopping = True
        for front_end in self._front_ends:
            front_end.tell(control.Drain())


def _warn_of_risks(engines: Sequence[control.Engine], options: ServerOptions, files: int) -> None:
    capacity = sum(x.limits.max_sequences + options.max_queued_requests for x in engines)
    if files < _FILES_A_CLIENT * capacity + _FILES_OF_OUR_OWN:
        log.warning(
            "Only %d files may be open, too few for the %d requests that can run or wait. "
            "Raise `ulimit -Hn`, or lower --max-queued-requests.",
            files,
            capacity,
        )


def _describe(name: str, engines: Sequence[control.Engine]) -> None:
    info, limits = control.whole_of(engines)
    weights = info.dtype if info.quantization == "none" else info.quantization
    weights += " with random weights" * info.dummy_weights
    log.info("Model: %s in %s, with a context of %d", name, weights, limits.max_model_len)
    replicas = f", in {len(engines)} replicas" * (len(engines) > 1)
    log.info("Device: %d x %s, %s kernels%s", info.chips, info.device, info.kernels, replicas)
    log.info(
        "Memory: %s of weights, and %s of %s cache for %d tokens",
        format_bytes(info.weight_bytes),
        format_bytes(info.cache_bytes),
        info.kv_cache_dtype,
        sum(x.limits.page_count * x.limits.page_size for x in engines),
    )
