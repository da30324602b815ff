"""A chat's grammar, with as much of each tool's schema as can be enforced.

An agent's tools come from libraries and MCP servers, and it cannot mend them. So a tool that is
not strict gives up the keywords that do not compile. The model still sees its whole schema.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from slipstream_server.errors import InvalidRequest
from slipstream_server.service.service import Service
from slipstream_server.service.thread_pool import request_size
from slipstream_server.service.unknown_keys import note_ignored
from slipstream_server.text.grammars.lark import unenforceable
from slipstream_server.text.grammars.schema_faults import subschemas
from slipstream_server.text.tools.chat_grammar import chat_grammar
from slipstream_server.text.tools.formats import writes_json
from slipstream_server.text.tools.output_spec import OutputSpec, ToolCallFormat
from slipstream_server.text.tools.types import Tool

_ANY_OBJECT = {"type": "object"}
# An object with more compiles, but can overflow llguidance's parser once the model has opened it.
_MOST_OPTIONAL_KEYS = 400


async def enforceable_grammar(
    service: Service, spec: OutputSpec, special_ids: Mapping[str, int]
) -> str | None:
    def grammar_for(tools: Sequence[Tool], call_format: ToolCallFormat) -> str | None:
        tools = list(map(_parsable, tools)) if spec.must_call else tools
        changed = replace(spec, tools=tools, call_format=call_format)
        return chat_grammar(changed, special_ids, service.caps.max_grammar_size, _lose)

    async def checked(tools: Sequence[Tool]) -> str | None:
        # Another syntax is made from schemas that compile as JSON, and so are known to be valid.
        in_json = [ToolCallFormat.HERMES] if enforced and not writes_json(spec.call_format) else []
        for call_format in (*in_json, spec.call_format):
            grammar = await service.threads.run(grammar_for, tools, call_format)
            if grammar and enforced:
                await service.grammars.check(grammar, 1)
        return grammar

    enforced = [x for x in spec.tools if x.parameters and spec.holds(x)]
    try:
        return await checked(spec.tools)
    except InvalidRequest:
        if not enforced:
            raise
    relaxed = await _relax(service, enforced)
    try:
        return await checked([relaxed.get(tool.name, tool) for tool in spec.tools])
    except InvalidRequest:
        if all(tool.strict for tool in enforced):
            raise
    # The schemas compile one by one, and are too much together.
    grammar = await checked([tool if tool.strict else _unconstrained(tool) for tool in spec.tools])
    note_ignored("the schemas of tools that are not strict, for their", "size")
    return grammar


def _lose(tool: Tool, keyword: str) -> None:
    if tool.strict:
        reason = f"this model's syntax for calls cannot be held to its use of {keyword}"
        raise unenforceable(f"in the strict tool {tool.name!r}, {reason}", "tools")
    note_ignored("in a tool that is not strict the keyword", keyword.lstrip("$"))


async def _relax(service: Service, tools: Sequence[Tool]) -> dict[str, Tool]:
    """The tools that had to change, by name."""
    schemas = [{**(tool.parameters or {}), **_ANY_OBJECT} for tool in tools]
    try:
        outcomes = await service.grammars.relax(schemas, request_size.get())
    except InvalidRequest:  # They took too long, or too much memory.
        return {}
    changed = {}
    for tool, (error, schema, keywords) in zip(tools, outcomes, strict=True):
        if error and tool.strict:
            raise unenforceable(f"in the strict tool {tool.name!r}, {error}", "tools")
        if error:
            changed[tool.name] = replace(tool, parameters=schema or _ANY_OBJECT)
            for keyword in keywords if schema else ["parameters"]:
                note_ignored("in a tool that is not strict the keyword", keyword.lstrip("$"))
    return changed


def _parsable(tool: Tool) -> Tool:
    for _, schema in subschemas({} if tool.strict else dict(tool.parameters or {})):
        keys, required = schema.get("properties"), schema.get("required")
        needed = len(required) if isinstance(required, list) else 0
        if isinstance(keys, dict) and len(keys) - needed > _MOST_OPTIONAL_KEYS:
            note_ignored("the schema of a tool that is not strict, for its many optional", "keys")
            return _unconstrained(tool)
    return tool


def _unconstrained(tool: Tool) -> Tool:
    return replace(tool, parameters=tool.parameters and _ANY_OBJECT)
