"""The tools that a request offers, and the pieces that an answer is read into."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # A JSON schema. None takes no arguments.
    strict: bool | None = None  # Holds even a call of the model's own choosing to the schema.


@dataclass(frozen=True)
class Named:
    name: str


ToolChoice = Literal["auto", "none", "required"] | Named


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A fragment of JSON text, for the call that started last."""

    index: int
    text: str


Piece = Reasoning | Content | CallStart | CallArguments
