"""A request's settings as users spell them, checked the same way for HTTP, gRPC and Python."""

import json
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from slipstream_engine.contract import Sampling
from slipstream_server.caps import DEFAULT_CAPS, Caps
from slipstream_server.errors import InvalidRequest
from slipstream_server.generation import GenerationOptions
from slipstream_server.generation_defaults import GenerationDefaults
from slipstream_server.json_shape import check_shapes, shape_of
from slipstream_server.text import grammars


def _whole(value: Any) -> Any:
    """Sliders and config files write 40 as 40.0."""
    return (
        int(value) if isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0 else value
    )


def _caps_of(info: ValidationInfo) -> Caps:
    return info.context or DEFAULT_CAPS


def _check_format_size(characters: int, caps: Caps) -> None:
    caps.check("max_grammar_size", characters, "characters in a schema or a format")


def check_schema(schema: Any, info: ValidationInfo) -> Any:
    """Also reads one that is given as JSON text."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        _check_format_size(len(text), caps := _caps_of(info))
        caps.check("max_schema_depth", shape_of(text.encode()).depth, "levels in a schema")
        return json.loads(text) if isinstance(schema, str) else schema
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _check_texts(texts: str | list[str], info: ValidationInfo) -> str | list[str]:
    size = len(texts) if isinstance(texts, str) else len(texts) + sum(map(len, texts))
    _check_format_size(size, _caps_of(info))
    return texts


def refuse_keys(data: Any, *keys: str) -> Any:
    """For a nested object's features that we lack."""
    for key in keys:
        if isinstance(data, dict) and data.get(key):
            raise ValueError(f"{key} is not supported")
    return data


_FORMAT_KEYS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
)
_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Schema = Annotated[dict[str, Any], BeforeValidator(check_schema)]
_Regex = Annotated[str, AfterValidator(_check_texts)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(_check_texts)]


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
    regex: _Regex | None = None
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
    logit_bias: dict[
        Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], Field(fail_fast=True)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: _Regex | None = None
    guided_choice: _Choices | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_many(cls, stop: Any, info: ValidationInfo) -> Any:
        if isinstance(stop, list):
            _caps_of(info).check("max_stop_strings", len(stop), "stop strings", "stop")
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any, info: ValidationInfo) -> Any:
        if isinstance(biases, dict):
            _caps_of(info).check("max_logit_biases", len(biases), "logit biases", "logit_bias")
        return biases

    @property
    def has_format(self) -> bool:
        return not self.model_fields_set.isdisjoint(_FORMAT_KEYS)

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
            "cache_salt": self.cache_salt,
        }
        # A chat brings its own grammar, and a large schema is slow to go through again.
        if "grammar" not in particular and (constraint := self.constraint()):
            common["grammar"] = grammars.grammar_of(constraint)
        return GenerationOptions(sampling=sampling, **common | particular)


Parsed = TypeVar("Parsed", bound=Fields)


def parse(
    kind: type[Parsed], source: bytes | Mapping[str, Any], caps: Caps = DEFAULT_CAPS
) -> Parsed:
    """From JSON, or from the same data in Python."""
    try:
        if isinstance(source, bytes):
            check_shapes([source], caps)
            return kind.model_validate_json(source.removeprefix(b"\xef\xbb\xbf"), context=caps)
        return kind.model_validate(dict(source), context=caps)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"{param or 'request body'}: {reason}", param=param) from None
