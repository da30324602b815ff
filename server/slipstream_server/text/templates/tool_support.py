"""Finds what a chat template can show of tools, calls and results, by trying it."""

import functools
from typing import Any, NamedTuple

from slipstream_server.text.templates.chat_template import ChatTemplate, MessageDict
from slipstream_server.text.tools.output_spec import ToolCallFormat
from slipstream_server.text.tools.types import Tool

USUAL_FORMAT = ToolCallFormat.HERMES  # What a model is taught if its template has no format.
_MERELY_MENTIONED = (ToolCallFormat.LLAMA, ToolCallFormat.MISTRAL, ToolCallFormat.MISTRAL_LIST)

# A trial chat with a call and its result, whose texts can be found again in the rendered prompt.
PROBED_TOOL, PROBED_USER = "probed_tool", "probed_user"
PROBED_CALL, PROBED_RESULT = "probed_call", "probed_result"
_CALL = {"id": "123456789", "type": "function", "function": {"name": PROBED_CALL, "arguments": {}}}
_PROBED_TEXT, _PROBED_VALUE = "probed_text", "probed_value"
_OTHER_CALL = _CALL | {"function": {"name": "f", "arguments": {"a": _PROBED_VALUE}}}
_PROBED_KEYWORD = "probed_keyword"
_PROBED_SCHEMA = Tool(
    PROBED_TOOL,
    parameters={
        "type": "object",
        "properties": {
            "a": {"type": "string", "description": _PROBED_VALUE, _PROBED_KEYWORD: 1},
            "type": {"type": "string", "description": _PROBED_TEXT},
        },
    },
)
PROBED_HISTORY: list[MessageDict] = [
    {"role": "user", "content": PROBED_USER},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": PROBED_RESULT, "tool_call_id": _CALL["id"]},
]


class Support(NamedTuple):
    call_format: ToolCallFormat = USUAL_FORMAT
    lists_tools: bool = False
    lists_system_tools: bool = False  # Phi-4-mini's takes them as JSON, in the system message.
    shows_history: bool = False
    shows_results: bool = False
    shows_parallel_calls: bool = True
    call_text_before: str | None = None
    hides_parameters: bool = False
    rewrites_schemas: bool = False


@functools.lru_cache(maxsize=16)
def find_support(template: ChatTemplate, *, with_tools: bool) -> Support:
    """A source can mention a format and still ignore tools, so this probes the template."""
    source = template.tool_source if with_tools else template.source
    if (call_format := template.call_format(with_tools=with_tools)) is None:
        return Support()
    question, answer, result = PROBED_HISTORY
    offered = [Tool(PROBED_TOOL).for_template()]
    knows_tools = source == template.tool_source and PROBED_TOOL in template.probe(
        [question], offered
    )
    tools, lists_tools = offered if with_tools else [], knows_tools or not with_tools

    def history(calls: list[Any], text: str = "") -> str:
        turn = {**answer, "content": text, "tool_calls": calls}
        return template.probe([question, turn, *[result] * len(calls)], tools)

    one = history([_CALL])
    up_to_call, _, rest = one.partition(PROBED_CALL)
    shows_history = PROBED_RESULT in rest and _PROBED_VALUE in history([_OTHER_CALL])
    # Llama's and Mistral's own templates show everything, so one that does not only mentions them.
    is_certain = template.tool_call_parser or call_format not in _MERELY_MENTIONED
    if not (is_certain or (lists_tools and shows_history)):
        return Support()
    system = {"role": "system", "content": "", "tools": PROBED_TOOL}
    both = history([_CALL, _OTHER_CALL])
    opener = call_format.opener * (call_format.opener in up_to_call.rpartition(PROBED_USER)[2])
    # Gemma 4's shows such text after the results, and then closes the turn without opening another.
    # Harmony's passes it off as reasoning, which it drops later, and refuses it beside reasoning.
    before_results = history([_CALL], _PROBED_TEXT).partition(PROBED_RESULT)[0]
    shows_text = _PROBED_TEXT in before_results and call_format is not ToolCallFormat.HARMONY
    listing = template.probe([question], [_PROBED_SCHEMA.for_template()]) if tools else ""
    return Support(
        call_format,
        lists_tools=lists_tools,
        lists_system_tools=PROBED_TOOL in template.probe([system, question], []),
        shows_history=shows_history,
        # Granite's and SmolLM3's have a place for results, though they show no calls. A template
        # that knows no tools may print any role, which its model has never seen.
        shows_results=knows_tools and PROBED_RESULT in one,
        shows_parallel_calls=PROBED_CALL in both and _PROBED_VALUE in both,
        call_text_before=None if shows_text else opener,
        hides_parameters=_PROBED_VALUE in listing and _PROBED_TEXT not in listing,
        rewrites_schemas=_PROBED_VALUE in listing and _PROBED_KEYWORD not in listing,
    )
