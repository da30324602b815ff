"""What a child and the supervisor say on the socket between them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import msgspec

from slipstream_engine.contract import EngineInfo, Limits
from slipstream_server.frames import Message

BEAT_SECONDS = 0.5


class Engine(msgspec.Struct, frozen=True):
    """What a replica has loaded."""

    limits: Limits
    info: EngineInfo


def whole_of(engines: Sequence[Engine]) -> tuple[EngineInfo, Limits]:
    """The replicas as one, and the limits of the smallest: each planned with what it found."""
    first, count = engines[0].info, len(engines)
    info = dataclasses.replace(
        first,
        chips=first.chips * (1 if first.platform == "cpu" else count),
        weight_bytes=first.weight_bytes * count,
        cache_bytes=sum(engine.info.cache_bytes for engine in engines),
    )
    return info, min((engine.limits for engine in engines), key=lambda x: x.page_count)


class Ready(Message):
    engine: Engine | None = None  # Only a replica has one.
    weights: Mapping[str, int] | None = None  # The checksums of what it loaded, by file.


class Beat(Message):
    """Sent every `BEAT_SECONDS` once a child is ready."""


class Failed(Message):
    """A child's last word."""

    cause: str
    never_worked: bool = False  # Then the time that it was up is no sign of health.


class Finished(Message):
    """A follower's last word, when the server that it was part of has stopped."""


class Open(Message):
    """To a front end: the replicas have loaded, so it may open the ports."""

    engines: list[Engine]


class Drain(Message):
    """To a front end. A second one cuts the drain short."""


Report = Ready | Beat | Failed | Finished
Order = Open | Drain

decode_report: Callable[[bytes], Report] = msgspec.msgpack.Decoder(Report).decode
decode_order: Callable[[bytes], Order] = msgspec.msgpack.Decoder(Order).decode
