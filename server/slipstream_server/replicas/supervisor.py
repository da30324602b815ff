"""Starts the replicas' processes, and sees that none is left behind. It opens no device."""

import contextlib
import itertools
import selectors
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from slipstream_engine.contract import Executor
from slipstream_engine.errors import SetupError
from slipstream_server.children import end_all, ending, spawn
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.replicas import wire
from slipstream_server.replicas.replica import Link

_MODULE = "slipstream_server.replicas.process"
_STOP_SECONDS = 10  # For a running step to end. One that is killed may leave libtpu's lock file.


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What one process is to serve, and where."""

    open_executor: Callable[[], Executor]  # It is pickled, and called there.
    environment: Mapping[str, str] = field(default_factory=dict)  # Added to ours.
    cpus: frozenset[int] | None = None
    chips: int = 0  # Zero on a CPU.


@contextlib.contextmanager
def run_replicas(
    assignments: Sequence[Assignment], queueing: OrchestratorOptions, *, front_ends: int = 1
) -> Iterator[list[list[Link]]]:
    """Enters once all are ready, with each front end's links to them. Call it on the main thread,
    since they die with the caller."""
    processes: list[subprocess.Popen[bytes]] = []
    sockets: list[tuple[socket.socket, ...]] = []  # By replica, then by front end.
    patience = 0
    try:
        for index, assignment in enumerate(assignments):
            near, far = zip(*(socket.socketpair() for _ in range(front_ends)), strict=True)
            sockets.append(near)
            processes.append(spawn(_MODULE, far, assignment.environment))
            start = wire.Start(
                open_executor=assignment.open_executor,
                queueing=queueing,
                cpus=assignment.cpus,
                quiet=index > 0,
            )
            with contextlib.suppress(ConnectionError):  # Its silence is noticed below.
                near[0].sendall(wire.frame(start))
        readies = _await_all([near[0] for near in sockets], processes)
        patience = _STOP_SECONDS
        yield [list(map(Link, own, readies)) for own in zip(*sockets, strict=True)]
    finally:
        for each in itertools.chain(*sockets):
            each.close()
        end_all(processes, patience)


def _await_all(
    links: Sequence[socket.socket], processes: Sequence[subprocess.Popen[bytes]]
) -> list[wire.Ready]:
    """The first to fail ends the wait."""
    ready: dict[int, wire.Ready] = {}
    with selectors.DefaultSelector() as selector:
        for index, link in enumerate(links):
            selector.register(link, selectors.EVENT_READ, index)
        while len(ready) < len(links):
            for key, _ in selector.select():
                index = key.data
                match next(map(wire.decode_event, wire.read_frames(links[index])), None):
                    case wire.Ready() as event:
                        ready[index] = event
                    case wire.Failed(cause):
                        raise SetupError(f"replica {index}: {cause}" if links[1:] else cause)
                    case _:
                        how = ending(processes[index].wait())
                        raise SetupError(f"replica {index} {how} while starting")
    return [ready[index] for index in range(len(links))]
