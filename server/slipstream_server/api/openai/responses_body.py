"""The body of a request to /v1/responses, and the chat that it amounts to."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from slipstream_server.api.openai import unsupported_keys
from slipstream_server.api.openai.replies import Json
from slipstream_server.api.openai.requests import (
    MAX_TOOLS,
    Function,
    GenerationBody,
    OfTypeFunction,
    Text,
    check_type,
    parse_tool_choice,
    template_variables,
)
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.chat import Chat
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.structured_output import ResponseFormat, TypedFormat
from slipstream_server.text.tools.types import NamedTool, Tool

_MAX_ITEMS = 10_000
_KEYS_OF_ITEM = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class InputItem(RequestModel):
    """An item's type decides its required keys. A reply's `output` is valid input as it is."""

    unsupported_keys = unsupported_keys.IN_A_MESSAGE

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Text = ""

    @model_validator(mode="before")
    @classmethod
    def _known_type(cls, data: Any) -> Any:
        return check_type(data, *_KEYS_OF_ITEM)

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        for key in _KEYS_OF_ITEM[self.type]:
            if key not in self.model_fields_set:
                raise ValueError(f"a {self.type} item needs {key}")
        return self


class FlatFunction(Function, OfTypeFunction):
    """A function tool, or a `tool_choice` that names one."""

    type: Literal["function"] = "function"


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


class ResponsesBody(GenerationBody):
    input: list[InputItem] = Field(max_length=_MAX_ITEMS, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[FlatFunction] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FlatFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = Field({})
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Any] = Field({})

    @field_validator("n")
    @classmethod
    def _one_answer(cls, count: int) -> int:
        if count > 1:
            message = "n is not supported: a response has one answer"
            raise InvalidRequest(message, param="n", code="unsupported")
        return count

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
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _parse_tool_choice(cls, choice: Any) -> Any:
        return parse_tool_choice(choice, FlatFunction)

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

    def chat(self) -> Chat:
        choice = self.tool_choice
        return Chat(
            messages=self._messages(),
            tools=[Tool(**tool.model_dump(exclude={"type"})) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else NamedTool(choice.name),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=template_variables(self.reasoning.effort, self.chat_template_kwargs),
        )

    def echo(self) -> Json:
        """The settings that a reply repeats."""
        choice, asked = self.tool_choice, self.text.format
        keys = {"type", "name", "content"} if asked.type == "json_schema" else {"type"}
        named = choice if isinstance(choice, str) else {"type": "function", "name": choice.name}
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": asked.model_dump(include=keys, by_alias=True)},
            "tool_choice": named,
            "tools": [tool.model_dump() for tool in self.tools],
        }

    def _messages(self) -> list[Json]:
        if not (self.input or self.instructions):
            raise InvalidRequest("input is empty", param="input")
        messages: list[Json] = []

        def turn(role: str) -> Json:
            """Templates expect one system message, and all of an assistant's turn in one too."""
            if not messages or messages[-1]["role"] != role or role in ("user", "tool"):
                messages.append({"role": role, "content": ""})
            return messages[-1]

        def extend(message: Json, key: str, text: str) -> None:
            message[key] = "\n\n".join(filter(None, (message.get(key), text)))

        if self.instructions:
            extend(turn("system"), "content", self.instructions)
        for item in self.input:
            match item.type:
                case "message":
                    role = "system" if item.role == "developer" else item.role
                    extend(turn(role), "content", item.content)
                case "reasoning" if reasoning := item.content or item.summary:
                    extend(turn("assistant"), "reasoning_content", reasoning)
                case "function_call":
                    function = {"name": item.name, "arguments": item.arguments}
                    call = {"id": item.call_id, "type": "function", "function": function}
                    turn("assistant").setdefault("tool_calls", []).append(call)
                case "function_call_output":
                    turn("tool").update(content=item.output, tool_call_id=item.call_id)
        return messages
