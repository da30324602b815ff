"""`slipstream serve` on a host other than the first: a supervisor, with one follower."""

import logging
import math
import signal
import time

from slipstream_engine.errors import SetupError
from slipstream_server.config.options import EXIT_SECONDS, ServerOptions
from slipstream_server.multihost import follower
from slipstream_server.multihost.member import Member
from slipstream_server.processes.supervisor import Role, Supervisor

log = logging.getLogger(__name__)


def follow(member: Member, options: ServerOptions) -> None:
    """Until the first host stops. A signal leaves it time to drain, since that takes every host."""
    started, deadline = time.monotonic(), math.inf
    start = follower.Start(
        member=member, patience=options.host_timeout, log_format=options.log_format
    )
    role = Role(
        name="the follower",
        module=follower.MODULE,
        start=lambda _: start,
        sockets=[],
        start_timeout=options.start_timeout,
        opening_timeout=options.opening_timeout,
    )

    def stop(*_: object) -> None:
        nonlocal deadline
        deadline = 0 if supervisor.is_stopping else time.monotonic() + seconds
        supervisor.is_stopping = True

    seconds = options.shutdown_timeout + EXIT_SECONDS
    with Supervisor(
        max_restarts=options.max_restarts, heartbeat_timeout=options.heartbeat_timeout
    ) as supervisor:
        supervisor.await_ready([child := supervisor.add(role)])
        supervisor.is_starting = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        rank, count = member.hosts.node_rank, member.hosts.nnodes
        log.info("Ready in %.0f s, as host %d of %d", time.monotonic() - started, rank, count)
        while not (supervisor.is_stopping or supervisor.failure):
            supervisor.poll()
        if supervisor.failure:
            raise SetupError(supervisor.failure)
        if deadline == math.inf:
            return log.info("Host 0 has stopped")
        log.info("Following until host 0 has stopped (up to %g s, or signal again)", seconds)
        while child.link and child.ready_at and time.monotonic() < deadline:
            supervisor.poll()
