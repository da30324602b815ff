"""How a model marks its reasoning and its tool calls. The grammar and the parser share this."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from slipstream_server.text.tools.types import Tool

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
PHI_CALL, END_PHI_CALL = "<|tool_call|>", "<|/tool_call|>"
# DeepSeek's markers have wide bars, and low blocks for spaces.
BEGIN_CALLS, BEGIN_ONE, SEPARATOR, END_ONE, END_CALLS = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)

# "open" is for a prompt that has written the opening tag itself.
ReasoningMode = Literal["never", "optional", "open"]


class ToolCallFormat(enum.Enum):
    """Each value is the markers that the format uses, its opening one first."""

    HERMES = (CALL, END_CALL)  # <tool_call>{"name": "f", "arguments": {}}</tool_call>
    LLAMA = ()  # {"name": "f", "parameters": {}}
    MISTRAL_LIST = (CALLS,)  # [TOOL_CALLS][{"name": "f", "arguments": {}}]
    MISTRAL = (CALLS, CALL_ID, ARGS)  # [TOOL_CALLS]f[ARGS]{}
    GRANITE = (PHI_CALL,)  # <|tool_call|>[{"name": "f", "arguments": {}}]
    PHI = (PHI_CALL, END_PHI_CALL)  # The same, and then <|/tool_call|>
    FUNCTOOLS = ("functools[",)  # functools[{"name": "f", "arguments": {}}]
    DEEPSEEK = (BEGIN_CALLS, BEGIN_ONE, SEPARATOR, END_ONE, END_CALLS)  # See `spell_calls`.

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(self.value)

    @property
    def opener(self) -> str:
        return self.markers[0] if self.markers else ""

    @property
    def closer(self) -> str:
        return self.markers[-1] if self in _WITH_CLOSERS else ""

    @property
    def accepted(self) -> tuple["ToolCallFormat", ...]:
        """This format, and the others that its models slip into."""
        return (self, *_ALSO_WRITTEN.get(self, ()))

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(each.opener for each in self.accepted if each.opener)


_WITH_CLOSERS = (ToolCallFormat.HERMES, ToolCallFormat.PHI, ToolCallFormat.DEEPSEEK)
_ALSO_WRITTEN = {
    ToolCallFormat.GRANITE: [ToolCallFormat.HERMES],
    ToolCallFormat.PHI: [ToolCallFormat.FUNCTOOLS, ToolCallFormat.HERMES],
    ToolCallFormat.FUNCTOOLS: [ToolCallFormat.PHI, ToolCallFormat.HERMES],
    ToolCallFormat.DEEPSEEK: [ToolCallFormat.HERMES],
}


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    reasoning: ReasoningMode = "never"
    reasoning_tags: tuple[str, str] = (THINK, END_THINK)
    call_format: ToolCallFormat = ToolCallFormat.HERMES
    tools: Sequence[Tool] = ()  # The tools that the model may call.
    must_call: bool = False
    parallel: bool = True
    constraint: str | None = None  # The grammar expression for output that is not a call.

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = () if self.reasoning == "never" else self.reasoning_tags
        formats = self.call_format.accepted if self.tools else ()
        return reasoning + tuple(marker for each in formats for marker in each.markers)
