"""A request's settings as users spell them, checked the same way for HTTP, gRPC and Python."""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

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
from slipstream_server.config.caps import DEFAULT_CAPS, Caps
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.generation import GenerationOptions
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.json_shape import check_shapes, shape_of
from slipstream_server.service.schema_keywords import check_keywords
from slipstream_server.service.unknown_keys import Foreign, RefusedKey, check_keys
from slipstream_server.text.grammars import lark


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


_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Factor = Annotated[float, Field(gt=0)]
_Schema = Annotated[dict[str, Any], BeforeValidator(check_schema), AfterValidator(check_keywords)]
_Regex = Annotated[str, AfterValidator(_check_texts)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(_check_texts)]


class Fields(BaseModel):
    """Null means absent. `unknown_keys` says what becomes of a key that is no field.

    Lists are `fail_fast`, or a long one of wrong items would cost an error for each.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    foreign_keys: ClassVar[Mapping[str, Foreign]] = {}
    is_closed: ClassVar[bool] = False

    @classmethod
    @functools.cache
    def known_keys(cls) -> frozenset[str]:
        aliases = [field.validation_alias or name for name, field in cls.model_fields.items()]
        spellings = (x.choices if isinstance(x, AliasChoices) else [x] for x in aliases)
        return frozenset(str(key) for keys in spellings for key in keys)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        given = {key: _whole(value) for key, value in data.items() if value is not None}
        if cls.model_config.get("extra") != "allow":  # Such a body is read again as another.
            check_keys(given, cls.known_keys(), cls.foreign_keys, closed=cls.is_closed)
        return given


class NamedSchema(Fields):
    """A schema is always enforced, so OpenAI's three labels beside it change nothing."""

    is_closed = True

    content: _Schema | None = Field(default=None, alias="schema")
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
    """A `schema` of its own is llama.cpp's spelling."""

    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.json_schema and (inner := self.json_schema.content) is not None:
            if self.content not in (None, inner):
                raise ValueError("schema and json_schema.schema differ; give one")
            self.content = inner
        elif self.json_schema and self.content is None and self.type == "text":
            raise ValueError("json_schema needs the key schema")
        return self._settle_type("the key json_schema, holding a schema")


class StructuredOutputs(Fields):
    """vLLM's spelling."""

    is_closed = True
    foreign_keys = {
        **dict.fromkeys(("grammar", "structural_tag", "whitespace_pattern"), Foreign()),
        **dict.fromkeys(("disable_additional_properties", "disable_any_whitespace"), Foreign()),
        "disable_fallback": Foreign((True, False)),  # There is one back end.
    }

    schema_: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Annotated[_Regex, Field(min_length=1)] | None = None
    choice: _Choices | None = None


class Settings(Fields):
    """None leaves a setting to the model's defaults."""

    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _Factor | None = None
    repeat_penalty: _Factor | None = None  # llama.cpp's spelling.
    logit_bias: dict[
        Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], Field(fail_fast=True)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    user: Any = None
    safety_identifier: str = ""
    prompt_cache_key: str = ""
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

    @model_validator(mode="after")
    def _one_repetition_penalty(self) -> Self:
        if self.repeat_penalty is not None:
            if self.repetition_penalty not in (None, self.repeat_penalty):
                raise ValueError("repetition_penalty and repeat_penalty differ; give one")
            self.repetition_penalty = self.repeat_penalty
        return self

    @property
    def has_format(self) -> bool:
        newer = self.structured_outputs
        schemas = (self.guided_json, newer.schema_)
        others = (self.guided_regex, self.guided_choice, newer.regex, newer.choice)
        is_json = self.response_format.type != "text" or newer.json_object
        return is_json or any(others) or schemas != (None, None)

    def length_limits(self) -> list[int | None]:
        """An answer keeps to each of these that is given."""
        return [self.max_tokens, self.max_completion_tokens]

    def cache_scope(self) -> str:
        """Only requests with the same one share pages, since a hit shows what another has sent.

        The two prefixes keep a client from choosing a salt that equals another user's scope.
        """
        if self.cache_salt:
            return f"salt {self.cache_salt}"
        names = [self.user, self.safety_identifier, self.prompt_cache_key]
        if all(name in (None, "") for name in names):
            return ""
        return f"user {hashlib.sha256(ascii(names).encode()).hexdigest()}"

    def constraint(self) -> str | None:
        """The grammar expression that the answer must match, if any."""
        asked, newer = self.response_format, self.structured_outputs
        schemas = [newer.schema_, self.guided_json]
        if asked.content is not None:
            schemas.append(asked.content)
        is_an_object = asked.content is not None and asked.content.get("type") == "object"
        if (asked.type == "json_object" and asked.content is None) or (
            newer.json_object and not is_an_object
        ):
            schemas.append({"type": "object"})
        patterns, choices = (newer.regex, self.guided_regex), (newer.choice, self.guided_choice)
        found = {
            *(lark.json_expression(each) for each in schemas if each is not None),
            *(lark.regex_expression(each) for each in patterns if each),
            *(lark.choice_expression(each) for each in choices if each),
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
            logprobs=logprobs,
        )
        # The model's stop strings are like its stop tokens, except that no format ends with one.
        model_stops = () if self.ignore_eos or self.has_format else defaults.stop
        common: dict[str, Any] = {
            "max_tokens": min((x for x in self.length_limits() if x is not None), default=None),
            "default_max_tokens": defaults.max_tokens,
            "default_max_length": defaults.max_length,
            "min_tokens": self.min_tokens or 0,
            "default_min_tokens": defaults.min_tokens if self.min_tokens is None else 0,
            "seed": self.seed,
            "choices": self.n,
            "stop": (*filter(None, self.stop), *model_stops),
            "stop_ids": frozenset(self.stop_token_ids),
            "ignore_eos": self.ignore_eos,
            "cache_salt": self.cache_scope(),
        }
        # A chat brings its own grammar, and a large schema is slow to go through again.
        if "grammar" not in particular and (constraint := self.constraint()):
            common["grammar"] = lark.grammar_of(constraint)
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
        if isinstance(refused := first.get("ctx", {}).get("error"), RefusedKey):
            param = f"{param}.{refused.key}" if param else refused.key
            raise InvalidRequest(f"{param} {refused}", param=param, code="unsupported") from None
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"{param or 'request body'}: {reason}", param=param) from None
