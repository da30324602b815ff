"""What crosses the socket between a front end and a replica's process.

The socket is one of a private pair, so either side trusts the other, and learns of its death by
the end of the stream. Commands are pickled, since a request's integers may have any size. Events
come with every step, so they use the faster MessagePack.
"""

import pickle
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from slipstream_engine.contract import EngineInfo, Executor, Limits
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.orchestrator.messages import Report, Request, Vocabulary

_LENGTH = struct.Struct("<Q")
# Front end n counts its request ids up from n times this, so an id says where its updates go.
IDS_PER_FRONT_END = 2**48


@dataclass(frozen=True, kw_only=True)
class Start:
    """The first command, on the first front end's socket."""

    open_executor: Callable[[], Executor]
    queueing: OrchestratorOptions
    cpus: frozenset[int] | None  # To keep to.
    quiet: bool  # Another replica reports the same progress and warnings.


@dataclass(frozen=True)
class Submit:
    requests: Sequence[Request]


@dataclass(frozen=True)
class Abort:
    request_id: int


@dataclass(frozen=True)
class Tell:
    """For the other front ends, which get it as `Placed`."""

    keys: list[int]


@dataclass(frozen=True)
class Profile:
    folder: str | None  # None stops it.


class _Event(msgspec.Struct, tag=True, array_like=True):
    pass


class Ready(_Event):
    limits: Limits
    info: EngineInfo


class Verdict(_Event):
    """One for each Submit, Vocabulary or Profile, in order."""

    refusal: str | None = None


class Stepped(_Event):
    report: Report


class Placed(_Event):
    """Another front end has sent this replica a prompt, with these keys for its pages."""

    keys: list[int]


class Failed(_Event):
    """The last event."""

    cause: str


Command = Start | Vocabulary | Submit | Abort | Tell | Profile
Event = Ready | Verdict | Stepped | Placed | Failed

decode_event: Callable[[bytes], Event] = msgspec.msgpack.Decoder(Event).decode
decode_command: Callable[[bytes], Command] = pickle.loads


def frame(message: Command | Event) -> bytes:
    body = msgspec.msgpack.encode(message) if isinstance(message, _Event) else pickle.dumps(message)
    return with_length(body)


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
