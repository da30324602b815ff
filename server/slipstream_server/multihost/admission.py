"""The first host's open port, from which only hosts that prove the slice's secret get further."""

import asyncio
import functools
import logging
import socket
from typing import NamedTuple

import msgspec

from slipstream_server.multihost import wire
from slipstream_server.multihost.secret import REMEDY, WrongSecret, prove_as_leader, read_exactly
from slipstream_server.processes.channel import receive_async

log = logging.getLogger(__name__)

GREETING_SECONDS = 5
_MAX_UNPROVEN = 256
_RETRY_SECONDS = 0.1


class Arrival(NamedTuple):
    connection: socket.socket
    greeting: wire.Join


class Admission:
    """Greets all connections at once, so that a silent one holds up no other."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self.arrivals = asyncio.Queue[Arrival]()
        self._listener = listener
        self._secret = secret
        self._unproven: list[asyncio.Task[None]] = []  # The oldest is first.
        self._has_warned = False

    async def run(self) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                connection, address = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # The process may be out of files for a moment.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if len(self._unproven) >= _MAX_UNPROVEN:  # A real host needs only a round trip.
                self._unproven[0].cancel()
            self._unproven.append(task := asyncio.create_task(self._greet(connection, address[0])))
            task.add_done_callback(self._unproven.remove)
            await asyncio.sleep(0)  # A flood of connections must leave the greetings a turn.

    async def _greet(self, connection: socket.socket, address: str) -> None:
        greeting = None
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                await prove_as_leader(connection, self._secret)
                read = functools.partial(read_exactly, connection)
                greeting = await anext(receive_async(read, wire.Join), None)
        except WrongSecret:
            if not self._has_warned:  # It warns once, so a stranger cannot fill the log.
                log.warning("Refused %s for its secret. If it is a host, %s", address, REMEDY)
            self._has_warned = True
        except (OSError, msgspec.DecodeError):  # A port scanner causes these.
            pass
        finally:
            if greeting:
                self.arrivals.put_nowait(Arrival(connection, greeting))
            else:
                connection.close()
