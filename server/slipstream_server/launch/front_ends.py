"""How to start the front ends. They share the ports, and the kernel spreads clients over them."""

import contextlib
import fcntl
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence

from slipstream_engine.errors import SetupError
from slipstream_server.api.front_end_arguments import FrontEndArguments
from slipstream_server.processes.adapter_registry import AdapterRegistry
from slipstream_server.processes.listener import Listener
from slipstream_server.processes.supervisor import Child, ChildSpec
from slipstream_server.routing.balancer import FrontEndRank

MODULE = "slipstream_server.api.process"


def front_end_specs(
    common: FrontEndArguments,
    listeners: Sequence[Listener],
    count: int,
    metrics: str | None,
    adapters: AdapterRegistry,
) -> list[ChildSpec]:
    """`metrics` is the folder in which several front ends add up their metrics."""

    def arguments(rank: int, child: Child) -> tuple[FrontEndArguments, FrontEndRank]:
        return common, FrontEndRank(rank, count, child.restarts)

    # By default gRPC writes a line of its own for each stranger's failed TLS handshake.
    environment = {"GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "ERROR")}
    if metrics:
        environment["PROMETHEUS_MULTIPROC_DIR"] = metrics  # Its client reads this on import.
    return [
        ChildSpec(
            name=f"front end {rank}",
            module=MODULE,
            arguments=functools.partial(arguments, rank),
            sockets=[listener.client_end for listener in listeners],
            environment=environment,
            on_message=adapters.receive,
        )
        for rank in range(count)
    ]


@contextlib.contextmanager
def metrics_folder() -> Iterator[str]:
    try:
        made = tempfile.TemporaryDirectory(prefix="slipstream-metrics-")
    except OSError as error:
        raise SetupError(
            f"several front ends need a folder for their metrics: {error.strerror}; "
            "free some space, or set TMPDIR"
        ) from error
    with made as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # systemd then spares it, however old it gets.
            yield folder
        finally:
            os.close(descriptor)
