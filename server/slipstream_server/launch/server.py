"""Puts a server together, runs it, and takes it down."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.contract import Limits
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.platform import host
from slipstream_engine.sizes import format_bytes
from slipstream_server.api.front_end_arguments import FrontEndArguments
from slipstream_server.api.ports import address_of, hold_ports, reserve_ports
from slipstream_server.api.tls import tls_context
from slipstream_server.config.options import ServerOptions, default_front_ends
from slipstream_server.launch.adapters import check_run_time_loading, first_adapters
from slipstream_server.launch.fallbacks import start_replicas
from slipstream_server.launch.front_ends import front_end_specs, metrics_folder
from slipstream_server.launch.replicas import Assignment
from slipstream_server.processes import control
from slipstream_server.processes.adapter_registry import AdapterRegistry
from slipstream_server.processes.shutdown import Shutdown
from slipstream_server.processes.spawn import Standby, allow_open_files, check_open_files
from slipstream_server.processes.supervisor import Child, Supervisor
from slipstream_server.service.model_text import defaults_of, read_model
from slipstream_server.telemetry.stderr_relay import StderrRelay, relay_stderr

log = logging.getLogger(__name__)

_FILES_A_CLIENT = 2.1  # A client may use both ports, and refused connections take a few more.


def serve(
    model: str,
    options: ServerOptions,
    assign: Callable[[Checkpoint], Sequence[Assignment]],
    source: SourceOptions = SourceOptions(),
    standby: Standby | None = None,
    engine: EngineOptions = EngineOptions(),  # noqa: B008  (It is frozen.)
) -> None:
    """Serves until SIGINT or SIGTERM, or until a replica or a front end keeps failing."""
    started, relay = time.monotonic(), relay_stderr()
    open_files = allow_open_files()
    check_open_files(children=2)  # Reading the model takes files too.
    scheme = "https" if tls_context(options) else "http"
    ports = reserve_ports(options)
    addresses = f"HTTP on {scheme}://{address_of(ports.http)}, gRPC on {address_of(ports.grpc)}"
    check_run_time_loading(options)
    checkpoint = read_model(model, source, options.chat_template, with_adapter=True).checkpoint
    adapters = first_adapters(checkpoint, engine, options)
    host.trim_heap()  # The tokenizer was read only for its faults.
    defaults, assignments = defaults_of(checkpoint, options), assign(checkpoint)
    count = options.api_server_count or default_front_ends(sum(x.chips for x in assignments))
    spare_files = check_open_files(count + len(assignments))
    # With no file left, a front end could not reach a replica.
    fitting = max(1, int(spare_files / _FILES_A_CLIENT))
    options = dataclasses.replace(options, max_connections=min(options.max_connections, fitting))
    with (
        hold_ports(ports, options, shared=count > 1) as options,
        metrics_folder() if count > 1 else contextlib.nullcontext() as folder,
        Supervisor(options, standby) as supervisor,
    ):
        arguments = FrontEndArguments(
            model=model, checkpoint=checkpoint, defaults=defaults, options=options, started=started
        )
        listeners = [supervisor.listeners[index] for index in range(len(assignments))]
        # The model's own adapter does not count against the limit.
        limit = options.max_lora_modules + bool(checkpoint.adapter_rank)
        registry = AdapterRegistry(adapters.served, limit)
        specs = front_end_specs(arguments, listeners, count, folder, registry)
        front_ends = list(map(supervisor.add, specs))
        engines = start_replicas(supervisor, assignments, checkpoint.identity, adapters.read_files)
        for front_end in front_ends:
            front_end.first_message = control.OpenPorts(engines)
            front_end.send(front_end.first_message)
        supervisor.await_ready(front_ends)
        shutdown = Shutdown(supervisor, front_ends)
        _warn_of_risks(engines, options, open_files, spare_files)
        _describe(options.model_names(model)[0], engines)
        _describe_lora(engines[0].limits, options)
        several = f", with {count} front ends" * (count > 1)
        log.info("Ready in %.0f s%s: %s", time.monotonic() - started, several, addresses)
        shutdown.supervise(_reporter_of_dropped_lines(relay, front_ends[0]))
        _stop(supervisor, shutdown)


def _reporter_of_dropped_lines(relay: StderrRelay, front_end: Child) -> Callable[[], None]:
    """One front end counts them, since a scrape adds up all the front ends' counters."""
    reported = 0

    def report() -> None:
        nonlocal reported
        if front_end.channel and front_end.ready_at and (new := relay.dropped_lines - reported):
            front_end.send(control.LinesDropped(new))
            reported += new

    return report


def _stop(supervisor: Supervisor, shutdown: Shutdown) -> None:
    if not supervisor.is_stopping:
        log.error("Shutting down, since %s", supervisor.failure)
        shutdown.begin()
    seconds = supervisor.options.shutdown_timeout
    log.info("Finishing running requests (up to %g s, or signal again)", seconds)
    stuck = shutdown.wait()
    # A failure's exit status has a service manager start the server afresh.
    if supervisor.failure:
        raise SetupError(supervisor.failure)
    if stuck:
        raise SetupError(f"{stuck[0].spec.name} did not finish its shutdown, and was killed")


def _warn_of_risks(
    engines: Sequence[control.LoadedEngine], options: ServerOptions, files: int, spare_files: int
) -> None:
    capacity = sum(x.limits.max_sequences + options.max_queued_requests for x in engines)
    if spare_files < _FILES_A_CLIENT * capacity:
        log.warning(
            "Only %d files may be open, too few for the %d requests that can run or wait. "
            "Raise `ulimit -Hn`, or lower --max-queued-requests.",
            files,
            capacity,
        )


def _describe(name: str, engines: Sequence[control.LoadedEngine]) -> None:
    info, limits = control.combine_engines(engines)
    weights = info.dtype if info.quantization == "none" else info.quantization
    weights += " with random weights" * info.dummy_weights
    log.info("Model: %s in %s, with a context of %d", name, weights, limits.max_model_len)
    replicas = f", in {len(engines)} replicas" * (len(engines) > 1)
    log.info("Device: %d x %s, %s kernels%s", info.chips, info.device, info.kernels, replicas)
    if speculation := limits.speculation:
        drafter = "ngram" if speculation.draft_step_cost is None else "a draft model"
        log.info(
            "Speculation: up to %d tokens from %s, while fewer than %d sequences run",
            speculation.max_draft_tokens,
            drafter,
            speculation.doubling_tokens,
        )
    log.info(
        "Memory: %s of weights, and %s of %s cache for %d tokens%s%s",
        format_bytes(info.weight_bytes),
        format_bytes(info.cache_bytes),
        info.kv_cache_dtype,
        sum(x.limits.cache_tokens for x in engines),
        _beside_full_pages(limits, len(engines)),
        f", and {format_bytes(info.draft_bytes)} for the draft model" * bool(info.draft_bytes),
    )


def _describe_lora(limits: Limits, options: ServerOptions) -> None:
    if lora := limits.lora:
        log.info(
            "LoRA: slots for %d of rank %d, %d in --lora-modules, and loading at run time %s",
            lora.slots,
            lora.rank,
            len(options.lora_modules),
            "on" if options.allowed_lora_paths else "off",
        )


def _beside_full_pages(limits: Limits, replicas: int) -> str:
    if limits.state_count:
        return f" and {replicas * limits.state_count} recurrent states"
    return (
        f" (more in sequences beyond the window of {limits.windows.size})" if limits.windows else ""
    )
