"""The front ends, as jobs for a supervisor. The kernel spreads connections over them."""

import contextlib
import fcntl
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_server.config.options import ServerOptions
from slipstream_server.processes.supervisor import Child, Role
from slipstream_server.replica.listener import Door
from slipstream_server.routing.balancer import Seat
from slipstream_server.service.generation_defaults import GenerationDefaults

MODULE = "slipstream_server.api.process"
_METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # The client reads it as it is imported.


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What all front ends have in common."""

    model: str
    checkpoint: Checkpoint
    defaults: GenerationDefaults
    options: ServerOptions  # With the ports that were reserved.
    started: float


@contextlib.contextmanager
def front_end_roles(setting: Setting, doors: Sequence[Door], count: int) -> Iterator[list[Role]]:
    def start(index: int, child: Child) -> tuple[Setting, Seat]:
        return setting, Seat(index, count, child.restarts)

    # Or gRPC would write a line of its own for each stranger's failed TLS handshake.
    quiet = {"GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "ERROR")}
    with _metrics_folder() if count > 1 else contextlib.nullcontext() as folder:
        yield [
            Role(
                name=f"front end {index}",
                module=MODULE,
                start=functools.partial(start, index),
                sockets=[door.outside for door in doors],
                environment=quiet | ({_METRICS_VARIABLE: folder} if folder else {}),
            )
            for index in range(count)
        ]


@contextlib.contextmanager
def _metrics_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="slipstream-metrics-") as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # systemd then spares it, however old it gets.
            yield folder
        finally:
            os.close(descriptor)
