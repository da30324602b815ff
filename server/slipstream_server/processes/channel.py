"""Typed messages on a stream socket between two of our processes.

Each message is its length and then its MessagePack, and the standard library's buffered readers
take them apart. `multiprocessing.connection` would not do: it has no side for asyncio, and its
sender blocks, so one stalled front end would stall every step. ZeroMQ hides a peer's death,
which a plain socket reports at once by its end of file.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Generic, Self, TypeVar

import msgspec

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")


class Message(msgspec.Struct, tag=True, array_like=True):
    """A receiver decodes only the types that it names, so a message cannot run code."""


def encode(message: Message | bytes) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def start_thread(function: Callable[..., object], *arguments: object) -> None:
    """Starts a thread that does not delay the process's exit."""
    threading.Thread(target=function, args=arguments, daemon=True).start()


class Channel(Generic[T]):
    """One thread may receive, and blocks to do so. Any thread may send, and never blocks."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        """`incoming` is the type of the messages to receive, which is usually a union."""
        self.closed = threading.Event()  # It is set when either side has hung up.
        self._socket, self._reader = connection, connection.makefile("rb")
        self._decode: Callable[[bytes], T] = msgspec.msgpack.Decoder(incoming).decode
        self._lock = threading.RLock()  # A signal handler may send while its thread is sending.
        self._pid = os.getpid()
        self._backlog: bytearray | None = None  # It is not None while a thread is sending it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[T]:
        return iter(self.receive, None)

    def receive(self) -> T | None:
        """Returns the next message, or None once either side has hung up."""
        try:
            body = self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))
        except (EOFError, OSError, ValueError):  # A closed reader raises the last.
            self.closed.set()
            return None
        return self._decode(body)

    def send(self, message: Message | bytes) -> None:
        """A message to a process that has gone is dropped, and `receive` reports the loss."""
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        with self._lock:
            if self._backlog is not None:
                self._backlog += data
                return
            try:
                sent = self._socket.send(data, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            except OSError:
                return
            if sent < len(data):
                self._backlog = bytearray(data[sent:])
                start_thread(self._send_backlog)

    def close(self) -> None:
        if os.getpid() != self._pid:  # A forked child shares the socket, which its parent needs.
            return
        self.closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes a thread that is in `receive`.
        self._reader.close()
        self._socket.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise EOFError
        return data

    def _send_backlog(self) -> None:
        while True:
            with self._lock:
                data = self._backlog
                self._backlog = bytearray() if data else None
            if not data:
                return
            with contextlib.suppress(OSError):
                self._socket.sendall(data)


async def receive_async(
    read_exactly: Callable[[int], Awaitable[bytes]], incoming: Any
) -> AsyncIterator[Any]:
    """The messages of a `Channel`'s other end, for an event loop, until that end hangs up."""
    decode = msgspec.msgpack.Decoder(incoming).decode
    with contextlib.suppress(EOFError, OSError):
        while True:
            yield decode(await read_exactly(*_LENGTH.unpack(await read_exactly(_LENGTH.size))))
