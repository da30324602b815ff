"""How a model marks its reasoning and its tool calls. The grammar and the parser share this."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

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
FUNCTION, END_FUNCTION = "<function=", "</function>"
GEMMA_CALL, END_GEMMA_CALL, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
START, CHANNEL, CONSTRAIN, MESSAGE, END, HAND_OVER, RETURN = (
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")
)
# Harmony has no switch for thinking, so a prompt turns it off by ending in an empty thought.
EMPTY_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}{END}{START}assistant"
# Where markers count only as tokens, this follows each "<" that a plain token wrote.
PLAIN = "\ufdd0"

# "open" is for a prompt that has written the opening tag itself.
ReasoningMode = Literal["never", "optional", "open"]


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # A word that follows the opening tag.
    recurs: bool = False  # The model may think again anywhere, even if told not to think.


THINK_TAGS = ReasoningTags(THINK, END_THINK)
MISTRAL_TAGS = ReasoningTags("[THINK]", "[/THINK]")
GEMMA_TAGS = ReasoningTags("<|channel>", "<channel|>", "thought", recurs=True)
HARMONY_TAGS = ReasoningTags(CHANNEL, END, "analysis")


class ToolCallFormat(enum.Enum):
    """Each value is the markers that the format uses, its opening one first."""

    HERMES = (CALL, END_CALL)  # <tool_call>{"name": "f", "arguments": {}}</tool_call>
    LLAMA = ()  # {"name": "f", "parameters": {}}
    MISTRAL_LIST = (CALLS,)  # [TOOL_CALLS][{"name": "f", "arguments": {}}]
    MISTRAL = (CALLS, CALL_ID, ARGS)  # [TOOL_CALLS]f[ARGS]{}
    GRANITE = (PHI_CALL,)  # <|tool_call|>[{"name": "f", "arguments": {}}]
    PHI = (PHI_CALL, END_PHI_CALL)  # The same, and then <|/tool_call|>
    FUNCTOOLS = ("functools[",)  # functools[{"name": "f", "arguments": {}}]
    DEEPSEEK = (BEGIN_CALLS, BEGIN_ONE, SEPARATOR, END_ONE, END_CALLS)  # See `json_calls`.
    QWEN_XML = (CALL, FUNCTION, END_CALL)  # <tool_call><function=f></function></tool_call>
    BARE_XML = (FUNCTION, END_CALL)  # The same, without the first tag.
    GEMMA = (GEMMA_CALL, QUOTE, END_GEMMA_CALL)  # <|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>
    HARMONY = (START, CHANNEL, CONSTRAIN, MESSAGE, END, HAND_OVER, RETURN)  # See `harmony`.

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

    @property
    def head(self) -> str:
        """What follows the opening marker, if the model may call without ending its thinking."""
        return _HEADS.get(self, "")

    @property
    def turn_ends(self) -> tuple[str, ...]:
        """The tokens with which the model gives up its turn, which configs often leave out."""
        return _TURN_ENDS.get(self, ())


_WITH_CLOSERS = (
    *(ToolCallFormat.HERMES, ToolCallFormat.PHI, ToolCallFormat.DEEPSEEK),
    *(ToolCallFormat.QWEN_XML, ToolCallFormat.BARE_XML, ToolCallFormat.GEMMA),
)
_ALSO_WRITTEN = {
    ToolCallFormat.GRANITE: [ToolCallFormat.HERMES],
    ToolCallFormat.PHI: [ToolCallFormat.FUNCTOOLS, ToolCallFormat.HERMES],
    ToolCallFormat.FUNCTOOLS: [ToolCallFormat.PHI, ToolCallFormat.HERMES],
    ToolCallFormat.DEEPSEEK: [ToolCallFormat.HERMES],
    ToolCallFormat.QWEN_XML: [ToolCallFormat.BARE_XML],
}
_HEADS = {ToolCallFormat.GEMMA: "call:", ToolCallFormat.QWEN_XML: FUNCTION}
_TURN_ENDS = {
    ToolCallFormat.GEMMA: ("<turn|>", "<|tool_response>"),
    ToolCallFormat.HARMONY: (RETURN, HAND_OVER, "<|endoftext|>"),
}
# Models write these only as tokens. The others are also written letter by letter.
_ONLY_TOKENS = frozenset(
    [*GEMMA_TAGS[:2], *ToolCallFormat.GEMMA.markers, *ToolCallFormat.HARMONY.markers]
)


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    reasoning: ReasoningMode = "never"
    reasoning_tags: ReasoningTags = THINK_TAGS
    call_format: ToolCallFormat = ToolCallFormat.HERMES
    tools: Sequence[Tool] = ()  # The tools that the model may call.
    must_call: bool = False
    parallel: bool = True
    constraint: str | None = None  # The grammar expression for output that is not a call.
    is_continued: bool = False  # The output is the rest of a message that the prompt has begun.
    marks_plain_text: bool = False  # The text has `PLAIN` marks, so the model can quote a marker.

    @property
    def is_harmony(self) -> bool:
        return self.call_format is ToolCallFormat.HARMONY

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = () if self.reasoning == "never" else self.reasoning_tags[:2]
        formats = self.call_format.accepted if self.tools or self.is_harmony else ()
        return reasoning + tuple(marker for each in formats for marker in each.markers)

    def can_be_quoted(self, special: Collection[str]) -> bool:
        """Whether a marker's letters are mere text, if these markers are special tokens."""
        return bool(self.markers) and _ONLY_TOKENS.intersection(special).issuperset(self.markers)

    def holds(self, tool: Tool) -> bool:
        """Whether a grammar holds the tool's calls to its schema."""
        return bool(tool.strict or self.must_call)
