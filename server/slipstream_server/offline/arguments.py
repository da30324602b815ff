"""Checks what a Python caller passes, by the rules of the command line and of the routes."""

import difflib
import json
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import click
from pydantic import Field

from slipstream_engine.sizes import format_count
from slipstream_server.api.openai.requests import ChatBody, GenerationBody
from slipstream_server.config.caps import DEFAULT_CAPS
from slipstream_server.config.flags import llm_flags
from slipstream_server.errors import InvalidRequest
from slipstream_server.offline.arrays import is_array, start_transfers, to_plain
from slipstream_server.service.request_model import parse
from slipstream_server.service.sampling_params import SamplingParams

Checked = TypeVar("Checked", bound=SamplingParams)


class CommonSettings(SamplingParams):
    n: Annotated[int, Field(ge=1, le=DEFAULT_CAPS.max_completions)] = 1
    logprobs: Annotated[int, Field(ge=0)] | None = None
    detokenize: bool = True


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


class Settings(NamedTuple, Generic[Checked]):
    """One prompt's. Prompts that have none of their own share one object."""

    checked: Checked
    others: dict[str, Any]  # Those that a later step checks.


def list_settings(
    kind: type[Checked],
    sampling_params: Any,
    keywords: Mapping[str, Any],
    count: int,
    noun: str,  # What errors call one of the `count` prompts.
    others: Collection[str] = (),
) -> list[Settings[Checked]]:
    """The settings of each prompt, where those in `sampling_params` replace the keywords."""

    def check(own: Mapping[str, Any]) -> Settings[Checked]:
        given = {**keywords, **own}
        _check_names(given, [*kind.model_fields, *others], "a setting")
        rest = {name: given.pop(name) for name in others if name in given}
        return Settings(parse(kind, to_plain(given)), rest)

    if sampling_params is None or isinstance(sampling_params, Mapping):
        return [check(sampling_params or {})] * count
    if not _is_list(sampling_params):
        found = type(sampling_params).__name__
        raise TypeError(f"sampling_params must be a mapping or a list of them, not {found}")
    if len(each := list(sampling_params)) != count:
        given = format_count(len(each), "item")
        raise ValueError(f"sampling_params has {given} for {format_count(count, noun)}")
    _check_names(keywords, [*kind.model_fields, *others], "a setting")
    start_transfers(each)
    listed = []
    for index, own in enumerate(each):
        try:
            if not isinstance(own, Mapping):
                raise TypeError(f"its sampling_params must be a mapping, not {type(own).__name__}")
            listed.append(check(own))
        except (TypeError, InvalidRequest) as error:
            raise type(error)(f"{noun} {index}: {error}") from None
    return listed


def list_prompts(prompts: Any) -> list[str | list[int]]:
    if is_array(prompts):
        prompts = to_plain(prompts)
    items = [prompts] if isinstance(prompts, str | Mapping) else _listed(prompts, "prompts")
    start_transfers(items)
    items = to_plain(items)
    if items and isinstance(items[0], numbers.Integral):
        items = [items]
    return [_prompt(item, f"prompt {index}") for index, item in enumerate(items)]


def list_conversations(conversations: Any) -> list[list[Any]]:
    items = _listed(conversations, "messages")
    if items and isinstance(items[0], Mapping):
        items = [items]
    return [_listed(item, f"conversation {index}") for index, item in enumerate(items)]


def _prompt(given: Any, name: str) -> str | list[int]:
    if isinstance(given, Mapping):
        if (keys := list(given)) not in (["prompt"], ["prompt_token_ids"]):
            raise TypeError(f"{name} must have one key, prompt or prompt_token_ids, not {keys}")
        given, needs_text = given[keys[0]], keys == ["prompt"]
        if isinstance(given, str) != needs_text:
            wanted = "a text" if needs_text else "a list of token ids"
            raise TypeError(f"{name}: {keys[0]} must be {wanted}, not {given!r:.60}")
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
