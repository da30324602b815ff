"""What the generator asks of a protocol."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from slipstream_bench.load.prompts import Content

KEY_VARIABLE = "SLIPSTREAM_BENCH_API_KEY"
KEY_ADVICE = f"give this server's key with --api-key or {KEY_VARIABLE}"


class Message(NamedTuple):
    role: str
    content: Content


class Served(NamedTuple):
    """A server's word on what it serves."""

    model_id: str
    owner: str
    facts: dict[str, Any]  # Slipstream gives its device, chips and settings.
    max_model_len: int | None = None  # vLLM and SGLang give this too.

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "Served":
        facts = entry.get("slipstream", {})
        context = (entry | facts).get("max_model_len")
        owner = str(entry.get("owned_by", "server"))
        return cls(entry["id"], owner, facts, context if isinstance(context, int) else None)


class Usage(NamedTuple):
    """The server's own counts, never a tokenizer's. None stands for one that it did not give."""

    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int


@dataclass(slots=True)
class Stream:
    """An answer as it comes in."""

    arrivals: "array[float]" = field(default_factory=lambda: array("d"))
    texts: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        self.arrivals.append(time.perf_counter())
        self.texts.append(text)


class RequestFailed(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind  # Fit to store. The detail may name a host or a key.


class Client(Protocol):
    async def describe(self, model: str | None) -> Served:
        """Chooses the model that `send` asks for."""

    async def send(self, messages: Sequence[Message], max_tokens: int, stream: Stream) -> Usage:
        """Adds each arrival of tokens to the stream, and at least one."""


def joined(messages: Sequence[Message]) -> Content:
    """As one prompt, for a protocol that has no chats."""
    contents = [message.content for message in messages]
    if isinstance(contents[0], str):
        return "\n".join(map(str, contents))
    return [int(token) for content in contents for token in content]
