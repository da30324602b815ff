"""Tools in the shapes of /v1/responses, whose keys are beside their type."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from slipstream_server.api.chat_bodies import MAX_TOOLS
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
    full_name,
)
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.request_model import RequestModel


class FlatFunction(Function):
    type: Literal["function"] = "function"


class FlatCustom(Custom):
    type: Literal["custom"]


_CALLABLE: dict[str, type[RequestModel]] = {"function": FlatFunction, "custom": FlatCustom}
_Member = Annotated[FlatFunction | FlatCustom | BuiltIn, BeforeValidator(by_type(_CALLABLE))]


class Namespace(Definition):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: list[_Member] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    def offers(self) -> list[Offer]:
        offers: list[Offer] = []
        for offer in (x for each in self.tools for x in each.offers()):
            tool = replace(offer.tool, name=full_name(offer.name, self.name))
            if self.description and not offers:  # It may be long, so it is shown only once.
                about = f"About every {full_name('*', self.name)} tool: {self.description}"
                tool = replace(tool, description=f"{tool.description or ''}\n\n{about}".lstrip())
            offers.append(offer._replace(tool=tool, namespace=self.name))
        return offers

    def named_among(self, offers: Sequence[Offer]) -> list[Offer]:
        if not (members := [x for x in offers if x.namespace == self.name]):
            message = f"tool_choice names the namespace {self.name!r}, which is not among the tools"
            raise InvalidRequest(message, param="tool_choice")
        return [x for each in self.tools for x in each.named_among(members)] or members


_Tool = Annotated[
    FlatFunction | FlatCustom | Namespace | BuiltIn,
    BeforeValidator(by_type(_CALLABLE | {"namespace": Namespace})),
]
ResponsesTools = Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class FlatAllowedTools(AllowedTools):
    type: Literal["allowed_tools"]
    tools: ResponsesTools


ResponsesChoice = Annotated[
    Mode | FlatFunction | FlatCustom | FlatAllowedTools,
    choice_by_type(_CALLABLE | {"allowed_tools": FlatAllowedTools}),
]
