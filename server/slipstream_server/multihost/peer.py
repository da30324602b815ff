"""A connection to another host, which notices when that host is lost."""

import math
import queue
import socket
from collections.abc import Callable
from typing import TypeVar

import msgspec

from slipstream_server.multihost import wire
from slipstream_server.processes.channel import Channel, start_thread
from slipstream_server.processes.control import Failed
from slipstream_server.processes.heartbeat import HEARTBEAT_SECONDS, Heartbeat, start_heartbeat

Expected = TypeVar("Expected", bound=wire.HostMessage)


class Peer:
    def __init__(self, connection: socket.socket, rank: int) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.rank = rank
        # A machine that vanishes closes no connection. Set this once the model has loaded, since
        # loading can hold the GIL for long. Until then JAX's own heartbeat keeps watch.
        self.timeout = math.inf
        self._channel = Channel[wire.HostMessage](connection, wire.HostMessage)
        self.send, self.send_encoded = self._channel.send, self._channel.send_encoded
        self._inbox: queue.SimpleQueue[wire.HostMessage] = queue.SimpleQueue()
        self._silent_seconds = 0.0

    def watch(self, on_loss: Callable[[str], None], on_progress: Callable[[], None]) -> None:
        """`on_loss` is called on another thread, since a step may be waiting for the lost host."""

        def read() -> None:
            how = self._read(on_progress)
            if self._silent_seconds > self.timeout:
                how = f"was lost: it gave no sign of life for {self.timeout:g} s"
            if how:
                on_loss(f"host {self.rank} {how}")

        start_thread(read)
        start_heartbeat(self._channel, self._check_silence)

    def receive(self) -> wire.HostMessage:
        """After a loss it never returns, and the supervisor ends the process."""
        return self._inbox.get()

    def expect(self, kind: type[Expected]) -> Expected:
        message = self.receive()
        assert isinstance(message, kind)
        return message

    def _check_silence(self) -> bool:
        # It counts heartbeats and not the clock, since this process may have been suspended.
        self._silent_seconds += HEARTBEAT_SECONDS
        if self._silent_seconds > self.timeout:
            self._channel.close()
        return True

    def _read(self, on_progress: Callable[[], None]) -> str | None:
        """Returns how the host was lost, or None if it stopped in good order."""
        try:
            for message in self._channel:
                self._silent_seconds = 0
                if isinstance(message, Failed):
                    return f"reports: {message.cause}"
                if isinstance(message, wire.Progress):
                    on_progress()
                elif not isinstance(message, Heartbeat):
                    self._inbox.put(message)
                if isinstance(message, wire.Stop):
                    return None
        except msgspec.DecodeError as error:
            return f"sent what this version cannot read ({error})"
        return "was lost: its connection closed"
