"""What a child and the supervisor say on the socket between them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import msgspec

from slipstream_engine.contract import EngineInfo, Limits
from slipstream_engine.platform.progress import Stage
from slipstream_server.processes.channel import Message

BEAT_SECONDS = 0.5


class Engine(msgspec.Struct, frozen=True):
    """What a replica has loaded."""

    limits: Limits
    info: EngineInfo


def whole_of(engines: Sequence[Engine]) -> tuple[EngineInfo, Limits]:
    """The replicas as one, and the limits of the smallest: each planned with what it found."""
    infos = [engine.info for engine in engines]
    first, count = infos[0], len(infos)
    info = dataclasses.replace(
        first,
        chips=first.chips * (1 if first.platform == "cpu" else count),
        weight_bytes=first.weight_bytes * count,
        cache_bytes=sum(each.cache_bytes for each in infos),
        kernels=" and ".join(sorted({each.kernels for each in infos})),
        # Each kind has the warning of the first replica that took it.
        fallbacks={kind: text for each in infos[::-1] for kind, text in each.fallbacks.items()},
        program_faults=tuple(dict.fromkeys(x for each in infos for x in each.program_faults)),
    )
    return info, min((engine.limits for engine in engines), key=lambda x: x.page_count)


class Starting(Message):
    """Sent on entering a stage, and again for each sign of progress in it."""

    stage: Stage


class Ready(Message):
    engine: Engine | None = None  # Only a replica has one.
    weights: Mapping[str, int] | None = None  # The checksums of what it loaded, by file.


class Beat(Message):
    """Sent every `BEAT_SECONDS` once a child is ready. Before that, it tells of progress."""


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


Report = Starting | Ready | Beat | Failed | Finished
Order = Open | Drain

decode_report: Callable[[bytes], Report] = msgspec.msgpack.Decoder(Report).decode
decode_order: Callable[[bytes], Order] = msgspec.msgpack.Decoder(Order).decode
