"""How models write a call. Each module reads its syntax, gives its grammar, and spells it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from slipstream_server.text.grammars.rules import Rules
from slipstream_server.text.grammars.schema_branches import Branches
from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.cursor import Step
from slipstream_server.text.tools.formats import gemma, json_calls, qwen_xml
from slipstream_server.text.tools.output_spec import OutputSpec, ToolCallFormat


class CallSyntax(Protocol):
    def read(self, answer: Answer, call_format: ToolCallFormat) -> Step[bool]:
        """Reads from after the opening marker up to the closing one. False if it is no call."""

    def arguments(self, rules: Rules, schema: Branches) -> str:
        """The rule for one tool's arguments."""

    def calls(
        self,
        rules: Rules,
        spec: OutputSpec,
        call_format: ToolCallFormat,
        arguments: Mapping[str, str],
    ) -> str:
        """What follows the first opening marker. `arguments` has a rule for each tool's name."""

    def spell(self, call_format: ToolCallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
        """Writes calls for a template that cannot. Each function has a `name` and `arguments`."""


_NOT_JSON: dict[ToolCallFormat, CallSyntax] = {
    ToolCallFormat.GEMMA: gemma,
    ToolCallFormat.QWEN_XML: qwen_xml,
    ToolCallFormat.BARE_XML: qwen_xml,
}


def syntax_of(call_format: ToolCallFormat) -> CallSyntax:
    return _NOT_JSON.get(call_format, json_calls)


def writes_json(call_format: ToolCallFormat) -> bool:
    return call_format not in _NOT_JSON
