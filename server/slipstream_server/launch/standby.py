"""Starts a lone replica's process first, so that it imports JAX while the model is being found."""

import contextlib

from slipstream_engine.options import EngineOptions, HostOptions
from slipstream_engine.platform import host
from slipstream_server import worker
from slipstream_server.processes.spawn import Standby, allow_open_files, check_open_files

# Importing this name would take the time that is to be saved.
_REPLICA = "slipstream_server.replica.process"


def replica_on_standby(
    engine: EngineOptions, hosts: HostOptions
) -> contextlib.AbstractContextManager[Standby | None]:
    """Replicas that share a machine are pinned as they start, so they must wait for the layout."""
    if hosts.nnodes > 1 or (engine.data_parallel_size or 1) > 1 or host.tpu_chip_count():
        return contextlib.nullcontext()
    allow_open_files()  # A child inherits the limit.
    check_open_files(children=2)
    try:
        return Standby(_REPLICA, {}, prepare=worker.import_engine)
    except OSError:  # The supervisor tries again, and reports the cause.
        return contextlib.nullcontext()
