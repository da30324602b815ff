"""A chat as every front end states it, made into a prompt, options and a way to read the answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slipstream_server.generation import GenerationOptions
from slipstream_server.service import Service
from slipstream_server.settings import Settings
from slipstream_server.text.answer_reader import AnswerReader
from slipstream_server.text.chat_template import Message
from slipstream_server.text.tools import (
    CallArguments,
    CallStart,
    Content,
    Named,
    Piece,
    Reasoning,
    Tool,
    ToolChoice,
)

__all__ = [
    "AnswerReader",
    "CallArguments",
    "CallStart",
    "Chat",
    "Content",
    "Named",
    "Piece",
    "PreparedChat",
    "Reasoning",
    "Tool",
    "ToolChoice",
    "prepare_chat",
]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]  # In OpenAI's shape, each with a string as its content.
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    options: GenerationOptions
    new_reader: Callable[[], AnswerReader]  # Each choice needs its own.


async def prepare_chat(
    service: Service, chat: Chat, settings: Settings, logprobs: int | None = None
) -> PreparedChat:
    options = settings.generation_options(service.defaults, logprobs, starts_text=True)
    return PreparedChat(await service.encode_chat(chat.messages), options, AnswerReader)
