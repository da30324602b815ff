"""A request's settings as users spell them, checked the same way for HTTP, gRPC and Python."""

import json
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from slipstream_engine.contract import MAX_LOGIT_BIASES, Sampling
from slipstream_server.errors import InvalidRequest
from slipstream_server.generation import GenerationOptions
from slipstream_server.generation_defaults import GenerationDefaults
from slipstream_server.text import grammars


def _whole(value: Any) -> Any:
    """Sliders and config files write 40 as 40.0."""
    return (
        int(value) if isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0 else value
    )


def _from_json_text(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def refuse_keys(data: Any, *keys: str) -> Any:
    """For a nested object's features that we lack."""
    for key in keys:
        if isinstance(data, dict) and data.get(key):
            raise ValueError(f"{key} is not supported")
    return data


_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Schema = Annotated[dict[str, Any], BeforeValidator(_from_json_text)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class Fields(BaseModel):
    """Null means absent, and unknown keys are ignored.

    Lists are `fail_fast`, or a long one of wrong items would cost an error for each.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        return {key: _whole(value) for key, value in data.items() if value is not None}


class NamedSchema(Fields):
    content: _Schema | None = Field(default=None, alias="schema")


class ResponseFormat(NamedSchema):
    """A `schema` of its own is llama.cpp's spelling."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.json_schema and self.json_schema.content is not None:
            self.content = self.json_schema.content
        if self.type == "json_schema" and self.content is None:
            raise ValueError("the type json_schema needs the key json_schema, holding a schema")
        return self


class StructuredOutputs(Fields):
    """vLLM's spelling."""

    schema_: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        return refuse_keys(data, "grammar", "structural_tag")


class Settings(Fields):
    """None leaves a setting to the model's defaults."""

    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: _Count = 0
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=MAX_LOGIT_BIASES),
    ] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]], Field(max_length=64, fail_fast=True)
    ] = []
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def constraint(self) -> str | None:
        """The grammar expression that the answer must match, if any."""
        asked, newer = self.response_format, self.structured_outputs
        schemas = [newer.schema_, self.guided_json]
        if asked.type != "text" and asked.content is not None:
            schemas.append(asked.content)
        elif asked.type == "json_object" or newer.json_object:
            schemas.append({"type": "object"})
        patterns, choices = (newer.regex, self.guided_regex), (newer.choice, self.guided_choice)
        found = {
            *(grammars.json_expression(each) for each in schemas if each is not None),
            *(grammars.regex_expression(each) for each in patterns if each),
            *(grammars.choice_expression(each) for each in choices if each),
        }
        if len(found) > 1:
            raise InvalidRequest(
                "give one format for the answer, among response_format, structured_outputs, "
                "guided_json, guided_regex and guided_choice",
                param="response_format",
            )
        return next(iter(found), None)

    def generation_options(
        self, defaults: GenerationDefaults, logprobs: int | None = None, **particular: Any
    ) -> GenerationOptions:
        """`particular` sets the fields of the result that depend on the route."""

        def given(name: str) -> Any:
            value = getattr(self, name)
            return getattr(defaults, name) if value is None else value

        sampling = Sampling(
            temperature=given("temperature"),
            top_k=max(given("top_k"), 0),
            top_p=given("top_p"),
            min_p=given("min_p"),
            presence_penalty=given("presence_penalty"),
            frequency_penalty=given("frequency_penalty"),
            repetition_penalty=given("repetition_penalty"),
            logit_bias=tuple(self.logit_bias.items()),
            seed=secrets.randbits(64) if self.seed is None else self.seed,
            logprobs=logprobs,
        )
        newer = self.max_completion_tokens
        common: dict[str, Any] = {
            "max_tokens": self.max_tokens if newer is None else newer,
            "default_max_tokens": defaults.max_tokens,
            "min_tokens": self.min_tokens,
            "seed_given": self.seed is not None,
            "choices": self.n,
            "stop": tuple(filter(None, self.stop)),
            "stop_ids": frozenset(self.stop_token_ids),
            "ignore_eos": self.ignore_eos,
        }
        # A chat brings its own grammar, and a large schema is slow to go through again.
        if "grammar" not in particular and (constraint := self.constraint()):
            common["grammar"] = grammars.grammar_of(constraint)
        return GenerationOptions(sampling=sampling, **common | particular)


Parsed = TypeVar("Parsed", bound=Fields)


def parse(kind: type[Parsed], source: bytes | Mapping[str, Any]) -> Parsed:
    """From JSON, or from the same data in Python."""
    try:
        if isinstance(source, bytes):
            return kind.model_validate_json(source.removeprefix(b"\xef\xbb\xbf"))
        return kind.model_validate(dict(source))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"{param or 'request body'}: {reason}", param=param) from None
