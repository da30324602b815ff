"""A replica as a front end's event loop sees it, through one process after another."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slipstream_server.orchestrator.messages import Request, Stats, Update
from slipstream_server.processes.channel import frame, take_frames
from slipstream_server.processes.control import Engine, Failed
from slipstream_server.replica import wire
from slipstream_server.replica.listener import knock

_DIED = "its process has died, or froze and was killed"
_RETRY_SECONDS = 0.5


class Hearers(NamedTuple):
    updates: Callable[[list[Update]], None]
    placed: Callable[[list[int]], None]
    up: Callable[[], None]
    down: Callable[[str], None]  # With the cause.


class Replica(asyncio.Protocol):
    def __init__(self, door: socket.socket, engine: Engine) -> None:
        self.limits, self.info = engine.limits, engine.info
        self.stats = Stats()
        self.is_up = False
        self.restarts = 0
        self._door = door
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._verdicts: deque[asyncio.Future[str | None]] = deque()
        self._cause = _DIED
        self._is_wanted = True

    def start(self, hello: bytes, hearers: Hearers) -> None:
        self._hello, self._hearers = hello, hearers
        self._loop = asyncio.get_running_loop()
        self._knock()

    def submit(self, requests: Sequence[Request], *, moved: bool) -> asyncio.Future[str | None]:
        """The future gives why they were refused, if they were. Abort them in that case.

        A replica that fails has refused nothing: its requests are lost, as `down` says.
        """
        return self._ask(wire.Submit.of(requests, moved=moved))

    def profile(self, folder: str | None) -> asyncio.Future[str | None]:
        return self._ask(wire.Profile(folder))

    def tell_others(self, keys: list[int]) -> None:
        self._send(wire.Tell(keys))

    def abort(self, request_id: int) -> None:
        self._send(wire.Abort(request_id))

    def stop(self) -> None:
        self._is_wanted, self._cause = False, "the server is shutting down"
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport, self._received, self._cause = transport, bytearray(), _DIED
        transport.write(self._hello)

    def data_received(self, data: bytes) -> None:
        self._received += data
        for body in take_frames(self._received):
            match wire.decode_event(body):
                case wire.Stepped(report):
                    self.stats = report.stats
                    self._hearers.updates(report.updates)
                case wire.Verdict(refusal):
                    self._settle(refusal)
                case wire.Placed(keys):
                    self._hearers.placed(keys)
                case wire.Welcome(engine, restarts):
                    self.limits, self.info = engine.limits, engine.info
                    self.restarts, self.is_up = restarts, True
                    self._hearers.up()
                case Failed(cause):
                    assert self._transport
                    self._cause = cause
                    return self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        was_up, self.is_up, self._transport = self.is_up, False, None
        self.stats = self.stats._replace(running=0, waiting=0, pages_in_use=0)
        while self._verdicts:
            self._settle(None)
        if was_up:
            self._hearers.down(self._cause)
        if self._is_wanted:
            self._knock()

    def _knock(self) -> None:
        async def connect() -> None:
            while self._is_wanted:
                with contextlib.suppress(OSError):  # Such as for want of files, which may pass.
                    await self._loop.create_unix_connection(lambda: self, sock=knock(self._door))
                    return
                await asyncio.sleep(_RETRY_SECONDS)

        self._connecting = self._loop.create_task(connect())

    def _ask(self, command: wire.Command) -> asyncio.Future[str | None]:
        assert self.is_up
        self._send(command)
        self._verdicts.append(verdict := self._loop.create_future())
        return verdict

    def _send(self, command: wire.Command) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(command))

    def _settle(self, refusal: str | None) -> None:
        if not (verdict := self._verdicts.popleft()).cancelled():
            verdict.set_result(refusal)
