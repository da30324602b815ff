"""A request's settings as clients write them, checked the same way for HTTP, gRPC and Python."""

import dataclasses
import hashlib
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from slipstream_engine.contract import Sampling
from slipstream_server.config.caps import DEFAULT_CAPS
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.prediction import Prediction
from slipstream_server.service.request_model import RequestModel
from slipstream_server.service.structured_output import (
    Choices,
    Regex,
    ResponseFormat,
    Schema,
    StructuredOutputs,
)
from slipstream_server.text.grammars import lark

_Count = Annotated[int, Field(ge=0)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Factor = Annotated[float, Field(gt=0)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_TopK = Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))]  # vLLM's -1 means 0.


class SamplingParams(RequestModel):
    """A field that is None takes the model's default.

    A field reaches the replica by its name. To add a sampling parameter, declare it here and in the
    engine's `Sampling`. To add an option for the scheduler, declare it here and in `Request`.
    """

    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Probability | None = None
    top_k: _TopK | None = None
    min_p: _Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _Factor | None = None
    repeat_penalty: _Factor | None = None  # llama.cpp's name for repetition_penalty.
    logit_bias: dict[Annotated[int, Field(strict=False)], _Bias] = Field({})
    seed: int | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: list[Annotated[str, Field(max_length=1024)]] = Field([], fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    prompt_logprobs: _Count | None = None
    prompt_logprobs_start: Annotated[int, Field(ge=1)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    prediction: Prediction | None = None
    user: Any = None
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_many(cls, stop: Any, info: ValidationInfo) -> Any:
        if isinstance(stop, list):
            caps = info.context or DEFAULT_CAPS
            caps.check("max_stop_strings", len(stop), "stop strings", "stop")
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: Any, info: ValidationInfo) -> Any:
        if isinstance(biases, dict):
            caps = info.context or DEFAULT_CAPS
            caps.check("max_logit_biases", len(biases), "logit biases", "logit_bias")
        return biases

    @model_validator(mode="after")
    def _one_repetition_penalty(self) -> Self:
        if self.repeat_penalty is not None:
            if self.repetition_penalty not in (None, self.repeat_penalty):
                raise ValueError("repetition_penalty and repeat_penalty differ; give one")
            self.repetition_penalty = self.repeat_penalty
        return self

    @model_validator(mode="after")
    def _derive_cache_salt(self) -> Self:
        """Keeps users' prefix caches apart, since a cache hit reveals what someone else has sent.

        The two prefixes keep a client from choosing a salt that equals another user's.
        """
        names = [self.user, self.safety_identifier, self.prompt_cache_key]
        if self.cache_salt:
            self.cache_salt = f"salt {self.cache_salt}"
        elif any(name not in (None, "") for name in names):
            self.cache_salt = f"user {hashlib.sha256(ascii(names).encode()).hexdigest()}"
        return self

    def given(self, names: frozenset[str]) -> dict[str, Any]:
        """The fields with these names that are not None."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def length_limits(self) -> list[int | None]:
        """Every field that limits the output's length. The smallest that is given applies."""
        return [self.max_tokens, self.max_completion_tokens]

    @property
    def has_structured_output(self) -> bool:
        newer = self.structured_outputs
        schemas = (self.guided_json, newer.schema_)
        others = (self.guided_regex, self.guided_choice, newer.regex, newer.choice)
        is_json = self.response_format.type != "text" or newer.json_object
        return is_json or any(others) or schemas != (None, None)

    def grammar(self) -> str | None:
        """The grammar of an output that is only the structured output. A chat builds its own."""
        constraint = self.constraint()
        return constraint and lark.grammar_of(constraint)

    def constraint(self) -> str | None:
        """The grammar expression that the output must match, if any."""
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
                "give one kind of structured output, among response_format, structured_outputs, "
                "guided_json, guided_regex and guided_choice",
                param="response_format",
            )
        return next(iter(found), None)


def fields_shared_with(record: type) -> frozenset[str]:
    """The names of the fields that both `SamplingParams` and a dataclass have."""
    names = frozenset(field.name for field in dataclasses.fields(record))
    return names.intersection(SamplingParams.model_fields)


# The fields that pass into `Sampling` unchanged. A model's generation_config.json may set them too.
SAMPLING_FIELDS = fields_shared_with(Sampling) - {"logit_bias", "seed"}
