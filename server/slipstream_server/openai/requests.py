"""The bodies that clients send."""

import contextlib
import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from slipstream_engine.contract import MAX_TOP_LOGPROBS
from slipstream_server.chat import Chat
from slipstream_server.errors import InvalidRequest
from slipstream_server.generation import GenerationOptions
from slipstream_server.generation_defaults import GenerationDefaults
from slipstream_server.settings import Fields, Settings

# Features that would change the answer and that we lack, with the values that ask for nothing.
# Ignoring one would give the client something other than it asked for.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "functions": ([],),
    "grammar": ("",),
    "guided_grammar": (),
    "include_stop_str_in_output": (False,),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


def _asks_for(key: str, body: dict[str, Any]) -> bool:
    match key, body.get(key):
        case _, None:
            return False
        case "tools", _ if body.get("tool_choice") == "none":
            return False
        case "best_of", count if count == body.get("n"):
            return False
    return body[key] not in _UNSUPPORTED[key]


_MAX_MESSAGES = 10_000
_COMPLETION_TOKENS = 16  # OpenAI's default.
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Settings):
    """What completions and chat have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for key in _UNSUPPORTED if isinstance(data, dict) else ():
            if _asks_for(key, data):
                raise InvalidRequest(f"{key} is not supported", param=key, code="unsupported")
        return data


class CompletionBody(GenerationBody):
    prompt: list[Any]  # Each a text or a list of token ids.
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_or_many(cls, prompt: Any) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (
                isinstance(value, list) and set(map(type, value)) <= {int}
            )

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("must be a text, a list of token ids, or a list of those")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_chat_spells_it(cls, logprobs: Any) -> Any:
        return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs

    def options(self, defaults: GenerationDefaults) -> GenerationOptions:
        scored = self.echo and self.logprobs is not None
        return self.generation_options(
            defaults,
            self.logprobs,
            default_max_tokens=defaults.max_tokens or _COMPLETION_TOKENS,
            score_prompt=scored,
        )


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text":
                raise ValueError(f"only parts of type 'text' are supported, not {kind!r}")
            if not isinstance(part.get("text"), str):
                raise ValueError("a part of type 'text' needs a string as its text")
        return "".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        # The wire has a call's arguments as JSON text, and templates expect a mapping.
        for call in message.get("tool_calls", ()):
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class ChatBody(GenerationBody):
    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    ]
    logprobs: bool = False
    top_logprobs: _TopCount = 0

    def chat(self) -> Chat:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
        return Chat([message.for_template() for message in self.messages])

    def options(self, defaults: GenerationDefaults) -> GenerationOptions:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self.generation_options(
            defaults,
            self.top_logprobs if self.logprobs else None,
            starts_text=True,
        )


Body = TypeVar("Body", bound=GenerationBody)
