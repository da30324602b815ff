"""What crosses the connection between the first host and a follower."""

from slipstream_engine.contract import StepPlan
from slipstream_server.processes.channel import Message
from slipstream_server.processes.control import Failed
from slipstream_server.processes.heartbeat import Heartbeat


class Join(Message):
    """A follower sends it after its proof. Keep its shape, so that any version can refuse it."""

    rank: int
    settings: dict[str, str]


class Load(Message):
    """All have joined."""


class Progress(Message):
    """A host's start is getting somewhere, so a host that waits for it has not hung."""


class Loaded(Message):
    facts: dict[str, str]


class Serve(Message):
    """All have loaded the same model."""


class Execute(Message):
    plan: StepPlan


class Stop(Message):
    """The server has drained."""


HostMessage = Join | Load | Progress | Loaded | Serve | Execute | Stop | Heartbeat | Failed
