"""The tools that a request offers, and the pieces that the output is parsed into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from slipstream_server.errors import InvalidRequest

# Wider than OpenAI's rule, for MCP's names. No tool call format needs any of these escaped.
NAME = re.compile(r"[\w.:/-]*")
# Libraries also say "OBJECT", "dict" or null for an object, so only these types are refused.
_NO_OBJECTS = ("array", "boolean", "integer", "null", "number", "string")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # A JSON schema. None takes no arguments.
    strict: bool | None = None  # Enforce the schema even when tool_choice is auto.

    def for_template(self) -> dict[str, Any]:
        """Includes every key, since templates use them without checking that they exist."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": function | {"parameters": parameters}}


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


def callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    """Checks all the tools, and returns those that the model may call."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        problem = None
        if not (0 < len(tool.name) <= 256 and NAME.fullmatch(tool.name)):
            problem = "needs a name of 1 to 256 letters, digits and _ - . : /"
        elif tool.name in by_name:
            problem = "is given twice"
        elif (tool.parameters or {}).get("type") in _NO_OBJECTS:
            problem = "needs parameters of the type 'object'"
        if problem:
            raise InvalidRequest(f"the tool {tool.name[:256]!r} {problem}", param="tools")
        by_name[tool.name] = tool
    if isinstance(choice, NamedTool):
        if choice.name not in by_name:
            raise InvalidRequest(
                f"tool_choice names {choice.name[:256]!r}, which is not among the tools",
                param="tool_choice",
            )
        return [by_name[choice.name]]
    if choice == "required" and not tools:
        raise InvalidRequest("tool_choice 'required' needs tools", param="tool_choice")
    return () if choice == "none" else tools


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


def as_scalar(text: str) -> str:
    """The JSON of a number or a constant, which may be in Python's spelling. Otherwise empty."""
    text = text.strip()
    return _CONSTANTS.get(text) or (text if _SCALAR.fullmatch(text) else "")


def is_json(arguments: str) -> bool:
    """Unlike Python's own parser, this refuses NaN, as other languages' clients would."""
    try:
        msgspec.json.decode(arguments)
    except (ValueError, RecursionError):
        return False
    return True
