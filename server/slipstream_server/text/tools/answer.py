"""One answer as it is read: the text that is still to parse, and the pieces found so far."""

import json
import uuid

from slipstream_server.text.tools.cursor import Cursor, Step
from slipstream_server.text.tools.output_spec import PLAIN, OutputSpec
from slipstream_server.text.tools.types import (
    CallArguments,
    CallStart,
    Content,
    Piece,
    Reasoning,
    is_json,
)


class Answer:
    def __init__(self, spec: OutputSpec) -> None:
        self.spec = spec
        self.tools = {tool.name: tool for tool in spec.tools}
        self.cursor = Cursor()
        self.pieces: list[Piece] = []
        self.call_count = 0
        self.call_is_cut = False  # The last call's arguments have not ended, or are not JSON.
        self.has_broken_call = self.has_content = self.has_reasoning = False
        self._arguments: list[str] = []  # Of the last call.

    def add_reasoning(self, text: str) -> None:
        if text := self._unmarked(text):
            self.has_reasoning = True
            self.pieces.append(Reasoning(text))

    def add_content(self, text: str) -> None:
        # If a call is required, the text is a truncated call.
        if (text := self._unmarked(text)) and not self.spec.must_call:
            self.has_content = True
            self.pieces.append(Content(text))

    def start_call(self, name: str) -> None:
        self.pieces.append(CallStart(self.call_count, f"call_{uuid.uuid4().hex[:24]}", name))
        self.call_count += 1
        self.call_is_cut, self._arguments = False, []

    def add_arguments(self, text: str) -> None:
        if text := self._unmarked(text):
            self._arguments.append(text)
            self.pieces.append(CallArguments(self.call_count - 1, text))

    def add_to_string(self, text: str) -> None:
        """Adds to a string that is open in the arguments."""
        self.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def add_rest_of_call(self, *ends: str) -> Step[None]:
        """What cannot be parsed stays in the arguments, where the client can see it."""
        self.cursor.at = 0
        yield from self.cursor.stream_until(self.add_arguments, *ends)

    def end_call(self) -> None:
        self.call_is_cut = not is_json("".join(self._arguments))
        self.has_broken_call |= self.call_is_cut

    def _unmarked(self, text: str) -> str:
        return text.replace(PLAIN, "") if self.spec.marks_plain_text else text
