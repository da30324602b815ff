"""Checks what a Python caller passes, by the rules of the command line and of the routes."""

import difflib
import json
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import click
import numpy as np
from pydantic import Field

from slipstream_engine.contract import MAX_TOP_LOGPROBS
from slipstream_server.api.openai.requests import ChatBody, GenerationBody
from slipstream_server.config.caps import DEFAULT_CAPS
from slipstream_server.config.flags import llm_flags
from slipstream_server.service.request_model import parse
from slipstream_server.service.sampling_params import SamplingParams

Checked = TypeVar("Checked", bound=SamplingParams)


class CommonSettings(SamplingParams):
    n: Annotated[int, Field(ge=1, le=DEFAULT_CAPS.max_completions)] = 1
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None


class PromptSettings(CommonSettings):
    add_special_tokens: bool = True


# The chat route's own keys: the tools, and the arguments of the template.
CHAT_KEYWORDS = {*ChatBody.model_fields} - {*GenerationBody.model_fields}
CHAT_KEYWORDS -= {"messages", "logprobs", "top_logprobs"}


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks each option as `slipstream serve` checks the flag of that name. None means absent."""
    flags = llm_flags()
    _check_names(given, flags, "an option")
    checked = {}
    for name, value in given.items():
        if name == "lora_modules" and isinstance(value, Mapping):
            value = [{"name": key, "path": path} for key, path in value.items()]
        if name == "lora_modules" and _is_list(value):
            value = json.dumps(list(value), default=str)
        if isinstance(value, Mapping):  # The flag takes it as JSON.
            value = json.dumps(dict(value), default=str)
        try:
            if value is not None:  # Click gets text, or it would read 1.5 and True as 1.
                checked[name] = flags[name].type.convert(str(value), None, None)
        except click.BadParameter as error:
            raise ValueError(f"{name}: {error.message}") from None
    return checked


def check_settings(
    kind: type[Checked], given: Mapping[str, Any], others: Collection[str] = ()
) -> Checked:
    _check_names(given, [*kind.model_fields, *others], "a setting")
    return parse(kind, _as_json({name: x for name, x in given.items() if name not in others}))


def _as_json(value: Any) -> Any:
    """Converts tuples and NumPy's values to plain lists and numbers."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_as_json(key): _as_json(each) for key, each in value.items()}
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


def list_prompts(prompts: Any) -> list[str | list[int]]:
    items = [prompts] if isinstance(prompts, str) else _listed(prompts, "prompts")
    if items and isinstance(items[0], numbers.Integral):
        items = [items]
    return [_prompt(item, f"prompt {index}") for index, item in enumerate(items)]


def list_conversations(conversations: Any) -> list[list[Any]]:
    items = _listed(conversations, "messages")
    if items and isinstance(items[0], Mapping):
        items = [items]
    return [_listed(item, f"conversation {index}") for index, item in enumerate(items)]


def _prompt(given: Any, name: str) -> str | list[int]:
    if isinstance(given, str):
        return given
    tokens: Sequence[Any] = list(given) if _is_list(given) else [None]
    kinds = set(map(type, tokens))
    if bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
        raise TypeError(f"{name} must be a text or a list of token ids, not {given!r:.60}")
    return list(map(int, tokens))


def _listed(given: Any, name: str) -> list[Any]:
    if not _is_list(given):
        raise TypeError(f"{name} must be a list, not {type(given).__name__}")
    return list(given)


def _is_list(given: Any) -> bool:
    """Anything with items in an order counts, such as an array or a generator."""
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | set)


def _check_names(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            if near := difflib.get_close_matches(name, known, n=1):
                raise TypeError(f"{name} is not {kind}; did you mean {near[0]}?")
            raise TypeError(f"{name} is not {kind}; there are {', '.join(sorted(known))}")
