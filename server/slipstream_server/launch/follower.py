"""`slipstream serve` on a host other than the first: a supervisor, with one follower."""

import logging
import math
import time

from slipstream_engine.errors import SetupError
from slipstream_server.config.options import EXIT_SECONDS, ServerOptions
from slipstream_server.multihost import follower
from slipstream_server.multihost.member import Member
from slipstream_server.processes.shutdown import Shutdown
from slipstream_server.processes.spawn import allow_open_files, check_open_files
from slipstream_server.processes.supervisor import ChildSpec, Supervisor

log = logging.getLogger(__name__)


def follower_spec(member: Member, options: ServerOptions) -> ChildSpec:
    return ChildSpec(
        name="the follower",
        module=follower.MODULE,
        arguments=lambda _: (member, options),
        start_timeout=options.start_timeout,
        opening_timeout=options.opening_timeout,
    )


def follow(member: Member, options: ServerOptions) -> None:
    """Runs until host 0 stops. After a signal it goes on, since host 0's drain needs every host."""
    started = time.monotonic()
    allow_open_files()
    check_open_files(children=1)
    with Supervisor(options) as supervisor:
        supervisor.await_ready([child := supervisor.add(follower_spec(member, options))])
        shutdown = Shutdown(supervisor, [child])
        rank, count = member.hosts.node_rank, member.hosts.nnodes
        log.info("Ready in %.0f s, as host %d of %d", time.monotonic() - started, rank, count)
        shutdown.supervise()
        if supervisor.failure:
            raise SetupError(supervisor.failure)
        if shutdown.deadline == math.inf:
            return log.info("Host 0 has stopped")
        seconds = options.shutdown_timeout + EXIT_SECONDS
        log.info("Following until host 0 has stopped (up to %g s, or signal again)", seconds)
        shutdown.wait()
