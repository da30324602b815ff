"""How the hosts find one another. They may start in any order."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterator

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_server.frames import frame, take_frames
from slipstream_server.slices import wire
from slipstream_server.slices.link import Link
from slipstream_server.slices.member import JOIN_SECONDS, Member, difference
from slipstream_server.supervision.control import Failed

log = logging.getLogger(__name__)

_TRY_SECONDS = 0.5
_LOG_EVERY_SECONDS = 30
_GREETING_SECONDS = 5
_GREETING_BYTES = 2**16


def gather(member: Member) -> list[Link]:
    """On the first host. Its port is open only until all the others have come."""
    links: dict[int, Link] = {}
    wanted = set(range(1, member.hosts.nnodes))

    def missing() -> str:
        ranks = sorted(wanted - links.keys())
        return f"host{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} to join"

    with _listener(member) as listener:
        listener.settimeout(_TRY_SECONDS)
        tries = _tries(missing)
        while links.keys() != wanted:
            next(tries)
            try:
                connection, _ = listener.accept()
            except (TimeoutError, ConnectionError):
                continue
            if not (greeting := _greeting(connection)):  # Such as a port scanner's.
                connection.close()
                continue
            link = Link(connection, rank := greeting.rank)
            if refusal := difference(member.settings, greeting.settings, rank):
                for each in (link, *links.values()):
                    each.send(frame(Failed(refusal)))
                raise SetupError(refusal)
            if earlier := links.get(rank):  # It may have died, and this be its successor.
                earlier.send(frame(Failed(f"another host has joined with --node-rank {rank}")))
            if rank in wanted:
                links[rank] = link
    return list(links.values())


def join(member: Member) -> Link:
    """On each other host."""
    cause = ""
    tries = _tries(lambda: "host 0 at {}:{}{}".format(*member.address, cause))
    while True:
        try:
            connection = socket.create_connection(member.address, _GREETING_SECONDS)
        except (OSError, UnicodeError) as error:
            cause = f" ({getattr(error, 'strerror', None) or error})"
        else:
            # A port on this machine that nothing listens on can connect to itself.
            if connection.getsockname() != connection.getpeername():
                break
            connection.close()
        next(tries)
        time.sleep(_TRY_SECONDS)
    link = Link(connection, 0)
    link.send(frame(wire.Join(member.hosts.node_rank, dict(member.settings))))
    return link


def _listener(member: Member) -> socket.socket:
    host, port = member.address
    tries = _tries(lambda: f"--master-addr {host} to have an address")
    while True:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda each: each[0])
            # The coordinator would crash on a port that is taken, or share it with another's.
            socket.create_server((address[0], port - 1), family=family).close()
            return socket.create_server((address[0], port), family=family)
        except socket.gaierror:  # A pod's name resolves only some time after it starts.
            next(tries)
            time.sleep(_TRY_SECONDS)
        except (OSError, UnicodeError) as error:
            raise SetupError(
                f"cannot listen on --master-addr {host} at --master-port {port - 1} and the next "
                f"port ({error}). It must be an address of the host with --node-rank 0"
            ) from error


def _greeting(connection: socket.socket) -> wire.Join | None:
    received, deadline = bytearray(), time.monotonic() + _GREETING_SECONDS
    with contextlib.suppress(OSError, msgspec.DecodeError):
        while len(received) < _GREETING_BYTES and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (byte := connection.recv(1)):  # What follows is for the link to read.
                return None
            received += byte
            for word in map(wire.decode, take_frames(received)):
                return word if isinstance(word, wire.Join) else None
    return None


def _tries(awaited: Callable[[], str]) -> Iterator[None]:
    """Says now and then what is awaited, and raises when the time is up."""
    next_line = started = time.monotonic()
    while (now := time.monotonic()) < started + JOIN_SECONDS:
        if now >= next_line:
            log.info("Waiting for %s", awaited())
            next_line = now + _LOG_EVERY_SECONDS
        yield
    raise SetupError(f"waited {JOIN_SECONDS} s in vain for {awaited()}")
