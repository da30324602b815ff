"""Starts the replicas' processes, and sees that none is left behind. It opens no device."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from slipstream_engine.contract import Executor
from slipstream_engine.errors import SetupError
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.replicas import wire
from slipstream_server.replicas.replica import Replica

_STOP_SECONDS = 10  # For a running step to end. One that is killed may leave libtpu's lock file.


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What one process is to serve, and where."""

    open_executor: Callable[[], Executor]  # It is pickled, and called there.
    environment: Mapping[str, str] = field(default_factory=dict)  # Added to ours.
    cpus: frozenset[int] | None = None


@contextlib.contextmanager
def run_replicas(
    assignments: Sequence[Assignment], queueing: OrchestratorOptions, *, step_timeout: float
) -> Iterator[list[Replica]]:
    """Enters once all are ready. Call it on the main thread, since they die with the caller."""
    processes: list[subprocess.Popen[bytes]] = []
    links: list[socket.socket] = []
    patience = 0
    try:
        for index, assignment in enumerate(assignments):
            near, far = socket.socketpair()
            links.append(near)
            with far:
                processes.append(_spawn(far, assignment.environment))
            start = wire.Start(
                open_executor=assignment.open_executor,
                queueing=queueing,
                cpus=assignment.cpus,
                quiet=index > 0,
            )
            with contextlib.suppress(ConnectionError):  # Its silence is noticed below.
                near.sendall(wire.frame(start))
        readies = _await_all(links, processes)
        patience = _STOP_SECONDS
        yield [
            Replica(link, ready, step_timeout=step_timeout)
            for link, ready in zip(links, readies, strict=True)
        ]
    finally:
        for link in links:
            link.close()
        deadline = time.monotonic() + patience
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()


def _spawn(link: socket.socket, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    module = "slipstream_server.replicas.process"
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(link.fileno()), str(os.getpid())],
        stdin=subprocess.DEVNULL,
        env={**os.environ, **environment},
        pass_fds=[link.fileno()],
        start_new_session=True,  # Out of the reach of a terminal's Ctrl-C.
    )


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
                        ending = _ending(processes[index].wait())
                        raise SetupError(f"replica {index} {ending} while starting")
    return [ready[index] for index in range(len(links))]


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for want of memory,"
    return f"ended with status {status}" if status >= 0 else f"died of signal {-status}"
