"""How a model marks its reasoning and its tool calls. The grammar and the parser share this."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from slipstream_server.text.tools.types import Tool

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

# "open" is for a prompt that has written the opening tag itself.
ReasoningMode = Literal["never", "optional", "open"]


class ToolCallFormat(enum.Enum):
    """Each value is the markers that the format uses, its opening one first."""

    HERMES = (CALL, END_CALL)  # <tool_call>{"name": "f", "arguments": {}}</tool_call>
    LLAMA = ()  # {"name": "f", "parameters": {}}
    MISTRAL_LIST = (CALLS,)  # [TOOL_CALLS][{"name": "f", "arguments": {}}]
    MISTRAL = (CALLS, CALL_ID, ARGS)  # [TOOL_CALLS]f[ARGS]{}

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(self.value)

    @property
    def opener(self) -> str:
        return self.markers[0] if self.markers else ""


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    reasoning: ReasoningMode = "never"
    call_format: ToolCallFormat = ToolCallFormat.HERMES
    tools: Sequence[Tool] = ()  # The tools that the model may call.
    must_call: bool = False
    parallel: bool = True
    constraint: str | None = None  # The grammar expression for output that is not a call.

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = () if self.reasoning == "never" else (THINK, END_THINK)
        return reasoning + (self.call_format.markers if self.tools else ())


def call_format_of(source: str) -> ToolCallFormat | None:
    """Detects the format from a template's source. None if it is not one that we can parse."""
    if CALLS in source:
        return ToolCallFormat.MISTRAL if ARGS in source else ToolCallFormat.MISTRAL_LIST
    if CALL in source:
        # Some models put XML between the same tags.
        return None if "<function=" in source or "<arg_key>" in source else ToolCallFormat.HERMES
    return ToolCallFormat.LLAMA if "ipython" in source and '"parameters"' in source else None


def reasoning_mode(prompt: str, source: str, continued: str | None) -> ReasoningMode:
    """`continued` is the content of the message that the output continues, if there is one."""
    if THINK not in source and END_THINK not in source:
        return "never"
    if continued:
        return "open" if continued.rfind(THINK) > continued.rfind(END_THINK) else "never"
    if prompt.rstrip().endswith(THINK):
        return "open"
    return "never" if prompt.rstrip().endswith(END_THINK) else "optional"
