"""Parses a chat's output into reasoning, content and tool calls as it arrives.

Only markup and the whitespace around it are dropped. Text that fails to parse as a tool call is
content, unless the request requires calls, or the limit on tokens cut it short before it failed.
"""

from typing import Literal

from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.layouts import layout_of
from slipstream_server.text.tools.output_spec import OutputSpec
from slipstream_server.text.tools.types import Piece


class OutputParser:
    def __init__(self, spec: OutputSpec) -> None:
        self._answer = Answer(spec)
        self._steps = layout_of(spec).read(self._answer)

    @property
    def call_count(self) -> int:
        return self._answer.call_count

    @property
    def call_is_cut(self) -> bool:
        return self._answer.call_is_cut

    def add(self, text: str, finish: Literal["stop", "length"] | None = None) -> list[Piece]:
        """Returns the pieces that the text so far has decided. No piece is empty.

        `finish` comes with the last text, and says why the answer ended.
        """
        answer = self._answer
        answer.cursor.text += text
        answer.cursor.final, answer.cursor.is_at_limit = finish is not None, finish == "length"
        next(self._steps, None)
        pieces, answer.pieces = answer.pieces, []
        return pieces

    def finish_reason(
        self, reason: Literal["stop", "length"]
    ) -> Literal["stop", "length", "tool_calls"]:
        """Agents run the calls on "tool_calls", so an answer with a broken one must not say so."""
        whole = self.call_count and not self._answer.has_broken_call
        return "tool_calls" if reason == "stop" and whole else reason
