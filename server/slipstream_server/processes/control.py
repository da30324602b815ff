"""The messages between the supervisor and its children."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from slipstream_engine.contract import EngineInfo, Limits
from slipstream_engine.platform.progress import Stage
from slipstream_server.processes.channel import Channel, Message
from slipstream_server.processes.heartbeat import Heartbeat


class LoadedEngine(msgspec.Struct, frozen=True):
    """What a replica has loaded."""

    limits: Limits
    info: EngineInfo


def combine_engines(engines: Sequence[LoadedEngine]) -> tuple[EngineInfo, Limits]:
    """Describes the replicas as one. Their free memory may differ, so the smallest limits hold."""
    infos = [engine.info for engine in engines]
    first, count = infos[0], len(infos)
    info = dataclasses.replace(
        first,
        chips=first.chips * (1 if first.platform == "cpu" else count),
        weight_bytes=first.weight_bytes * count,
        cache_bytes=sum(each.cache_bytes for each in infos),
        draft_bytes=sum(each.draft_bytes for each in infos),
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
    engine: LoadedEngine | None = None  # Only a replica has one.
    weights: Mapping[str, int] | None = None  # The checksums of what it loaded, by file.


class Failed(Message):
    """A child's last message."""

    cause: str
    never_worked: bool = False  # Then the time that it was up is no sign of health.


class Finished(Message):
    """A follower's last message, when the server that it was part of has stopped."""


class OpenPorts(Message):
    """To a front end: the replicas have loaded, so it may open the ports."""

    engines: list[LoadedEngine]


class LinesDropped(Message):
    """To a front end, for its metric: stderr has not taken this many more lines."""

    count: int


class Drain(Message):
    """The server is stopping. A second one cuts the drain short."""


class ServedAdapter(NamedTuple):
    name: str
    location: str
    digest: str
    size: int  # The bytes of its factors.
    created: int  # In seconds since the epoch.


IfTaken = Literal["refuse", "replace", "accept_same"]
Refusal = Literal["taken", "unknown", "full"]


class WatchAdapters(Message):
    """From a front end. It is sent the whole list, and then each change."""


class AdaptersChanged(Message):
    """To a front end, which confirms it with `AdaptersSeen`."""

    version: int
    changes: dict[str, ServedAdapter | None]  # None removes the name.


class AdaptersSeen(Message):
    version: int


class ChangeAdapter(Message):
    """From a front end. `AdapterAnswer` answers each, in order."""

    name: str
    adapter: ServedAdapter | None  # None unloads it.
    if_taken: IfTaken = "refuse"


class AdapterAnswer(Message):
    refusal: Refusal | None
    old: ServedAdapter | None = None
    new: ServedAdapter | None = None


_AboutAdapters = WatchAdapters | AdaptersSeen | ChangeAdapter
FromChild = Starting | Ready | Heartbeat | Failed | Finished | _AboutAdapters
FromSupervisor = OpenPorts | LinesDropped | Drain | AdaptersChanged | AdapterAnswer
SupervisorChannel = Channel[FromSupervisor]  # This is a child's end.
