"""How a model marks its reasoning and its tool calls. The grammar and the parser share this."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from slipstream_server.text.tools.types import Tool

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_PHI_CALL, _END_PHI_CALL = "<|tool_call|>", "<|/tool_call|>"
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
    GRANITE = (_PHI_CALL,)  # <|tool_call|>[{"name": "f", "arguments": {}}]
    PHI = (_PHI_CALL, _END_PHI_CALL)  # The same, and then <|/tool_call|>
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
    call_format: ToolCallFormat = ToolCallFormat.HERMES
    tools: Sequence[Tool] = ()  # The tools that the model may call.
    must_call: bool = False
    parallel: bool = True
    constraint: str | None = None  # The grammar expression for output that is not a call.

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = () if self.reasoning == "never" else (THINK, END_THINK)
        formats = self.call_format.accepted if self.tools else ()
        return reasoning + tuple(marker for each in formats for marker in each.markers)


def call_format_of(source: str) -> ToolCallFormat | None:
    """Detects the format from a template's source. None if it is not one that we can parse."""
    if CALLS in source:
        return ToolCallFormat.MISTRAL if ARGS in source else ToolCallFormat.MISTRAL_LIST
    if CALL in source:
        # Some models put XML between the same tags.
        return None if "<function=" in source or "<arg_key>" in source else ToolCallFormat.HERMES
    signs = {
        ToolCallFormat.LLAMA: "ipython" in source and '"parameters"' in source,
        ToolCallFormat.DEEPSEEK: BEGIN_CALLS in source and "```json" in source,
        ToolCallFormat.FUNCTOOLS: "functools[" in source,
        # Phi-4-mini's template writes no call, and has only the marker after its list of tools.
        ToolCallFormat.PHI: _END_PHI_CALL in source or "<|/tool|>" in source,
        ToolCallFormat.GRANITE: _PHI_CALL in source,
    }
    return next((call_format for call_format, is_there in signs.items() if is_there), None)


def reasoning_mode(prompt: str, source: str, continued: str | None) -> ReasoningMode:
    """`continued` is the content of the message that the output continues, if there is one."""
    if THINK not in source and END_THINK not in source:
        return "never"
    if continued:
        return "open" if continued.rfind(THINK) > continued.rfind(END_THINK) else "never"
    if prompt.rstrip().endswith(THINK):
        return "open"
    return "never" if prompt.rstrip().endswith(END_THINK) else "optional"
