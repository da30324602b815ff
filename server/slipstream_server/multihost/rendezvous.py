"""How the hosts find one another. They may start in any order."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import socket
import time
from collections.abc import Callable, Iterator

from slipstream_engine.errors import SetupError
from slipstream_server.multihost import wire
from slipstream_server.multihost.admission import GREETING_SECONDS, Admission
from slipstream_server.multihost.member import JOIN_SECONDS, Member, difference
from slipstream_server.multihost.peer import Peer
from slipstream_server.multihost.secret import REMEDY, WrongSecret, prove_as_follower
from slipstream_server.processes.control import Failed

log = logging.getLogger(__name__)

_TRY_SECONDS = 0.5
_LOG_EVERY_SECONDS = 30
_STALE_NAME_SECONDS = 120  # A cluster's DNS keeps an old address for about 30 s in each cache.


def gather(member: Member) -> list[Peer]:
    """Runs on the first host, whose port is open only until all the others have come."""
    with _listener(member) as listener:
        return asyncio.run(_gather(member, Admission(listener, member.secret)))


async def _gather(member: Member, admission: Admission) -> list[Peer]:
    peers: dict[int, Peer] = {}
    wanted = set(range(1, member.hosts.nnodes))

    def missing() -> str:
        ranks = sorted(wanted - peers.keys())
        return f"host{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} to join"

    tries, admitting = _tries(missing), asyncio.create_task(admission.run())
    while peers.keys() != wanted:
        next(tries)
        try:
            async with asyncio.timeout(_TRY_SECONDS):
                connection, greeting = await admission.arrivals.get()
        except TimeoutError:
            continue
        peer = Peer(connection, rank := greeting.rank)
        if refusal := difference(member.settings, greeting.settings, rank):
            for each in (peer, *peers.values()):
                each.send(Failed(refusal))
            raise SetupError(refusal)
        if earlier := peers.get(rank):  # It may have died, and this be its successor.
            earlier.send(Failed(f"another host has joined with --node-rank {rank}"))
        if rank in wanted:
            peers[rank] = peer
    admitting.cancel()
    return list(peers.values())


def join(member: Member) -> Peer:
    """Runs on each other host."""
    place, cause = "host 0 at {}:{}".format(*member.address), ""
    tries = _tries(lambda: place + cause)
    while True:
        try:
            peer = Peer(_connect(member), 0)
            break
        except WrongSecret:
            raise SetupError(
                f"{place} does not share this host's secret: {REMEDY}. "
                "A host without that variable uses its API key"
            ) from None
        except (OSError, UnicodeError) as error:
            cause = f" ({getattr(error, 'strerror', None) or str(error) or 'it does not answer'})"
        next(tries)
        time.sleep(_TRY_SECONDS)
    peer.send(wire.Join(member.hosts.node_rank, dict(member.settings)))
    return peer


def _connect(member: Member) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = socket.create_connection(member.address, GREETING_SECONDS)
        on_failure.enter_context(connection)
        # A port on this machine that nothing listens on can connect to itself.
        if connection.getsockname() == connection.getpeername():
            raise ConnectionError("nothing listens there")
        connection.setblocking(False)
        proving = prove_as_follower(connection, member.secret)
        asyncio.run(asyncio.wait_for(proving, GREETING_SECONDS))
        on_failure.pop_all()
    return connection


def _listener(member: Member) -> socket.socket:
    host, port = member.address
    tries = _tries(lambda: f"--master-addr {host} to have an address of this host")
    stale_since = None
    while True:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda each: each[0])
            # The coordinator would crash on a port that is taken, or share it with another's.
            socket.create_server((address[0], port - 1), family=family).close()
            return socket.create_server((address[0], port), family=family, backlog=socket.SOMAXCONN)
        except socket.gaierror:  # A pod's name resolves only some time after it starts.
            pass
        except (OSError, UnicodeError) as error:
            stale_since = stale_since or time.monotonic()
            is_late = time.monotonic() - stale_since > _STALE_NAME_SECONDS
            if is_late or not _may_be_stale(host, error):
                raise SetupError(
                    f"cannot listen on --master-addr {host} at --master-port {port - 1} and the "
                    f"next port ({error}). It must be an address of the host with --node-rank 0"
                ) from error
        next(tries)
        time.sleep(_TRY_SECONDS)


def _may_be_stale(host: str, error: Exception) -> bool:
    """For a while, a pod's name may still give the address of the pod that it replaced."""
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return getattr(error, "errno", None) == errno.EADDRNOTAVAIL


def _tries(awaited: Callable[[], str]) -> Iterator[None]:
    """Says now and then what is awaited, and raises when the time is up."""
    next_line = started = time.monotonic()
    while (now := time.monotonic()) < started + JOIN_SECONDS:
        if now >= next_line:
            log.info("Waiting for %s", awaited())
            next_line = now + _LOG_EVERY_SECONDS
        yield
    raise SetupError(f"waited {JOIN_SECONDS} s in vain for {awaited()}")
