"""A connection to another host, which notices when that host is lost."""

import contextlib
import math
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from slipstream_server.multihost import wire
from slipstream_server.processes.channel import frame, take_frames
from slipstream_server.processes.control import BEAT_SECONDS, Beat, Failed
from slipstream_server.processes.outbox import Outbox

Expected = TypeVar("Expected", bound=wire.Word)


class Link:
    def __init__(self, connection: socket.socket, rank: int) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.rank = rank  # The other host's.
        # A machine that vanishes closes no connection. Set this once the model has loaded, since
        # loading can hold the GIL for long. Until then JAX's own heartbeat keeps watch.
        self.patience = math.inf
        self.send = Outbox(connection).send
        self._connection = connection
        self._inbox: queue.SimpleQueue[wire.Word] = queue.SimpleQueue()

    def watch(self, on_loss: Callable[[str], None], on_progress: Callable[[], None]) -> None:
        """`on_loss` comes on a thread of its own, since a step may be waiting for the lost host."""

        def listen() -> None:
            if how := self._listen(on_progress):
                on_loss(f"host {self.rank} {how}")

        threading.Thread(target=listen, daemon=True).start()

    def receive(self) -> wire.Word:
        """After a loss it never returns, and the supervisor ends the process."""
        return self._inbox.get()

    def expect(self, kind: type[Expected]) -> Expected:
        word = self.receive()
        assert isinstance(word, kind)
        return word

    def _listen(self, on_progress: Callable[[], None]) -> str | None:
        """Gives how the host was lost, or None if it took its leave."""
        received, silent, last_beat = bytearray(), 0.0, time.monotonic()
        with selectors.DefaultSelector() as readable:
            readable.register(self._connection, selectors.EVENT_READ)
            while silent <= self.patience:
                if time.monotonic() - last_beat >= BEAT_SECONDS:
                    self.send(frame(Beat()))
                    last_beat = time.monotonic()
                if not readable.select(BEAT_SECONDS):
                    silent += BEAT_SECONDS  # Not by the clock, as this process may have been held.
                    continue
                chunk, silent = b"", 0
                with contextlib.suppress(OSError):
                    received += (chunk := self._connection.recv(2**16))
                if not chunk:
                    return "was lost: its connection closed"
                try:
                    words = list(map(wire.decode, take_frames(received)))
                except msgspec.DecodeError as error:
                    return f"sent what this version cannot read ({error})"
                for word in words:
                    if isinstance(word, Failed):
                        return f"reports: {word.cause}"
                    if isinstance(word, wire.Progress):
                        on_progress()
                    elif not isinstance(word, Beat):
                        self._inbox.put(word)
                    if isinstance(word, wire.Stop):
                        return None
        return f"was lost: it gave no sign of life for {self.patience:g} s"
