"""What crosses the connection between a front end and a replica's process.

Either side learns of the other's death by the end of the stream.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from slipstream_server.orchestrator.messages import (
    Adapter,
    AdapterStats,
    Request,
    Stats,
    Update,
    Vocabulary,
)
from slipstream_server.processes.channel import Message
from slipstream_server.processes.control import Failed, LoadedEngine

# Each front end's process counts its request ids up from a multiple of this that no other has
# had, so an id says where its updates go.
IDS_PER_FRONT_END = 2**40


class Hello(Message):
    """A front end's first message. `Welcome` answers it."""

    first_request_id: int
    vocabulary: Vocabulary | None


class _Completion(NamedTuple):
    id: int
    prompt: int  # This is an index into `prompts`.
    max_tokens: int
    seed: int
    choice: int


class Submit(Message):
    """The completions of one client request. A prompt or a grammar crosses only once."""

    common: Request
    prompts: list[tuple[int, ...]]
    completions: list[_Completion]
    moved: bool  # They were accepted once already, so a full queue does not refuse them.

    @classmethod
    def of(cls, requests: Sequence[Request], *, moved: bool) -> "Submit":
        packed = cls(replace(requests[0], prompt=()), [], [], moved)
        for each in requests:
            if not packed.prompts or each.prompt is not packed.prompts[-1]:
                packed.prompts.append(each.prompt)
            at, drawn = len(packed.prompts) - 1, each.sampling
            packed.completions.append(
                _Completion(each.id, at, each.max_tokens, drawn.seed, drawn.choice)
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
            for each in self.completions
        ]


class Abort(Message):
    request_id: int


class PrefixRouted(Message):
    """A front end has sent a prompt with these page keys. The replica tells the other ones."""

    keys: list[bytes]


class Profile(Message):
    folder: str | None  # None stops it.


class HoldAdapters(Message):
    """Advice for the replica's host memory. A request brings all that is needed to read its own."""

    wanted: list[Adapter]
    retired: list[Adapter]  # No name has their digests any more.


class AdapterState(Message):
    """It follows `Welcome`, and then each change."""

    stats: AdapterStats


class Welcome(Message):
    engine: LoadedEngine
    restarts: int


class Ack(Message):
    """It answers each `Submit` and `Profile`, in order."""

    refusal: str | None = None


class Outputs(Message):
    """One for each turn of the replica's loop."""

    updates: list[Update]
    stats: Stats


FromFrontEnd = Hello | Submit | Abort | PrefixRouted | Profile | HoldAdapters
FromReplica = Welcome | Ack | Outputs | PrefixRouted | AdapterState | Failed
