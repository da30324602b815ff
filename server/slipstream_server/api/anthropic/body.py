"""The body of a request to /v1/messages, and the chat that it amounts to."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
    field_validator,
    model_validator,
)

from slipstream_server.api.anthropic.history import (
    Cacheable,
    System,
    Turn,
    messages_of,
    without_media_after_results,
)
from slipstream_server.api.chat_bodies import (
    IN_CHAT_COMPLETIONS,
    MAX_MESSAGES,
    MAX_TOOLS,
    OneAnswer,
    effort_variables,
)
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.chat import Chat
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.structured_output import ResponseFormat, Schema, check_schema
from slipstream_server.service.unknown_keys import UnsupportedKey, note_ignored, use_instead
from slipstream_server.text.templates.chat_template import ChatTemplate
from slipstream_server.text.tools.types import NamedTool, Tool, ToolChoice

_IN_A_CHAT = UnsupportedKey(advice=IN_CHAT_COMPLETIONS)
_UNSUPPORTED_KEYS = {
    **dict.fromkeys(("logprobs", "top_logprobs", "return_token_ids"), _IN_A_CHAT),
    **dict.fromkeys(
        ("compaction", "container", "fallbacks", "mcp_servers", "resumption", "thread"),
        UnsupportedKey(advice="only Anthropic's servers have it"),
    ),
    **dict.fromkeys(("max_output_tokens", "max_tokens_to_sample"), use_instead("max_tokens")),
    "parallel_tool_calls": UnsupportedKey((True,), "use tool_choice.disable_parallel_tool_use"),
    "reasoning_effort": UnsupportedKey(advice="use output_config.effort"),
}


class ToolDefinition(Cacheable):
    unsupported_keys = dict.fromkeys(("function", "parameters"), use_instead("input_schema"))

    name: str = ""
    type: str = "custom"
    description: str = ""
    input_schema: Annotated[dict[str, Any], AfterValidator(check_schema)] | None = None
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool | None = None
    eager_input_streaming: bool = True  # A call's input always streams as it is written.

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "custom" and self.input_schema is None:
            raise ValueError("a tool needs input_schema")
        return self

    def tool(self) -> Tool | None:
        """Only Anthropic's models know the schemas of its built-in tools, such as web_search."""
        if self.input_schema is None:
            note_ignored("the built-in tool", self.type)
            return None
        examples = [f"Example: {json.dumps(x, ensure_ascii=False)}" for x in self.input_examples]
        description = "\n".join(filter(None, (self.description, *examples)))
        return Tool(self.name, description, self.input_schema, self.strict)


class Choice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool, and no other, has a name")
        return self

    def among_tools(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(self.name or "")
        return "required" if self.type == "any" else self.type


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputFormat(RequestModel):
    is_closed = True

    type: Literal["json_schema"]
    content: Schema = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: str | None = None
    format: OutputFormat | None = None


class Metadata(RequestModel):
    user_id: str = ""


class ContextManagement(RequestModel):
    edits: list[dict[str, Any]] = Field(default=[], fail_fast=True)


class CountBody(OneAnswer, Cacheable):
    """It takes all that /v1/messages takes, so that the two routes agree."""

    unsupported_keys = _UNSUPPORTED_KEYS

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: System = ""
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(
        [], validation_alias=AliasChoices("stop_sequences", "stop"), fail_fast=True
    )
    stream: bool = False
    tools: list[ToolDefinition] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The beta's name for output_config.format.
    context_management: ContextManagement = ContextManagement()
    metadata: Metadata = Metadata()
    chat_template_kwargs: dict[str, Any] = Field({})

    @model_validator(mode="before")
    @classmethod
    def _name_the_user(cls, data: Any) -> Any:
        """That keeps users' prefixes apart in the cache."""
        match data:
            case {"metadata": {"user_id": str(name)}} if name:
                return data | {"user": [data.get("user"), name]}
        return data

    @field_validator("messages", mode="before")
    @classmethod
    def _accept_any_result(cls, turns: Any) -> Any:
        return without_media_after_results(turns)

    @model_validator(mode="after")
    def _forces_no_built_in_tool(self) -> Self:
        choice = self.tool_choice
        forced = [x for x in self.tools if choice.type == "any" or x.name == choice.name]
        if forced and all(x.input_schema is None for x in forced):
            message = (
                f"built-in tools are not supported, so {forced[0].type!r:.60} cannot be forced"
            )
            raise InvalidRequest(message, param="tool_choice", code="unsupported")
        return self

    @model_validator(mode="after")
    def _use_output_format(self) -> Self:
        if given := [x for x in (self.output_config.format, self.output_format) if x]:
            if given[1:] or self.response_format.type != "text":
                raise ValueError(
                    "give one of output_config.format, output_format and response_format"
                )
            update = {"type": "json_schema", "content": given[0].content}
            self.response_format = ResponseFormat().model_copy(update=update)
        return self

    def chat(self, template: ChatTemplate) -> Chat:
        for edit in self.context_management.edits:
            if edit.get("keep") not in ("all", {"type": "all"}):  # Such an edit removes nothing.
                note_ignored("the context_management edit", str(edit.get("type")))
        messages = messages_of(self.system, self.messages)
        if (last := messages[-1]).get("tool_calls"):
            message = "the last message has tool_use blocks, and no tool_result follows"
            raise InvalidRequest(message, param="messages")
        is_begun = last["role"] == "assistant" and bool(last["content"])
        if last["role"] == "assistant" and not is_begun:
            messages.pop()
        if is_begun and self.response_format.type != "text":
            raise InvalidRequest(
                "a format holds from the answer's start, so the last message cannot be a begun "
                "answer; leave out one of the two",
                param="messages",
            )
        return Chat(
            messages=messages,
            tools=[tool for each in self.tools if (tool := each.tool())],
            tool_choice=self.tool_choice.among_tools(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_kwargs=self._template_variables(template) | self.chat_template_kwargs,
            continue_final_message=is_begun,
        )

    def _template_variables(self, template: ChatTemplate) -> dict[str, Any]:
        thinking, effort = self.thinking, self.output_config.effort
        variables: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
        if thinking is None:  # A client that has not asked for thinking reads the first block.
            return variables | ({"enable_thinking": False} if template.can_skip_thinking else {})
        if thinking.type == "disabled":
            return effort_variables("none")
        if thinking.budget_tokens is not None:
            note_ignored("the key", "thinking.budget_tokens")
        return variables | {"enable_thinking": True}


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
