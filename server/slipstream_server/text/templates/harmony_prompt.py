"""Gives gpt-oss's template a chat in the terms that it knows."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from slipstream_server.errors import InvalidRequest
from slipstream_server.text.templates.chat_template import ChatTemplate, MessageDict
from slipstream_server.text.tools.output_spec import CHANNEL, EMPTY_ANALYSIS, END, MESSAGE, START

_ROLE = f"{START}assistant"
PREAMBLE = f"{_ROLE}{CHANNEL}commentary{MESSAGE}{{}}{END}"  # Text for the user, before a call.
VARIABLES = ("enable_thinking",)  # What this module applies in the template's place.
# The template prints any effort, and the model was trained on three.
_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high"}
_EFFORTS |= {"xhigh": "high", "max": "high"}


def render(
    template: ChatTemplate,
    messages: Sequence[MessageDict],
    tools: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any] | None,
    **options: bool,
) -> str:
    variables = dict(variables or {})
    if (effort := variables.pop("reasoning_effort", None)) is not None:
        if str(effort) not in _EFFORTS:
            message = f"reasoning_effort must be one of {', '.join(_EFFORTS)}, not {effort!r:.60}"
            raise InvalidRequest(message, param="reasoning_effort")
        variables["reasoning_effort"] = _EFFORTS[effort]
    turns = [
        {**each, "thinking": each["reasoning_content"]} if each.get("reasoning_content") else each
        for each in messages
    ]
    prompt = template.render(
        turns, list(map(_with_printable_defaults, tools)), variables, **options
    )
    if variables.get("enable_thinking") is False and prompt.endswith(_ROLE):
        return prompt + EMPTY_ANALYSIS
    return prompt


def _with_printable_defaults(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The template fails on the default of an enum or a oneOf, unless that is a string."""
    tool = copy.deepcopy(tool)
    listed = tool["function"]["parameters"].get("properties")
    for each in listed.values() if isinstance(listed, dict) else ():
        is_a_choice = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if is_a_choice and not isinstance(each.get("default", ""), str):
            each["default"] = json.dumps(each["default"], ensure_ascii=False)
    return tool
