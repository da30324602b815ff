"""The grammar of a chat's whole output: reasoning, and then tool calls or content."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from slipstream_server.text.grammars.lark import closed
from slipstream_server.text.grammars.rules import Rules
from slipstream_server.text.grammars.schema_branches import Branches
from slipstream_server.text.tools.formats import syntax_of
from slipstream_server.text.tools.layouts import layout_of
from slipstream_server.text.tools.output_spec import OutputSpec
from slipstream_server.text.tools.types import Tool

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_STEPS = 100_000  # For taking apart the schemas of all the tools.


def chat_grammar(
    spec: OutputSpec,
    special_ids: Mapping[str, int],
    max_size: int,
    lose: Callable[[Tool, str], None],
) -> str | None:
    """`special_ids` has the markers that are special tokens. None allows any output.

    `lose` hears of each keyword that holds in JSON, and cannot in this model's own syntax.
    """
    limits_calls = spec.must_call or not spec.parallel or any(t.strict for t in spec.tools)
    if not (spec.constraint or (spec.tools and limits_calls)):
        return None
    rules = Rules(special_ids, max_size, quotable=spec.markers if spec.marks_plain_text else ())
    arguments, steps = {}, _STEPS
    for tool in spec.tools:
        schema = Branches(_schema(spec, tool), steps, functools.partial(lose, tool))
        arguments[tool.name] = syntax_of(spec.call_format).arguments(rules, schema)
        steps = schema.steps
    return rules.grammar(layout_of(spec).grammar(rules, spec, arguments))


def _schema(spec: OutputSpec, tool: Tool) -> dict[str, Any]:
    schema = tool.parameters or _NO_ARGUMENTS
    if schema.get("properties") == {} and schema.keys() <= {"properties", "required", "type"}:
        schema = {**schema, **_NO_ARGUMENTS}
    return closed({**(schema if spec.holds(tool) else {}), "type": "object"})
