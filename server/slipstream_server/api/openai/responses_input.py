"""The items of a request's `input` on /v1/responses, and the messages that they amount to."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, ValidationInfo, model_validator

from slipstream_server.api.json_responses import Json
from slipstream_server.api.openai import unsupported_keys
from slipstream_server.api.openai.custom_calls import as_arguments
from slipstream_server.api.openai.parts import Text, ToolResult
from slipstream_server.api.openai.responses_tools import ResponsesTools
from slipstream_server.api.openai.tools import full_name
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.unknown_keys import note_ignored

_KEYS_OF_ITEM = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "reasoning": (),
}
# Built-in tools leave these in a history, besides their calls and their calls' outputs.
_OF_BUILT_IN_TOOLS = (
    *("current_time_reminder", "mcp_approval_request", "mcp_approval_response", "mcp_list_tools"),
    *("program", "program_output", "reasoning_deadline"),
)
# Leaving one of these out would lose a part of the conversation itself.
_ADVICE = {
    "item_reference": "nothing is stored, so set store to false in the client",
    "compaction": "only OpenAI can read it, so send the history or a summary of it",
}


class InputItem(RequestModel):
    """An item's type decides its required keys. A reply's `output` is valid input as it is."""

    unsupported_keys = unsupported_keys.IN_A_MESSAGE

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "reasoning",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: ToolResult = ""

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        for key in _KEYS_OF_ITEM[self.type]:
            if key not in self.model_fields_set:
                raise ValueError(f"a {self.type} item needs {key}")
        return self


class ToolsItem(RequestModel):
    """More tools, which the client added in the course of the conversation."""

    model_config = ConfigDict(extra="allow")

    type: Literal["additional_tools", "tool_search_output"]
    tools: ResponsesTools


class BuiltInItem(RequestModel):
    model_config = ConfigDict(extra="allow")

    type: str


def _parse_item(data: Any, info: ValidationInfo) -> RequestModel:
    given = str((data.get("type") if isinstance(data, dict) else None) or "message")
    kind: type[RequestModel]
    if given in _KEYS_OF_ITEM:
        kind = InputItem
    elif given in ("additional_tools", "tool_search_output"):
        kind = ToolsItem
    elif given in _OF_BUILT_IN_TOOLS or given.endswith(("_call", "_call_output")):
        kind = BuiltInItem
    else:
        advice = _ADVICE.get(given, f"the types are {', '.join(_KEYS_OF_ITEM)}")
        raise ValueError(f"the type {given!r} is not supported: {advice}")
    return kind.model_validate(data, context=info.context)


Item = Annotated[InputItem | ToolsItem | BuiltInItem, BeforeValidator(_parse_item)]


def messages_of(instructions: str | None, items: Sequence[Item]) -> list[Json]:
    messages: list[Json] = []

    def turn(role: str) -> Json:
        """Templates expect one system message, and all of an assistant's turn in one too."""
        if not messages or messages[-1]["role"] != role or role in ("user", "tool"):
            messages.append({"role": role, "content": ""})
        return messages[-1]

    def extend(message: Json, key: str, text: str) -> None:
        message[key] = "\n\n".join(filter(None, (message.get(key), text)))

    if instructions:
        extend(turn("system"), "content", instructions)
    for item in items:
        match item:
            case BuiltInItem():
                note_ignored("the input item", item.type)
            case InputItem(type="message"):
                role = "system" if item.role == "developer" else item.role
                extend(turn(role), "content", item.content)
            case InputItem(type="reasoning") if reasoning := item.content or item.summary:
                extend(turn("assistant"), "reasoning_content", reasoning)
            case InputItem(type="function_call" | "custom_tool_call"):
                is_custom = item.type == "custom_tool_call"
                arguments = as_arguments(item.input) if is_custom else item.arguments
                function = {"name": full_name(item.name, item.namespace), "arguments": arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn("assistant").setdefault("tool_calls", []).append(call)
            case InputItem(type="function_call_output" | "custom_tool_call_output"):
                turn("tool").update(content=item.output, tool_call_id=item.call_id)
    return messages
