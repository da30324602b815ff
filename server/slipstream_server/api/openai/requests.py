"""The request bodies of /v1/completions and /v1/chat/completions."""

import dataclasses
import functools
import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from slipstream_server.api.chat_bodies import MAX_MESSAGES, MAX_TOOLS, effort_variables
from slipstream_server.api.openai import unsupported_keys
from slipstream_server.api.openai.chat_tools import ChatAllowedChoice, ChatChoice, ChatTool
from slipstream_server.api.openai.custom_calls import as_arguments
from slipstream_server.api.openai.parts import (
    Text,
    with_thinking_apart,
    without_media,
    without_media_after_results,
)
from slipstream_server.api.openai.tools import Offer, choose
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.chat import Chat
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.generation_options import GenerationOptions, generation_options
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.sampling_params import SamplingParams

_COMPLETION_TOKENS = 16  # OpenAI's default.
_TopCount = Annotated[int, Field(ge=0)]  # The service checks it against --max-logprobs.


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

    @model_validator(mode="after")
    def _no_streamed_prompt_logprobs(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            message = "prompt_logprobs cannot be streamed; a completion's echo with logprobs can"
            raise InvalidRequest(message, param="prompt_logprobs")
        return self


def one_prompt_or_many(prompt: Any) -> list[Any]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and set(map(type, value)) <= {int}
        )

    if is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_prompt, prompt)):
        return prompt
    raise ValueError("must be a text, a list of token ids, or a list of those")


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], BeforeValidator(one_prompt_or_many)]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _TopCount | None = None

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


class FunctionCall(RequestModel):
    unsupported_keys = unsupported_keys.IN_A_CALL

    name: str
    arguments: str | dict[str, Any] = ""


class CustomInput(RequestModel):
    name: str
    input: str


class ToolCall(RequestModel):
    """A template may see the order of these fields."""

    unsupported_keys = unsupported_keys.BESIDE_A_FUNCTION

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("type") != "custom":
            return data
        custom = CustomInput.model_validate(data.get("custom"))
        function = {"name": custom.name, "arguments": as_arguments(custom.input)}
        return {"id": data.get("id"), "function": function}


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
        others = ("parts", "reasoning", "refusal", "thinking")
        if not isinstance(data, dict) or data.keys().isdisjoint(others):
            return data
        data = dict(data)
        if refusal := data.pop("refusal", None):  # An assistant that refused has its text there.
            data["content"] = data.get("content") or refusal
        if "reasoning" in data and "reasoning_content" in data:  # A reply of ours has both.
            other = data.pop("reasoning")
            data["reasoning_content"] = data["reasoning_content"] or other
        if isinstance(data.get("thinking"), str):  # As Ollama has it.
            data["reasoning_content"] = data.get("reasoning_content") or data.pop("thinking")
        # Vercel's SDK repeats a message's text in `parts`.
        parts = data["parts"] if isinstance(data.get("parts"), list) else [None]
        kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
        if data.get("content") and all(kind in ("step-start", "text") for kind in kinds):
            del data["parts"]
        return data

    @model_validator(mode="before")
    @classmethod
    def _accept_any_result(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("role") == "tool" and "content" in data:
            content = without_media(data["content"])  # It is null if the tool returns nothing.
            return data | {"content": "" if content is None else content}
        return data

    @model_validator(mode="before")
    @classmethod
    def _accept_thinking_parts(cls, data: Any) -> Any:
        is_answer = isinstance(data, dict) and data.get("role") == "assistant"
        has_parts = is_answer and isinstance(data.get("content"), list)
        return with_thinking_apart(data) if has_parts else data

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and self.tool_calls:
            raise ValueError(f"only an assistant message can have tool_calls, not a {self.role}'s")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class ChatBody(GenerationBody):
    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ChatChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _accept_any_result(cls, messages: Any) -> Any:
        return without_media_after_results(messages)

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

    @functools.cached_property
    def offers(self) -> list[Offer]:
        return [offer for tool in self.tools for offer in tool.offers()]

    def chat(self) -> Chat:
        given = self.tool_choice
        tools, choice = choose(
            self.offers, given.allowed_tools if isinstance(given, ChatAllowedChoice) else given
        )
        return Chat(
            messages=[message.model_dump() for message in self.messages],
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
        )
