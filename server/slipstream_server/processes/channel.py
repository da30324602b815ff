"""Messages on a stream between our own processes: each is its length, and then its bytes."""

import socket
import struct
from collections.abc import Iterator

import msgspec

_LENGTH = struct.Struct("<Q")


class Message(msgspec.Struct, tag=True, array_like=True):
    """Travels as MessagePack, and is decoded only into the types that its reader names."""


def frame(message: Message) -> bytes:
    return with_length(msgspec.msgpack.encode(message))


def with_length(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


def take_frames(received: bytearray) -> Iterator[bytes]:
    """Removes each whole frame from the front, and gives its body."""
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            return
        body = bytes(received[_LENGTH.size : end])
        del received[:end]
        yield body


def read_frames(link: socket.socket) -> Iterator[bytes]:
    """Blocks for each, until the other side has gone."""
    received = bytearray()
    try:
        while chunk := link.recv(2**16):
            received += chunk
            yield from take_frames(received)
    except ConnectionError:
        return
