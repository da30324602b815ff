"""The request bodies of /v1/completions and /v1/chat/completions."""

import dataclasses
import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from slipstream_engine.contract import MAX_TOP_LOGPROBS
from slipstream_server.api.openai import unsupported_keys
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.chat import Chat
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.generation_options import GenerationOptions, generation_options
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.sampling_params import SamplingParams
from slipstream_server.service.structured_output import check_schema
from slipstream_server.service.unknown_keys import check_keys
from slipstream_server.text.tools.types import NamedTool, Tool


def check_type(data: Any, *supported: str) -> Any:
    """Unlike a Literal's error, this names the type that was asked for."""
    if isinstance(data, dict) and data.get("type") not in (None, *supported):
        raise ValueError(f"the type {data['type']!r} is not supported, only {', '.join(supported)}")
    return data


def parse_tool_choice(choice: Any, function: type[RequestModel]) -> Any:
    """Pydantic's own error for a union would describe its first member, whichever was meant."""
    if isinstance(choice, dict):
        return function.model_validate(choice)
    if choice not in ("auto", "none", "required"):
        raise ValueError("must be 'auto', 'none', 'required' or a function")
    return choice


def template_variables(effort: str | None, given: dict[str, Any]) -> dict[str, Any]:
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return (variables if effort else {}) | given


def _join_parts(content: Any) -> Any:
    def text_of(part: Any) -> str:
        kind = part.get("type") if isinstance(part, dict) else None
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


Text = Annotated[str, BeforeValidator(_join_parts)]  # Also accepts a list of parts.
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_KEYS_OF_A_PART = frozenset(["annotations", "logprobs", "refusal", "text", "type"])
_MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
_COMPLETION_TOKENS = 16  # OpenAI's default.
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(SamplingParams):
    """What every route that generates has in common."""

    unsupported_keys = unsupported_keys.IN_A_BODY

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _collect_user_names(cls, data: Any) -> Any:
        """Other APIs' ways to keep users' prefixes apart become part of `user`."""
        if not isinstance(data, dict):
            return data
        rest = dict(data)
        names = [rest.pop(key, None) for key in unsupported_keys.CACHE_NAMES]
        metadata = data.get("metadata")  # Anthropic's API names the user there.
        names.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
        if rest.pop("cache_prompt", True) is False:  # llama.cpp's way to share no prefix.
            rest["cache_salt"] = uuid.uuid4().hex
        if any(name not in (None, "") for name in names):
            rest["user"] = [data.get("user"), *names]
        return rest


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
    def _accept_a_bool(cls, logprobs: Any) -> Any:
        return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs

    def options(self, defaults: GenerationDefaults) -> GenerationOptions:
        scored = self.echo and self.logprobs is not None
        defaults = dataclasses.replace(
            defaults, max_tokens=defaults.max_tokens or _COMPLETION_TOKENS
        )
        return generation_options(
            self, defaults, self.grammar(), self.logprobs, score_prompt=scored
        )


class Function(RequestModel):
    unsupported_keys = unsupported_keys.IN_A_FUNCTION

    name: str
    description: str | None = None
    parameters: Annotated[dict[str, Any], AfterValidator(check_schema)] | None = None
    strict: bool | None = None


class OfTypeFunction(RequestModel):
    """Each subclass declares `type` itself, since a template may see the order of the fields."""

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, data: Any) -> Any:
        return check_type(data, "function")


class FunctionTool(OfTypeFunction):
    """A tool, or a `tool_choice` that names one."""

    unsupported_keys = unsupported_keys.BESIDE_A_FUNCTION

    type: Literal["function"] = "function"
    function: Function


class FunctionCall(RequestModel):
    unsupported_keys = unsupported_keys.IN_A_CALL

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(OfTypeFunction):
    unsupported_keys = unsupported_keys.BESIDE_A_FUNCTION

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(RequestModel):
    unsupported_keys = unsupported_keys.IN_A_MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_other_apis(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.keys().isdisjoint(("refusal", "thinking", "parts")):
            return data
        data = dict(data)
        if refusal := data.pop("refusal", None):  # An assistant that refused has its text there.
            data["content"] = data.get("content") or refusal
        if isinstance(data.get("thinking"), str):  # As Ollama has it.
            data["reasoning_content"] = data.get("reasoning_content") or data.pop("thinking")
        # Vercel's SDK repeats a message's text in `parts`.
        parts = data["parts"] if isinstance(data.get("parts"), list) else [None]
        kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
        if data.get("content") and all(kind in ("step-start", "text") for kind in kinds):
            del data["parts"]
        return data

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and self.tool_calls:
            raise ValueError(f"only an assistant message can have tool_calls, not a {self.role}'s")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class ChatBody(GenerationBody):
    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    ]
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _parse_tool_choice(cls, choice: Any) -> Any:
        return parse_tool_choice(choice, FunctionTool)

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt and continue_final_message cannot both be true",
                param="continue_final_message",
            )
        return self

    def chat(self) -> Chat:
        choice = self.tool_choice
        return Chat(
            messages=[message.model_dump() for message in self.messages],
            tools=[Tool(**dict(tool.function)) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else NamedTool(choice.function.name),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=template_variables(self.reasoning_effort, self.chat_template_kwargs),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
        )
