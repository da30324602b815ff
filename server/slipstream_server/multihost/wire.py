"""What crosses the connection between the first host and a follower."""

from collections.abc import Callable

import msgspec

from slipstream_engine.contract import StepPlan
from slipstream_server.processes.channel import Message
from slipstream_server.processes.control import Beat, Failed


class Join(Message):
    """A follower's first word after its proof. Keep its shape, so other versions can refuse it."""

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


class Forward(Message):
    plan: StepPlan


class Sample(Message):
    """The rows of the last `Forward`."""

    masks: dict[int, bytes]


class Stop(Message):
    """The server has drained."""


Word = Join | Load | Progress | Loaded | Serve | Forward | Sample | Stop | Beat | Failed

decode: Callable[[bytes], Word] = msgspec.msgpack.Decoder(Word).decode
