"""A front end's process. It reads the tokenizer while the replicas load, and then serves."""

import asyncio
import contextlib
import gc
import itertools
import logging
import threading
import time
from collections.abc import Sequence

import uvloop

from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host
from slipstream_server.api.front_end import listening, make_service
from slipstream_server.api.front_end_arguments import FrontEndArguments
from slipstream_server.api.ports import reserve_ports
from slipstream_server.errors import Unavailable
from slipstream_server.processes import control
from slipstream_server.processes.channel import start_thread
from slipstream_server.processes.heartbeat import start_heartbeat
from slipstream_server.processes.spawn import become_child
from slipstream_server.routing.balancer import FrontEndRank
from slipstream_server.routing.replica_client import ReplicaClient
from slipstream_server.service.adapter_loader import AdapterLoader
from slipstream_server.service.idle_memory import release_memory_when_idle
from slipstream_server.service.model_text import ModelText, read_text_of
from slipstream_server.telemetry.logs import start_logging

# At Python's 700, a deep queue's objects would be walked again and again while they wait.
_YOUNG_OBJECTS = 20_000


async def _serve(
    arguments: FrontEndArguments,
    front_end: FrontEndRank,
    text: ModelText,
    supervisor: control.SupervisorChannel,
    replicas: Sequence[ReplicaClient],
) -> None:
    options, loop = arguments.options, asyncio.get_running_loop()
    service = make_service(arguments.model, text, arguments.defaults, options, replicas, front_end)

    def loop_responds() -> bool:
        """Blocks while the event loop does, so that the heartbeats stop too."""
        responded = threading.Event()
        loop.call_soon_threadsafe(responded.set)
        return responded.wait()

    def handle(message: control.FromSupervisor) -> None:
        match message:
            case control.LinesDropped(count):
                service.metrics.log_lines_dropped.inc(count)
            case control.AdaptersChanged() | control.AdapterAnswer() if loader:
                loader.receive(message)
            case control.Drain() if is_draining.is_set():
                service.fail_all(Unavailable("the server was shut down"))
            case control.Drain():
                is_draining.set()

    def listen() -> None:
        """A hang-up ends the drain at once, as a second signal does."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            for message in itertools.chain(supervisor, [control.Drain()] * 2):
                loop.call_soon_threadsafe(handle, message)

    is_draining, loader = asyncio.Event(), None
    if service.limits.lora:
        loader = AdapterLoader(service, arguments.checkpoint, options, supervisor.send)
    start_thread(listen)
    if not front_end.restarts:
        service.metrics.model_load_seconds.set(time.monotonic() - arguments.started)
    try:
        ports = reserve_ports(options, shared=front_end.count > 1)
        async with listening(service, ports, options, loader):
            if not front_end.restarts:
                service.metrics.start_up_seconds.set(time.monotonic() - arguments.started)
            gc.freeze()  # Each full collection would otherwise walk all that start-up made.
            gc.set_threshold(_YOUNG_OBJECTS)
            releasing = asyncio.create_task(release_memory_when_idle(service.pending))
            supervisor.send(control.Ready())
            start_heartbeat(supervisor, loop_responds)
            await is_draining.wait()
            releasing.cancel()
    except SetupError as error:
        supervisor.send(control.Failed(str(error)))
    finally:
        supervisor.close()  # This ends the thread that is waiting for a message.


def main() -> None:
    host.use_one_heap()
    (arguments, front_end), (connection, *listeners) = become_child()
    options = arguments.options
    supervisor = control.SupervisorChannel(connection, control.FromSupervisor)
    start_logging(options.log_format, logging.ERROR)  # The supervisor has logged these warnings.
    try:
        text = read_text_of(arguments.checkpoint, options.chat_template, options)
    except SetupError as error:
        return supervisor.send(control.Failed(str(error)))
    level = logging.INFO if front_end.rank == 0 else logging.WARNING
    start_logging(options.log_format, level, requests=options.enable_log_requests)
    if isinstance(message := supervisor.receive(), control.OpenPorts):
        # After a fallback to one replica, there are listeners to spare.
        replicas = list(map(ReplicaClient, listeners, message.engines))
        uvloop.run(_serve(arguments, front_end, text, supervisor, replicas))


if __name__ == "__main__":
    main()
