"""A message's content, which clients give as a text or as a list of parts."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator

from slipstream_server.api.chat_bodies import left_out
from slipstream_server.api.openai import unsupported_keys
from slipstream_server.service.unknown_keys import check_keys

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_MEDIA_PARTS = (
    *("audio", "audio_url", "document", "file", "image", "image_url", "video", "video_url"),
    *("input_audio", "input_file", "input_image", "input_video", "resource", "resource_link"),
)
_THINKING_PARTS = ("reasoning", "redacted_thinking", "thinking")
_KEYS_OF_A_PART = frozenset(["annotations", "logprobs", "refusal", "text", "type"])


def _join_parts(content: Any) -> Any:
    def text_of(part: Any) -> str:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _MEDIA_PARTS:
            raise ValueError(
                f"a part of type {kind!r} is not supported: models are served for text only, "
                "even those that were trained on images or audio"
            )
        if kind not in _TEXT_PARTS:
            raise ValueError(f"only parts of text are supported, not {kind!r}")
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise ValueError(f"a part of type {kind!r} needs a string as its text")
        if len(part) > 2:
            given = {key: value for key, value in part.items() if value is not None}
            check_keys(given, _KEYS_OF_A_PART, unsupported_keys.IN_A_PART)
        return text

    # Join with line breaks, as vLLM does, so that two parts cannot run into one word or number.
    return "\n".join(map(text_of, content)) if isinstance(content, list) else content


def without_media(result: Any) -> Any:
    """A tool's result, with a line in the place of each part that the model cannot read."""

    def readable(part: Any) -> Any:
        if not isinstance(part, dict) or (kind := part.get("type")) not in _MEDIA_PARTS:
            return part
        resource = part.get("resource")  # MCP wraps a file's text in this.
        if isinstance(resource, dict) and isinstance(resource.get("text"), str):
            return {"type": "text", "text": resource["text"]}
        return {"type": "text", "text": left_out(kind)}

    if isinstance(result, dict):  # Some clients pass on what the tool returned as it is.
        return json.dumps(result, ensure_ascii=False)
    return list(map(readable, result)) if isinstance(result, list) else result


def with_thinking_apart(message: dict[str, Any]) -> dict[str, Any]:
    """A history from another provider has an assistant's thinking among its parts."""
    thoughts, rest = [], []
    for part in message["content"]:
        if not (isinstance(part, dict) and part.get("type") in _THINKING_PARTS):
            rest.append(part)
        elif thought := _join_parts(part.get(part["type"]) or part.get("text")):
            thoughts.append(str(thought))
    if not thoughts or message.get("reasoning_content") or message.get("reasoning"):
        return message | {"content": rest}
    return message | {"content": rest, "reasoning_content": "\n".join(thoughts)}


def without_media_after_results(history: Any) -> Any:
    """Agents send a tool's picture as the user's, since OpenAI's tool messages cannot hold one."""
    if not isinstance(history, list):
        return history
    readable, follows_result = list(history), False
    for at, item in enumerate(history):
        if not isinstance(item, dict):
            break
        if item.get("role") != "user":
            is_output = str(item.get("type")).endswith("_call_output")
            follows_result = is_output or item.get("role") == "tool"
        elif follows_result and isinstance(item.get("content"), list):
            readable[at] = item | {"content": without_media(item.get("content"))}
    return readable


Text = Annotated[str, BeforeValidator(_join_parts)]
ToolResult = Annotated[Text, BeforeValidator(without_media)]
