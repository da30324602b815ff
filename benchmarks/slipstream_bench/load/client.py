"""The interface between the load generator and its HTTP and gRPC clients."""

import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from slipstream_bench.load.draft_counts import DraftCounts

Content = list[int] | str
Tools = tuple[dict[str, Any], ...]  # In the form of the chat route, which alone can offer them.

KEY_VARIABLE = "SLIPSTREAM_BENCH_API_KEY"
KEY_ADVICE = f"give this server's key with --api-key or {KEY_VARIABLE}"


class LoadMessage(NamedTuple):
    role: str
    content: Content
    more: Mapping[str, Any] = {}  # A logged message's other keys, such as `tool_calls`.


class ServedModel(NamedTuple):
    """What a server reports about its model."""

    model_id: str
    owner: str
    facts: dict[str, Any]  # Slipstream reports its device, chips and settings.
    max_model_len: int | None = None  # vLLM and SGLang report this too.

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "ServedModel":
        facts = entry.get("slipstream", {})
        context = (entry | facts).get("max_model_len")
        owner = str(entry.get("owned_by", "server"))
        return cls(entry["id"], owner, facts, context if isinstance(context, int) else None)


class TokenCounts(NamedTuple):
    """The token counts that the server reported. A count that it left out is None."""

    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int


@dataclass(slots=True)
class Stream:
    """The chunks of an answer's first choice, and their arrival times."""

    arrivals: "array[float]" = field(default_factory=lambda: array("d"))
    texts: list[str] = field(default_factory=list)
    reached_limit: bool = False  # The server said that it ended for its length.
    later_choices: list["Stream"] = field(default_factory=list)

    def choices(self, count: int) -> list["Stream"]:
        """Itself, and then a stream for each later choice."""
        self.later_choices += (Stream() for _ in range(1 + len(self.later_choices), count))
        return [self, *self.later_choices]

    def add(self, text: str) -> None:
        self.arrivals.append(time.perf_counter())
        self.texts.append(text)


class RequestFailed(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind  # Only the kind is stored, since the detail may name a host or a key.


class LoadClient(Protocol):
    async def describe(self, model: str | None) -> ServedModel:
        """Chooses the model that `send` asks for."""

    async def draft_counts(self) -> DraftCounts | None:
        """Returns the server's totals so far, if it gives them."""

    async def send(
        self,
        messages: Sequence[LoadMessage],
        max_tokens: int,
        stream: Stream,
        tools: Tools = (),
        adapter: str | None = None,
    ) -> TokenCounts:
        """Adds each chunk of tokens to its choice's stream. Success adds at least one to each."""


def check_choices(streams: Sequence[Stream]) -> None:
    if 0 < (answered := sum(bool(stream.texts) for stream in streams)) < len(streams):
        detail = f"it has {answered} of {len(streams)}; the server may not know n"
        raise RequestFailed("missing choices", detail)


def joined(messages: Sequence[LoadMessage]) -> Content:
    """Joins the messages into one prompt, for a protocol that has no chats."""
    contents = [message.content for message in messages]
    if isinstance(contents[0], str):
        return "\n".join(map(str, contents))
    return [int(token) for content in contents for token in content]
