"""The body of a request to /v1/responses, and the chat that it amounts to."""

import functools
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from slipstream_server.api.chat_bodies import MAX_MESSAGES, MAX_TOOLS, OneAnswer, effort_variables
from slipstream_server.api.json_responses import Json
from slipstream_server.api.openai import unsupported_keys
from slipstream_server.api.openai.parts import without_media_after_results
from slipstream_server.api.openai.requests import GenerationBody
from slipstream_server.api.openai.responses_input import Item, ToolsItem, messages_of
from slipstream_server.api.openai.responses_tools import ResponsesChoice, ResponsesTools
from slipstream_server.api.openai.tools import BuiltIn, Offer, choose
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.chat import Chat
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.structured_output import ResponseFormat, TypedFormat


class TextFormat(TypedFormat):
    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        return self._settle_type("the key schema")


class TextOptions(RequestModel):
    unsupported_keys = unsupported_keys.IN_TEXT
    is_closed = True

    format: TextFormat = TextFormat()


class ReasoningOptions(RequestModel):
    unsupported_keys = unsupported_keys.IN_REASONING

    effort: str | None = None


class ResponsesBody(GenerationBody, OneAnswer):
    input: list[Item] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: ResponsesTools = Field([])
    tool_choice: ResponsesChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = Field({})
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Any] = Field({})

    @field_validator("return_token_ids")
    @classmethod
    def _no_token_ids(cls, asked: bool) -> bool:
        if asked:
            message = "return_token_ids is not supported: /v1/chat/completions has token ids"
            raise InvalidRequest(message, param="return_token_ids", code="unsupported")
        return asked

    @field_validator("input", mode="before")
    @classmethod
    def _text_or_items(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return without_media_after_results(given)

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        """The other values ask for details of items that this server never produces."""
        if (logprobs := "message.output_text.logprobs") in include:
            raise ValueError(f"{logprobs} is not supported: /v1/chat/completions has logprobs")
        return include

    @model_validator(mode="after")
    def _use_text_format(self) -> Self:
        if (asked := self.text.format).type != "text":
            if self.response_format.type != "text":
                raise ValueError(
                    "give one kind of structured output, in text.format or in response_format"
                )
            self.response_format = ResponseFormat(type=asked.type, json_schema=asked)
        return self

    def length_limits(self) -> list[int | None]:
        return [*super().length_limits(), self.max_output_tokens]

    @functools.cached_property
    def offers(self) -> list[Offer]:
        offers = [offer for tool in self.tools for offer in tool.offers()]
        # A search finds tools that the request may list already, and can find one many times.
        later = (tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools)
        added = {offer.tool.name: offer for tool in later for offer in tool.offers()}
        offers = [added.pop(offer.tool.name, offer) for offer in offers] + list(added.values())
        if len(offers) > MAX_TOOLS:
            message = f"the request has {len(offers)} tools, and the limit is {MAX_TOOLS}"
            raise InvalidRequest(message, param="tools")
        return offers

    def chat(self) -> Chat:
        if not (self.input or self.instructions):
            raise InvalidRequest("input is empty", param="input")
        tools, choice = choose(self.offers, self.tool_choice)
        return Chat(
            messages=messages_of(self.instructions, self.input),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_variables(self.reasoning.effort) | self.chat_template_kwargs,
        )

    def echo(self) -> Json:
        """The settings that a reply repeats. Its tools are those that the model was offered."""
        choice, asked = self.tool_choice, self.text.format
        keys = {"type", "name", "content"} if asked.type == "json_schema" else {"type"}
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": asked.model_dump(include=keys, by_alias=True)},
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_none=True),
            "tools": [x.model_dump() for x in self.tools if not isinstance(x, BuiltIn)],
        }
