"""How a whole answer is arranged: where its reasoning, its content and its calls are."""

from collections.abc import Mapping
from typing import Protocol

from slipstream_server.text.grammars.rules import Rules
from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.cursor import Cursor, Sink, Step
from slipstream_server.text.tools.layouts import harmony, tagged
from slipstream_server.text.tools.output_spec import OutputSpec


class Layout(Protocol):
    def read(self, answer: Answer) -> Step[None]:
        """Parses the answer to its end."""

    def pass_reasoning(self, cursor: Cursor, spec: OutputSpec, sink: Sink) -> Step[None]:
        """Gives the sink all that comes before the content, markup included."""

    def grammar(self, rules: Rules, spec: OutputSpec, arguments: Mapping[str, str]) -> str:
        """The answer's expression. `arguments` has a rule for each tool's name."""


def layout_of(spec: OutputSpec) -> Layout:
    if spec.is_harmony:
        return harmony
    return tagged
