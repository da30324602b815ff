"""What crosses the connection between a front end and a replica's process.

Either side learns of the other's death by the end of the stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from slipstream_server.orchestrator.messages import Report, Request, Vocabulary
from slipstream_server.processes.channel import Message
from slipstream_server.processes.control import Engine, Failed

# Each front end's process counts its request ids up from a multiple of this that no other has
# had, so an id says where its updates go.
IDS_PER_FRONT_END = 2**40


class Hello(Message):
    """The first command. `Welcome` answers it."""

    first_request_id: int
    vocabulary: Vocabulary | None


class _Particular(NamedTuple):
    id: int
    prompt: int  # Its index.
    max_tokens: int
    seed: int
    choice: int


class Submit(Message):
    """The completions of one client request. A prompt or a grammar crosses only once."""

    common: Request
    prompts: list[tuple[int, ...]]
    particulars: list[_Particular]
    moved: bool  # They were accepted once already, so a full queue does not refuse them.

    @classmethod
    def of(cls, requests: Sequence[Request], *, moved: bool) -> "Submit":
        packed = cls(replace(requests[0], prompt=()), [], [], moved)
        for each in requests:
            if not packed.prompts or each.prompt is not packed.prompts[-1]:
                packed.prompts.append(each.prompt)
            at, drawn = len(packed.prompts) - 1, each.sampling
            packed.particulars.append(
                _Particular(each.id, at, each.max_tokens, drawn.seed, drawn.choice)
            )
        return packed

    def requests(self) -> list[Request]:
        return [
            replace(
                self.common,
                id=each.id,
                prompt=self.prompts[each.prompt],
                max_tokens=each.max_tokens,
                sampling=replace(self.common.sampling, seed=each.seed, choice=each.choice),
            )
            for each in self.particulars
        ]


class Abort(Message):
    request_id: int


class Tell(Message):
    """For the other front ends, which get it as `Placed`."""

    keys: list[int]


class Profile(Message):
    folder: str | None  # None stops it.


class Welcome(Message):
    engine: Engine
    restarts: int


class Verdict(Message):
    """One for each Submit or Profile, in order."""

    refusal: str | None = None


class Stepped(Message):
    report: Report


class Placed(Message):
    """Another front end has sent this replica a prompt, with these keys for its pages."""

    keys: list[int]


Command = Hello | Submit | Abort | Tell | Profile
Event = Welcome | Verdict | Stepped | Placed | Failed

decode_event: Callable[[bytes], Event] = msgspec.msgpack.Decoder(Event).decode
decode_command: Callable[[bytes], Command] = msgspec.msgpack.Decoder(Command).decode
