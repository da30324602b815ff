"""The turns of a request and their content blocks, as the messages that a chat template takes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from slipstream_server.api.chat_bodies import left_out
from slipstream_server.api.json_responses import Json
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.unknown_keys import note_ignored

_MAX_BLOCKS = 10_000
# Claude Code opens its system prompt with this line. It changes from one request to the next, so
# no prefix would ever be found in the cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_BREAK = "\n\n"


class Cacheable(RequestModel):
    cache_control: Any = None  # Every prefix is cached, so a breakpoint has nothing to add.


def _texts_of(content: Any, *, lenient: bool) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("must be a text or a list of blocks")
    return _BREAK.join(filter(None, (_text_of(block, lenient=lenient) for block in content)))


def _text_of(block: Any, *, lenient: bool) -> str:
    """With `lenient`, a block that the model cannot read becomes a line that says so."""
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "text"}:
            raise ValueError("a text block needs a string as its text")
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            labels = block.get("title"), block.get("context")
        case {"type": "document", "source": {"type": "content", "content": content}}:
            text = _texts_of(content, lenient=lenient)
            labels = block.get("title"), block.get("context")
        case {"type": "search_result", "content": content}:
            text = _texts_of(content, lenient=lenient)
            labels = block.get("title"), block.get("source")
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
        case {"type": str(kind)} if lenient:
            return left_out(kind)
        case {"type": str(kind)}:
            raise ValueError(
                f"a block of type {kind!r} is not supported here: models are served for text only"
            )
        case _:
            raise ValueError("a block must be an object with a type")
    if isinstance(citations := block.get("citations"), dict) and citations.get("enabled"):
        note_ignored("a block's key", "citations")
    return "\n".join([*(str(label) for label in labels if label), text])


def _system_text(content: Any) -> str:
    text = _texts_of(content, lenient=False)
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_LINE) else text


System = Annotated[str, BeforeValidator(_system_text)]


class TextBlock(RequestModel):
    type: Literal["text"]
    text: str


class ThinkingBlock(RequestModel):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""  # The thinking is plain text here, so there is nothing to verify.


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str, BeforeValidator(lambda x: _texts_of(x, lenient=True))] = ""
    is_error: bool = False


Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
# Each has the role whose turns may hold it.
_BLOCKS: dict[str, tuple[type[Block], str]] = {
    "thinking": (ThinkingBlock, "assistant"),
    "tool_use": (ToolUseBlock, "assistant"),
    "tool_result": (ToolResultBlock, "user"),
}


def _parse_block(data: Any, info: ValidationInfo) -> Block:
    """Pydantic's own error for a union would describe its first member, whichever was meant."""
    if (kind := _type_of(data)) in _BLOCKS:
        return _BLOCKS[kind][0].model_validate(data, context=info.context)
    return TextBlock(type="text", text=_text_of(data, lenient=False))


def _type_of(block: Any) -> str:
    return str(block.get("type")) if isinstance(block, dict) else ""


def _is_anthropics_own(block: Any) -> bool:
    """A history that began on Anthropic's servers has blocks that only they can use."""
    kind = _type_of(block)
    if is_own := kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
        note_ignored("a block of the type", kind)
    return is_own


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: list[Annotated[Block, BeforeValidator(_parse_block)]] = Field(
        max_length=_MAX_BLOCKS, fail_fast=True
    )

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_blocks(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [block for block in content if not _is_anthropics_own(block)]

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        for block in self.content:
            if block.type in _BLOCKS and (role := _BLOCKS[block.type][1]) != self.role:
                raise ValueError(f"a {block.type} block needs the role {role}, not {self.role}")
        return self


def without_media_after_results(turns: Any) -> Any:
    """Agents also put a tool's picture beside its result, or in a turn of its own after it."""

    def readable(block: Any) -> Any:
        if _type_of(block) in _BLOCKS or _is_anthropics_own(block):
            return block
        with contextlib.suppress(ValueError):  # `Turn` refuses it, and names its place.
            return {"type": "text", "text": _text_of(block, lenient=True)}
        return block

    if not isinstance(turns, list):
        return turns
    found, has_result = list(turns), False
    for at, turn in enumerate(turns):
        match turn:
            case {"role": "user", "content": list(blocks)}:
                if has_result := has_result or "tool_result" in map(_type_of, blocks):
                    found[at] = turn | {"content": list(map(readable, blocks))}
            case {"role": "assistant"}:
                has_result = False
    return found


def messages_of(system: str, turns: Sequence[Turn]) -> list[Json]:
    """Consecutive turns of one role are one turn, as in Anthropic's API."""
    messages: list[Json] = [{"role": "system", "content": [system]}] if system else []
    for role, block in _in_order(turns):
        if isinstance(block, ToolResultBlock):
            # Templates have no place for the flag, and the model must learn of the failure.
            text = ["Error:"] * block.is_error + [block.content]
            messages.append({"role": "tool", "content": text, "tool_call_id": block.tool_use_id})
            continue
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        if isinstance(block, ToolUseBlock):
            function = {"name": block.name, "arguments": block.input}
            call = {"id": block.id, "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif isinstance(block, ThinkingBlock):
            messages[-1].setdefault("reasoning_content", []).append(block.thinking)
        else:
            messages[-1]["content"].append(block.text)
    for message in messages:
        for key in message.keys() & {"content", "reasoning_content"}:
            message[key] = _BREAK.join(filter(None, message[key]))
    return messages


def _in_order(turns: Sequence[Turn]) -> Iterator[tuple[str, Block]]:
    """A template expects results straight after their calls, and so before the user's text."""
    for turn in turns:
        blocks = turn.content or [TextBlock(type="text", text="")]
        for block in sorted(blocks, key=lambda x: x.type != "tool_result"):
            yield turn.role, block
