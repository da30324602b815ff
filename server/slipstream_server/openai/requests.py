"""The bodies that clients send. Null means absent, and unknown keys are ignored."""

import contextlib
import json
import secrets
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from slipstream_engine.contract import MAX_TOP_LOGPROBS, Sampling
from slipstream_server.errors import InvalidRequest
from slipstream_server.generation import GenerationOptions
from slipstream_server.generation_defaults import GenerationDefaults

# Features that would change the answer and that we lack, with the values that ask for nothing.
# Ignoring one would give the client something other than it asked for.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "repetition_penalty": (1,),
    "response_format": ({},),
    "skip_special_tokens": (True,),
    "structured_outputs": ({},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


def _asks_for(key: str, body: dict[str, Any]) -> bool:
    match key, body.get(key):
        case (_, None) | ("response_format", {"type": "text"}):
            return False
        case "tools", _ if body.get("tool_choice") == "none":
            return False
        case "best_of", count if count == body.get("n"):
            return False
    return body[key] not in _UNSUPPORTED[key]


def _whole(value: Any) -> Any:
    """Sliders and config files write 40 as 40.0."""
    return (
        int(value) if isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0 else value
    )


_MAX_MESSAGES = 10_000
_COMPLETION_TOKENS = 16  # OpenAI's default.
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _Body(BaseModel):
    """Lists are `fail_fast`, or a long one of wrong items would cost an error for each."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        return {key: _whole(value) for key, value in data.items() if value is not None}


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(_Body):
    """What completions and chat have in common."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]], Field(max_length=64, fail_fast=True)
    ] = []
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for key in _UNSUPPORTED if isinstance(data, dict) else ():
            if _asks_for(key, data):
                raise InvalidRequest(f"{key} is not supported", param=key, code="unsupported")
        return data

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def _options(
        self, defaults: GenerationDefaults, logprobs: int | None, **particular: Any
    ) -> GenerationOptions:
        newer = self.max_completion_tokens
        return GenerationOptions(
            max_tokens=self.max_tokens if newer is None else newer,
            sampling=Sampling(
                temperature=defaults.temperature if self.temperature is None else self.temperature,
                top_k=defaults.top_k if self.top_k is None else max(self.top_k, 0),
                top_p=defaults.top_p if self.top_p is None else self.top_p,
                seed=secrets.randbits(64) if self.seed is None else self.seed,
                logprobs=logprobs,
            ),
            choices=self.n,
            stop=tuple(filter(None, self.stop)),
            stop_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            **particular,
        )


class CompletionBody(GenerationBody):
    prompt: list[Any]  # Each a text or a list of token ids.
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_or_many(cls, prompt: Any) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (
                isinstance(value, list) and set(map(type, value)) <= {int}
            )

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("must be a text, a list of token ids, or a list of those")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_chat_spells_it(cls, logprobs: Any) -> Any:
        return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs

    def options(self, defaults: GenerationDefaults) -> GenerationOptions:
        scored = self.echo and self.logprobs is not None
        return self._options(
            defaults,
            self.logprobs,
            default_max_tokens=defaults.max_tokens or _COMPLETION_TOKENS,
            score_prompt=scored,
        )


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text":
                raise ValueError(f"only parts of type 'text' are supported, not {kind!r}")
            if not isinstance(part.get("text"), str):
                raise ValueError("a part of type 'text' needs a string as its text")
        return "".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        # The wire has a call's arguments as JSON text, and templates expect a mapping.
        for call in message.get("tool_calls", ()):
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class ChatBody(GenerationBody):
    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    ]
    logprobs: bool = False
    top_logprobs: _TopCount = 0

    def options(self, defaults: GenerationDefaults) -> GenerationOptions:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._options(
            defaults,
            self.top_logprobs if self.logprobs else None,
            default_max_tokens=defaults.max_tokens,
            starts_text=True,
        )


Body = TypeVar("Body", bound=GenerationBody)


def parse_body(kind: type[Body], raw: bytes) -> Body:
    """Whatever the Content-Type says, since `curl -d` calls everything a form."""
    try:
        return kind.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"{param or 'request body'}: {reason}", param=param) from None
