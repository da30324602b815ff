"""A front end's process. It reads the tokenizer while the replicas load, and then serves."""

import asyncio
import gc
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
from slipstream_server.processes.heartbeat import start_heartbeat
from slipstream_server.processes.spawn import become_child
from slipstream_server.routing.balancer import FrontEndRank
from slipstream_server.routing.replica_client import ReplicaClient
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

    def wait_for_drain() -> None:
        while isinstance(message := supervisor.receive(), control.LinesDropped):
            service.metrics.log_lines_dropped.inc(message.count)

    if not front_end.restarts:
        service.metrics.model_load_seconds.set(time.monotonic() - arguments.started)
    try:
        async with listening(service, reserve_ports(options, shared=front_end.count > 1), options):
            if not front_end.restarts:
                service.metrics.start_up_seconds.set(time.monotonic() - arguments.started)
            gc.freeze()  # Each full collection would otherwise walk all that start-up made.
            gc.set_threshold(_YOUNG_OBJECTS)
            releasing = asyncio.create_task(release_memory_when_idle(service.pending))
            supervisor.send(control.Ready())
            start_heartbeat(supervisor, loop_responds)
            await loop.run_in_executor(None, wait_for_drain)  # A first `Drain` ends the block.
            releasing.cancel()
            second_drain = loop.run_in_executor(None, wait_for_drain)
            second_drain.add_done_callback(
                lambda _: service.fail_all(Unavailable("the server was shut down"))
            )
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
