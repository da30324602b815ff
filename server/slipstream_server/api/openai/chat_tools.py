"""Tools in the shapes of /v1/chat/completions, whose keys are inside one named as their type."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from slipstream_server.api.chat_bodies import MAX_TOOLS
from slipstream_server.api.openai import unsupported_keys
from slipstream_server.api.openai.tools import (
    AllowedTools,
    BuiltIn,
    Custom,
    Definition,
    Function,
    Mode,
    Offer,
    by_type,
    choice_by_type,
)
from slipstream_server.service.request_model import RequestModel


class FunctionTool(Definition):
    unsupported_keys = unsupported_keys.BESIDE_A_FUNCTION

    type: Literal["function"] = "function"
    function: Function

    def offers(self) -> list[Offer]:
        return self.function.offers()


class CustomTool(Definition):
    type: Literal["custom"]
    custom: Custom

    def offers(self) -> list[Offer]:
        return self.custom.offers()


_CHAT_TYPES: dict[str, type[RequestModel]] = {"function": FunctionTool, "custom": CustomTool}
ChatTool = Annotated[FunctionTool | CustomTool | BuiltIn, BeforeValidator(by_type(_CHAT_TYPES))]


class ChatAllowedTools(AllowedTools):
    tools: list[ChatTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ChatAllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: ChatAllowedTools


ChatChoice = Annotated[
    Mode | FunctionTool | CustomTool | ChatAllowedChoice,
    choice_by_type(_CHAT_TYPES | {"allowed_tools": ChatAllowedChoice}),
]
