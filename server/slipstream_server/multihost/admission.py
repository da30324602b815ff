"""The first host's open port, from which only hosts that prove the slice's secret get further."""

import asyncio
import logging
import socket
from typing import NamedTuple

import msgspec

from slipstream_server.multihost import wire
from slipstream_server.multihost.secret import REMEDY, WrongSecret, prove_as_leader, read_exactly
from slipstream_server.processes.channel import take_frames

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
            except OSError:  # Such as for want of files, which may pass.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if len(self._unproven) >= _MAX_UNPROVEN:  # A real host needs only a round trip.
                self._unproven[0].cancel()
            self._unproven.append(task := asyncio.create_task(self._greet(connection, address[0])))
            task.add_done_callback(self._unproven.remove)
            await asyncio.sleep(0)  # Or a flood of connections would leave the greetings no turn.

    async def _greet(self, connection: socket.socket, address: str) -> None:
        greeting = None
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                await prove_as_leader(connection, self._secret)
                greeting = await _read_greeting(connection)
        except WrongSecret:
            if not self._has_warned:  # Once, so that a stranger cannot fill the log.
                log.warning("Refused %s for its secret. If it is a host, %s", address, REMEDY)
            self._has_warned = True
        except (OSError, msgspec.DecodeError):  # Such as a port scanner's.
            pass
        finally:
            if greeting:
                self.arrivals.put_nowait(Arrival(connection, greeting))
            else:
                connection.close()


async def _read_greeting(connection: socket.socket) -> wire.Join | None:
    received = bytearray()
    while True:
        received += await read_exactly(connection, 1)
        for word in map(wire.decode, take_frames(received)):
            return word if isinstance(word, wire.Join) else None
