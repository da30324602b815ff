"""Writes to a socket without ever waiting for its reader."""

import contextlib
import socket
import threading


class Outbox:
    """So that one front end that stalls holds up no step. Any thread may call `send`."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._backlog: bytearray | None = None  # Not None while a thread is working it off.

    def send(self, data: bytes) -> None:
        with self._lock:
            if self._backlog is not None:
                self._backlog += data
                return
            try:
                sent = self._link.send(data, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            except OSError:  # The reader has gone, which the end of its commands will show.
                return
            if sent < len(data):
                self._backlog = bytearray(data[sent:])
                threading.Thread(target=self._work_off, daemon=True).start()

    def _work_off(self) -> None:
        while True:
            with self._lock:
                data = self._backlog
                self._backlog = bytearray() if data else None
            if not data:
                return
            with contextlib.suppress(OSError):
                self._link.sendall(data)
