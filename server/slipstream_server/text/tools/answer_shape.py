"""How a model marks its thinking and its calls, which the grammar and the reader must agree on."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from slipstream_server.text.tools.types import Tool

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

# "open" is for a prompt that has written the opening tag itself.
Thinking = Literal["never", "optional", "open"]


class CallFormat(enum.Enum):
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
class AnswerShape:
    thinking: Thinking = "never"
    call_format: CallFormat = CallFormat.HERMES
    tools: Sequence[Tool] = ()  # Those that may be called.
    must_call: bool = False
    parallel: bool = True
    constraint: str | None = None  # The grammar expression for an answer that is not a call.

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = () if self.thinking == "never" else (THINK, END_THINK)
        return thinking + (self.call_format.markers if self.tools else ())


def call_format_of(source: str) -> CallFormat | None:
    """From a template's source. None if it teaches the model none that we read."""
    if CALLS in source:
        return CallFormat.MISTRAL if ARGS in source else CallFormat.MISTRAL_LIST
    if CALL in source:
        # Some models put XML between the same tags.
        return None if "<function=" in source or "<arg_key>" in source else CallFormat.HERMES
    return CallFormat.LLAMA if "ipython" in source and '"parameters"' in source else None


def thinking_after(prompt: str, source: str, continued: str | None) -> Thinking:
    """`continued` is the content of the message that the answer goes on with, if it does."""
    if THINK not in source and END_THINK not in source:
        return "never"
    if continued:
        return "open" if continued.rfind(THINK) > continued.rfind(END_THINK) else "never"
    if prompt.rstrip().endswith(THINK):
        return "open"
    return "never" if prompt.rstrip().endswith(END_THINK) else "optional"
