"""Runs several front ends on the same ports. The kernel spreads connections over them."""

import contextlib
import fcntl
import logging
import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_server.children import end_all, ending, spawn
from slipstream_server.front_ends.process import DRAIN, SIGNAL, Start
from slipstream_server.metrics import SHARED_FOLDER_VARIABLE
from slipstream_server.options import ServerOptions
from slipstream_server.ports import Ports, share_ports
from slipstream_server.replicas import wire
from slipstream_server.replicas.balance import Seat
from slipstream_server.replicas.replica import Link

log = logging.getLogger(__name__)

_EXIT_SECONDS = 10  # After its drain, before a front end counts as stuck.
_POLL_SECONDS = 1
_MODULE = "slipstream_server.front_ends.process"


def run_pool(
    model: str,
    checkpoint: Checkpoint,
    options: ServerOptions,
    ports: Ports,
    links: Sequence[Sequence[Link]],  # By front end, then by replica.
    *,
    started: float,
    on_ready: Callable[[], None],
) -> None:
    """Returns once all have drained after a signal. If one ends otherwise, the rest drain too."""
    processes: list[subprocess.Popen[bytes]] = []
    controls: list[socket.socket] = []
    with share_ports(ports, options) as options, _metrics_folder() as metrics:
        try:
            for index, own in enumerate(links):
                near, far = socket.socketpair()
                controls.append(near)
                sockets = [far, *(link.socket for link in own)]
                processes.append(spawn(_MODULE, sockets, {SHARED_FOLDER_VARIABLE: metrics}))
                start = Start(
                    model=model,
                    checkpoint=checkpoint,
                    options=options,
                    replicas=[link.ready for link in own],
                    seat=Seat(index, len(links)),
                    started=started,
                )
                with contextlib.suppress(ConnectionError):  # Its silence is noticed below.
                    near.sendall(wire.with_length(pickle.dumps(start)))
            _watch(processes, controls, on_ready, options.shutdown_timeout)
        finally:
            end_all(processes, 0)


@contextlib.contextmanager
def _metrics_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="slipstream-metrics-") as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # systemd then spares it, however old it gets.
            yield folder
        finally:
            os.close(descriptor)


def _watch(
    processes: Sequence[subprocess.Popen[bytes]],
    controls: Sequence[socket.socket],
    on_ready: Callable[[], None],
    drain_seconds: float,
) -> None:
    starting, failure, deadline = len(controls), None, math.inf

    def tell_all(command: bytes) -> None:
        nonlocal deadline
        draining = 0 if command == SIGNAL and deadline < math.inf else drain_seconds
        deadline = min(deadline, time.monotonic() + draining + _EXIT_SECONDS)
        for control in controls:
            with contextlib.suppress(OSError):
                control.send(command)

    for index, said in _messages(controls, lambda: time.monotonic() < deadline):
        if said == b"":
            starting -= 1
            if not starting:
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: tell_all(SIGNAL))
                on_ready()
            continue
        if said:
            failure = failure or said.decode()
        elif status := processes[index].wait():
            doing = "starting" if starting else "serving"
            failure = failure or f"front end {index} {ending(status)} while {doing}"
            if not starting:
                log.error("Front end %d has died, so the server will shut down", index)
        if starting:
            break
        tell_all(DRAIN)
    if failure:
        raise SetupError(failure)


def _messages(
    controls: Sequence[socket.socket], in_time: Callable[[], bool]
) -> Iterator[tuple[int, bytes | None]]:
    """What each front end says, and then None as it ends."""
    with selectors.DefaultSelector() as selector:
        for index, control in enumerate(controls):
            selector.register(control, selectors.EVENT_READ, (index, bytearray()))
        while selector.get_map():
            if not in_time():
                raise SetupError("a front end did not finish its shutdown, and was killed")
            for key, _ in selector.select(_POLL_SECONDS):
                index, received = key.data
                chunk = b""
                with contextlib.suppress(ConnectionError):
                    received += (chunk := controls[index].recv(2**16))
                yield from ((index, body) for body in wire.take_frames(received))
                if not chunk:
                    selector.unregister(key.fileobj)
                    yield index, None
