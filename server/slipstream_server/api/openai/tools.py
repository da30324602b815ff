"""The tools of a request and its `tool_choice`, as the functions that a model is offered.

A model here can only call a function with JSON. So a custom tool becomes a function of one string,
a namespace becomes a prefix of its tools' names, and OpenAI's built-in tools are left out.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    model_validator,
)

from slipstream_server.api.openai import unsupported_keys
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.structured_output import Regex, check_schema
from slipstream_server.service.unknown_keys import near_miss, note_ignored
from slipstream_server.text.tools.types import NamedTool, Tool, ToolChoice

CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.
_OFFERED_TYPES = frozenset(["custom", "function", "namespace"])

Mode = Literal["auto", "none", "required"]


class Offer(NamedTuple):
    """A tool as the model sees it, and what a reply must say of a call to it."""

    tool: Tool
    name: str
    namespace: str | None = None
    is_custom: bool = False


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Definition(RequestModel):
    """An item of `tools`. A `tool_choice` names a tool in the same shape, with fewer keys."""

    @abstractmethod
    def offers(self) -> list[Offer]:
        """The tools that this item shows to the model."""

    def named_among(self, offers: Sequence[Offer]) -> list[Offer]:
        (named,) = self.offers()
        found = [x for x in offers if x.tool.name == named.tool.name]
        # A choice has no key for a namespace, so a tool's own name will do if it is the only one.
        if len(found := found or [x for x in offers if x.name == named.name]) != 1:
            problem = "several tools have as their name" if found else "is not among the tools"
            message = f"tool_choice names {named.name[:256]!r}, which {problem}"
            raise InvalidRequest(message, param="tool_choice")
        return found


class Function(Definition):
    unsupported_keys = unsupported_keys.IN_A_FUNCTION

    name: str
    description: str | None = None
    parameters: Annotated[dict[str, Any], AfterValidator(check_schema)] | None = None
    strict: bool | None = None

    def offers(self) -> list[Offer]:
        return [Offer(Tool(self.name, self.description, self.parameters, self.strict), self.name)]


class CustomFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: Regex | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        """A chat has a grammar's keys one level further in."""
        if isinstance(data, dict) and isinstance(inner := data.get("grammar"), dict):
            return {key: value for key, value in data.items() if key != "grammar"} | inner
        return data

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if (self.type == "grammar") != bool(self.syntax and self.definition):
            raise ValueError("the type grammar, and no other, has a syntax and a definition")
        return self


class Custom(Definition):
    name: str
    description: str | None = None
    format: CustomFormat = CustomFormat()

    def offers(self) -> list[Offer]:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.syntax == "lark":  # It describes the text before JSON escapes it.
            note_ignored("a custom tool's grammar, which is only shown, in the syntax", "lark")
            text["description"] += f" It must match this Lark grammar:\n{self.format.definition}"
        schema = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        tool = Tool(self.name, self.description, schema, strict=True)
        return [Offer(tool, self.name, is_custom=True)]


class BuiltIn(Definition):
    """A tool that only OpenAI runs, or that only its models know, such as web_search."""

    model_config = ConfigDict(extra="allow")

    type: str

    @model_validator(mode="after")
    def _is_no_typo(self) -> Self:
        if meant := near_miss(self.type.lower(), _OFFERED_TYPES):
            advice = "" if meant == self.type else f"; did you mean {meant}?"
            raise ValueError(f"the type {self.type!r} is not supported here{advice}")
        return self

    def offers(self) -> list[Offer]:
        note_ignored("the built-in tool", self.type)
        return []

    def named_among(self, offers: Sequence[Offer]) -> list[Offer]:
        return []


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: Sequence[Definition]


def by_type(kinds: Mapping[str, type[RequestModel]]) -> Callable[[Any, ValidationInfo], Any]:
    """Pydantic's own error for a union would describe its first member, whichever was meant."""

    def parse(data: Any, info: ValidationInfo) -> RequestModel:
        given = (data.get("type") if isinstance(data, dict) else None) or "function"
        return kinds.get(str(given), BuiltIn).model_validate(data, context=info.context)

    return parse


def choice_by_type(kinds: Mapping[str, type[RequestModel]]) -> BeforeValidator:
    def parse(data: Any, info: ValidationInfo) -> Any:
        if data in ("auto", "none", "required"):
            return data
        if not isinstance(data, dict):
            raise ValueError("must be 'auto', 'none', 'required' or an object that names tools")
        if isinstance(choice := by_type(kinds)(data, info), BuiltIn):
            raise ValueError(f"the type {choice.type!r} is not supported, only {', '.join(kinds)}")
        return choice

    return BeforeValidator(parse)


def choose(
    offers: Sequence[Offer], choice: Mode | Definition | AllowedTools
) -> tuple[list[Tool], ToolChoice]:
    """The tools to show, and the choice among them."""
    if isinstance(choice, Definition):
        (named,) = choice.named_among(offers)
        return [x.tool for x in offers], NamedTool(named.tool.name)
    if isinstance(choice, AllowedTools):
        # A model that is shown tools it may not call would write its calls as content.
        allowed = {x.tool.name for each in choice.tools for x in each.named_among(offers)}
        offers, choice = [x for x in offers if x.tool.name in allowed], choice.mode
    if choice == "required" and not offers:
        message = "tool_choice 'required' needs tools, and built-in ones are not supported"
        raise InvalidRequest(message, param="tool_choice")
    return [x.tool for x in offers], choice
