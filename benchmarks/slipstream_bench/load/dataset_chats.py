"""Reads a record's messages and tools, and gives them the form of OpenAI's chat route."""

import json
from collections.abc import Iterable
from typing import Any

from slipstream_bench.load.client import LoadMessage, Tools
from slipstream_bench.load.dataset_fields import decoded, fields_of, sendable

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    "function_call": "assistant",
}


def text_of(value: Any, name: str, left_out: set[str]) -> str:
    """Takes a string or a list of parts. Any part but text is named in `left_out`."""
    if isinstance(value, list) and all(isinstance(x, dict) for x in value):
        left_out |= {f"{x.get('type', 'other')} parts" for x in value if x.get("text") is None}
        texts = (x["text"] for x in value if x.get("text") is not None)
        return "\n".join(text_of(text, name, left_out) for text in texts)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {json.dumps(value)[:40]}")
    return sendable(value)


def messages_of(items: Any, name: str, left_out: set[str]) -> list[LoadMessage]:
    if not isinstance(items, list):
        raise ValueError(f"{name} must be a list of messages, in JSON")
    messages, call_id = [], "call_0"
    for number, item in enumerate(items, 1):
        fields = {x: y for x, y in fields_of(item, f"message {number}").items() if y is not None}
        kind = fields.get("type")
        if kind == "function_call":  # This and the next are items of the Responses API.
            fields |= {"role": "assistant", "function_call": fields}
        elif kind == "function_call_output":
            fields |= {"role": "tool", "content": fields.get("output", "")}
        elif kind and not fields.keys() & {"from", "role"}:
            left_out.add(f"{kind} items")
            continue
        speaker = str(fields.get("from", fields.get("role")))
        if (role := _ROLES.get(speaker.strip().lower())) is None:
            raise ValueError(
                f"message {number} is from {speaker[:40]!r}, not one of {', '.join(_ROLES)}"
            )
        content, more = fields.get("value", fields.get("content", "")), dict[str, Any]()
        if role == "tool":
            more["tool_call_id"] = fields.get("tool_call_id") or fields.get("call_id") or call_id
            content = content if isinstance(content, str | list) else _as_json(content)
        elif isinstance(call := fields.get("function_call"), dict):
            call_id = fields.get("call_id") or f"call_{number}"
            function = {key: call.get(key) for key in ("name", "arguments")}
            more["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        elif speaker.strip().lower() == "function_call":  # ShareGPT has the call as the text.
            call = decoded(content) if isinstance(content, str) else content
            call, call_id, content = call if isinstance(call, dict) else {}, f"call_{number}", ""
            function = {"name": call.get("name"), "arguments": _as_json(call.get("arguments", {}))}
            more["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        elif calls := fields.get("tool_calls"):
            more["tool_calls"] = calls
        elif "name" in fields:
            more["name"] = fields["name"]
        left_out |= {x for x in ("reasoning_content", "reasoning", "audio") if fields.get(x)}
        text = text_of(content, f"the text of message {number}", left_out)
        messages.append(LoadMessage(role, text, json.loads(_as_json(more)) if more else {}))
    return messages


def tools_of(tools: Iterable[Any], left_out: set[str]) -> Tools:
    """Only a function can be offered, in the chat route's form or with its keys unnested."""
    functions = []
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        kind = tool.get("type", "function") if isinstance(function, dict) else "unreadable"
        if function is None or kind != "function" or "name" not in function:
            left_out.add(f"{kind} tools")
            continue
        own = {x.replace("input_schema", "parameters"): y for x, y in function.items()}
        own.pop("type", None)
        functions.append({"type": "function", "function": own})
    return tuple(json.loads(_as_json(functions)))


def as_text(messages: Iterable[LoadMessage], tools: Tools) -> str:
    """Writes a request as one prompt, to be measured or sent where there are no chats."""
    parts = [*map(_as_json, tools)]
    for message in messages:
        calls = message.more.get("tool_calls")
        parts += [str(message.content), _as_json(calls) if calls else ""]
    return "\n".join(filter(None, parts))


def _as_json(value: Any) -> str:
    return sendable(json.dumps(value, ensure_ascii=False))
