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
from slipstream_server.text.tools.output_spec import OutputSpec
from slipstream_server.text.tools.types import Tool

_ANY_OBJECT = {"type": "object"}
# An object with more compiles, but can overflow llguidance's parser once the model has opened it.
_MOST_OPTIONAL_KEYS = 400


async def enforceable_grammar(
    service: Service, spec: OutputSpec, special_ids: Mapping[str, int]
) -> str | None:
    def grammar_for(tools: Sequence[Tool]) -> str | None:
        tools = list(map(_parsable, tools)) if spec.must_call else tools
        return chat_grammar(replace(spec, tools=tools), special_ids)

    async def checked(tools: Sequence[Tool]) -> str | None:
        grammar = await service.threads.run(grammar_for, tools)
        if grammar and enforced:
            await service.grammars.check(grammar, 1)
        return grammar

    enforced = [x for x in spec.tools if x.parameters and (x.strict or spec.must_call)]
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
