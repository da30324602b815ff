"""The process of one of several front ends.

Its first socket leads to the supervisor. A `Start` comes from there, and then `SIGNAL` or `DRAIN`.
An empty frame goes back once it serves, and one with the cause if it fails.
"""

import asyncio
import logging
import pickle
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.progress import log_to_stderr
from slipstream_server.children import become_child
from slipstream_server.front_ends.life import defaults_of, make_service, run_until_stopped
from slipstream_server.model_text import read_text_of
from slipstream_server.options import ServerOptions
from slipstream_server.ports import reserve_ports
from slipstream_server.replicas import wire
from slipstream_server.replicas.balance import Seat
from slipstream_server.replicas.replica import Link

SIGNAL = b"s"  # The supervisor got one.
DRAIN = b"d"  # Another front end has ended. Unlike a signal, this never cuts a drain short.


@dataclass(frozen=True, kw_only=True)
class Start:
    model: str
    checkpoint: Checkpoint
    options: ServerOptions  # With the ports that were reserved.
    replicas: Sequence[wire.Ready]
    seat: Seat
    started: float


def _serve(start: Start, supervisor: socket.socket, sockets: Sequence[socket.socket]) -> str | None:
    """Returns a replica's failure, if that is what ended it."""

    def hear_stops(on_stop: Callable[[], None]) -> None:
        def read() -> None:
            if supervisor.recv(1) == SIGNAL:
                on_stop()
            else:
                router.failed.set()

        asyncio.get_running_loop().add_reader(supervisor.fileno(), read)

    logging.disable(logging.WARNING)  # The supervisor has read the same files, and said so.
    text = read_text_of(start.checkpoint, start.options.chat_template)
    links = list(map(Link, sockets, start.replicas))
    defaults = defaults_of(start.checkpoint, start.options)
    logging.disable(logging.NOTSET)
    service, router = make_service(start.model, text, defaults, start.options, links, start.seat)
    run_until_stopped(
        service,
        router,
        reserve_ports(start.options, shared=True),
        start.options,
        started=start.started,
        hear_stops=hear_stops,
        on_ready=lambda: supervisor.sendall(wire.with_length(b"")),
    )
    return router.failure


def main() -> None:
    supervisor, *sockets = become_child()
    start: Start = pickle.loads(next(wire.read_frames(supervisor)))
    log_to_stderr(logging.INFO if start.seat.number == 0 else logging.WARNING)
    try:
        failure = _serve(start, supervisor, sockets)
    except SetupError as error:
        failure = str(error)
    if failure:
        supervisor.sendall(wire.with_length(failure.encode()))


if __name__ == "__main__":
    main()
