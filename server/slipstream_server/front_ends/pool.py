"""Runs several front ends on the same ports. The kernel spreads connections over them."""

import contextlib
import dataclasses
import pickle
import selectors
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_server.children import end_all, ending, spawn
from slipstream_server.front_ends.process import DRAIN, SIGNAL, Start
from slipstream_server.metrics import SHARED_FOLDER_VARIABLE
from slipstream_server.options import ServerOptions
from slipstream_server.ports import Ports, listen
from slipstream_server.replicas import wire
from slipstream_server.replicas.balance import Seat
from slipstream_server.replicas.replica import Link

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
    options = _hand_over(ports, options)
    processes: list[subprocess.Popen[bytes]] = []
    controls: list[socket.socket] = []
    with tempfile.TemporaryDirectory(prefix="slipstream-metrics-") as metrics:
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
            _watch(processes, controls, on_ready)
        finally:
            end_all(processes, 0)


def _hand_over(ports: Ports, options: ServerOptions) -> ServerOptions:
    """Frees the ports for the front ends, which would share them with another server's too. So
    this first makes sure that none has taken them while the model loaded."""
    (host, http, *_), (_, grpc, *_) = ports.http.getsockname(), ports.grpc.getsockname()
    for bound, flag in ((ports.http, "--port"), (ports.grpc, "--grpc-port")):
        with bound:
            listen(bound, flag)
    return dataclasses.replace(options, host=host, port=http, grpc_port=grpc)


def _watch(
    processes: Sequence[subprocess.Popen[bytes]],
    controls: Sequence[socket.socket],
    on_ready: Callable[[], None],
) -> None:
    starting, failure = len(controls), None

    def tell_all(command: bytes) -> None:
        for control in controls:
            with contextlib.suppress(OSError):
                control.send(command)

    for index, said in _messages(controls):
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
        if starting:
            break
        tell_all(DRAIN)
    if failure:
        raise SetupError(failure)


def _messages(controls: Sequence[socket.socket]) -> Iterator[tuple[int, bytes | None]]:
    """What each front end says, and then None as it ends."""
    with selectors.DefaultSelector() as selector:
        for index, control in enumerate(controls):
            selector.register(control, selectors.EVENT_READ, (index, bytearray()))
        while selector.get_map():
            for key, _ in selector.select():
                index, received = key.data
                chunk = b""
                with contextlib.suppress(ConnectionError):
                    received += (chunk := controls[index].recv(2**16))
                yield from ((index, body) for body in wire.take_frames(received))
                if not chunk:
                    selector.unregister(key.fileobj)
                    yield index, None
