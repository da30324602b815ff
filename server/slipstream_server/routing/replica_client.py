"""A front end's connection to one replica. It connects again when the replica is restarted."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from slipstream_server.orchestrator.messages import AdapterStats, Stats, Update
from slipstream_server.processes.channel import encode, receive_async
from slipstream_server.processes.control import Failed, LoadedEngine
from slipstream_server.processes.listener import connect
from slipstream_server.replica import wire

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Callbacks(NamedTuple):
    on_updates: Callable[[list[Update]], None]
    on_prefix_routed: Callable[[list[bytes]], None]
    on_adapters: Callable[[AdapterStats], None]  # It is given the state before the change.
    on_up: Callable[[], None]
    on_down: Callable[[str], None]  # It is given the cause.


class ReplicaClient:
    def __init__(self, listener: socket.socket, engine: LoadedEngine) -> None:
        self.limits, self.info = engine.limits, engine.info
        self.stats, self.adapters = Stats(), AdapterStats()
        self.is_up = False
        self.restarts = 0
        self._listener = listener
        self._writer: asyncio.StreamWriter | None = None
        self._acks: deque[asyncio.Future[str | None]] = deque()
        self._is_stopped = False

    def start(self, hello: wire.Hello, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._stay_connected(encode(hello)))

    def send(self, message: wire.FromFrontEnd) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode(message))

    def ask(self, message: wire.Submit | wire.Profile) -> asyncio.Future[str | None]:
        """The future gives the reason if the replica refuses, and otherwise None.

        A replica that fails has refused nothing. Its requests are lost, as `on_down` reports.
        """
        assert self.is_up
        self.send(message)
        self._acks.append(ack := self._loop.create_future())
        return ack

    def stop(self) -> None:
        self._is_stopped = True
        if self._writer:
            self._writer.transport.abort()

    async def _stay_connected(self, hello: bytes) -> None:
        while not self._is_stopped:
            try:
                reader, writer = await asyncio.open_unix_connection(sock=connect(self._listener))
            except OSError:  # The process may be out of files for a moment.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._writer, cause = writer, None
            try:
                writer.write(hello)
                cause = await self._receive(reader)
            except Exception:  # A new connection aborts the old requests, so no client hangs.
                log.exception("A replica's message could not be handled")
            finally:
                writer.transport.abort()
            self._disconnected(cause or "its process has died, or froze and was killed")

    async def _receive(self, reader: asyncio.StreamReader) -> str | None:
        """Returns when the connection ends, with the cause if that is known."""
        async for message in receive_async(reader.readexactly, wire.FromReplica):
            match message:
                case wire.Outputs(updates, stats):
                    self.stats = stats
                    self._callbacks.on_updates(updates)
                case wire.Ack(refusal):
                    self._acknowledge(refusal)
                case wire.PrefixRouted(keys):
                    self._callbacks.on_prefix_routed(keys)
                case wire.AdapterState(adapters):
                    before, self.adapters = self.adapters, adapters
                    self._callbacks.on_adapters(before)
                case wire.Welcome(engine, restarts):
                    self.limits, self.info = engine.limits, engine.info
                    self.restarts, self.is_up = restarts, True
                    self._callbacks.on_up()
                case Failed(cause):
                    return cause
        return "the server is shutting down" if self._is_stopped else None

    def _disconnected(self, cause: str) -> None:
        was_up, self.is_up = self.is_up, False
        self.stats = msgspec.structs.replace(self.stats, running=0, waiting=0, pages_in_use=0)
        self.adapters = AdapterStats()
        while self._acks:
            self._acknowledge(None)
        if was_up:
            self._callbacks.on_down(cause)

    def _acknowledge(self, refusal: str | None) -> None:
        if not (ack := self._acks.popleft()).cancelled():
            ack.set_result(refusal)
