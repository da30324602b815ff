"""The parts of a request's body that ask for structured output."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from slipstream_server.config.caps import DEFAULT_CAPS
from slipstream_server.service.json_shape import shape_of
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.schema_keywords import check_keywords
from slipstream_server.service.unknown_keys import UnsupportedKey


def check_schema(schema: Any, info: ValidationInfo) -> Any:
    """Checks a schema's size and depth, and parses it if it was given as JSON text."""
    caps = info.context or DEFAULT_CAPS
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        caps.check("max_grammar_size", len(text), "characters in a schema")
        caps.check("max_schema_depth", shape_of(text.encode()).depth, "levels in a schema")
        return json.loads(text) if isinstance(schema, str) else schema
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _check_size(texts: str | list[str], info: ValidationInfo) -> str | list[str]:
    caps = info.context or DEFAULT_CAPS
    size = len(texts) if isinstance(texts, str) else len(texts) + sum(map(len, texts))
    caps.check("max_grammar_size", size, "characters in a regex or a list of choices")
    return texts


Schema = Annotated[dict[str, Any], BeforeValidator(check_schema), AfterValidator(check_keywords)]
Regex = Annotated[str, AfterValidator(_check_size)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(_check_size)]


class NamedSchema(RequestModel):
    """A schema is always enforced, so OpenAI's `name`, `description` and `strict` do nothing."""

    is_closed = True

    content: Schema | None = Field(default=None, alias="schema")
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class TypedFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    def _settle_type(self, where: str) -> Self:
        if self.content is not None and self.type == "text":
            if "type" in self.model_fields_set:
                raise ValueError("the type text takes no schema; use the type json_schema")
            self.type = "json_schema"
        is_only_labels = self.model_fields_set and "type" not in self.model_fields_set
        if self.content is None and (self.type == "json_schema" or is_only_labels):
            raise ValueError(f"the type json_schema needs {where}")
        return self


class ResponseFormat(TypedFormat):
    """OpenAI puts the schema inside `json_schema`, and llama.cpp puts it beside `type`."""

    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.json_schema and (inner := self.json_schema.content) is not None:
            if self.content not in (None, inner):
                raise ValueError("schema and json_schema.schema differ; give one")
            self.content = inner
        elif self.json_schema and self.content is None and self.type == "text":
            raise ValueError("json_schema needs the key schema")
        elif self.json_schema and self.type == "json_schema":
            self.type = (
                "json_object"  # OpenAI's `schema` is optional, and the answer is still JSON.
            )
        return self._settle_type("the key json_schema, holding a schema")


_VLLM_ONLY_KEYS = {
    **dict.fromkeys(("grammar", "structural_tag", "whitespace_pattern"), UnsupportedKey()),
    **dict.fromkeys(("disable_additional_properties", "disable_any_whitespace"), UnsupportedKey()),
    "disable_fallback": UnsupportedKey((True, False)),  # There is no other back end.
}


class StructuredOutputs(RequestModel):
    """vLLM's `structured_outputs`."""

    is_closed = True
    unsupported_keys = _VLLM_ONLY_KEYS

    schema_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Annotated[Regex, Field(min_length=1)] | None = None
    choice: Choices | None = None
