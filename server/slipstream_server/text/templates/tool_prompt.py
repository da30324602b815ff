"""Fits tools, earlier calls and their results to what a chat template can show."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from slipstream_server.text.templates.chat_template import ChatTemplate, MessageDict
from slipstream_server.text.templates.tool_support import USUAL_FORMAT, Support, find_support
from slipstream_server.text.tools.formats import syntax_of
from slipstream_server.text.tools.output_spec import CALLS, ToolCallFormat
from slipstream_server.text.tools.types import Tool

_TOOLS = "You can call these tools, each given with the JSON schema of its arguments:"
_HOW_TO_CALL = "To call one, write this{} and then wait for the result:\n"
_EXAMPLE = {"name": "the tool's name", "arguments": {"an argument's name": "its value"}}


class ToolPrompt(NamedTuple):
    messages: list[MessageDict]
    tools: list[dict[str, Any]]  # For the template, unless the messages describe them.
    call_format: ToolCallFormat
    # If the template does not show text beside calls, the marker that opens them, or else "".
    call_text_before: str | None = None
    hides_parameters: bool = False  # The template drops those with a keyword's name, such as type.
    rewrites_schemas: bool = False  # It shows only the keywords that it knows.


def arguments_in(messages: Sequence[MessageDict]) -> list[bytes]:
    """The JSON texts that `normalize` would parse. The body's limits saw them only as strings."""
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    found = (call["function"].get("arguments") for call in calls)
    return [each.encode(errors="replace") for each in found if isinstance(each, str)]


def uses_tools(messages: Sequence[MessageDict], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(each["role"] == "tool" or "tool_calls" in each for each in messages)


def fit_tools(
    template: ChatTemplate,
    messages: Sequence[MessageDict],
    tools: Sequence[Tool],
    *,
    as_text: bool = False,
    teach: bool = False,
) -> ToolPrompt:
    """The messages must have been through `normalize`.

    `as_text` writes calls and results into the turns' texts, even if the template could show them.
    `teach` does the same for the tools, in the system message.
    """
    fitted, described = list(messages), [tool.for_template() for tool in tools]
    if not uses_tools(messages, tools):
        return ToolPrompt(fitted, [], template.call_format(with_tools=False) or USUAL_FORMAT)
    support = find_support(template, with_tools=bool(tools))
    if as_text:
        support = support._replace(shows_history=False, shows_results=False)
    shows_ids = support.shows_history and support.call_format.opener == CALLS
    if not shows_ids and (support.shows_parallel_calls or not support.shows_history):
        fitted = list(_results_in_order_of_calls(fitted))
    if not support.shows_history:
        fitted = [_with_spelled_calls(each, support.call_format) for each in fitted]
        fitted = fitted if support.shows_results else list(_with_results_as_user(fitted))
    elif not support.shows_parallel_calls:
        fitted = list(_one_call_per_turn(fitted))
    if shows_ids:
        fitted = list(map(_with_short_ids, fitted))
    if tools and (teach or not support.lists_tools):
        system = fitted.pop(0)["content"] if fitted[0]["role"] == "system" else ""
        functions = [tool["function"] for tool in described]
        fitted, described = [_teaching(system, functions, support), *fitted], []
    return ToolPrompt(
        fitted,
        described,
        support.call_format,
        support.call_text_before,
        support.hides_parameters,
        support.rewrites_schemas,
    )


def _teaching(system: str, functions: Sequence[MessageDict], support: Support) -> MessageDict:
    """A system message that lists the tools, and says how to call them."""
    listing, beside = "\n".join([_TOOLS, *map(_json, functions)]), {}
    if support.lists_system_tools:
        listing, beside = "You can call tools.", {"tools": _json(functions)}
    # Without its template's own wording, SmolLM3 leaves the tags out unless they are named.
    tags = support.call_format.opener + support.call_format.closer
    how = _HOW_TO_CALL.format(f", with its {tags} tags," if tags and support.lists_tools else "")
    parts = [system, listing, how + _spell(support.call_format, [_EXAMPLE])]
    return {"role": "system", "content": "\n\n".join(filter(None, parts)), **beside}


def normalize(message: MessageDict) -> MessageDict:
    """Drops nulls, which a template would print or take for values, and parses calls' arguments."""
    normal = {key: value for key, value in message.items() if value is not None}
    if calls := normal.pop("tool_calls", None):
        normal["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in calls]
    role = "system" if message["role"] == "developer" else message["role"]
    return normal | {"role": role, "content": normal.get("content", "")}


def _parsed(function: MessageDict) -> MessageDict:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # The JSON may be truncated.
            parsed = msgspec.json.decode(arguments) or {}
            arguments = parsed if isinstance(parsed, dict) else arguments  # Templates drop a list.
    return {"name": function["name"], "arguments": arguments}


def _results_in_order_of_calls(messages: Sequence[MessageDict]) -> Iterator[MessageDict]:
    """A client may send results as they finish. A prompt without ids pairs them only by order."""
    places: dict[object, int] = {}  # Of the latest message's calls, by id.
    for are_results, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        turns = list(group)
        if not are_results:
            ids = [call.get("id") for call in turns[-1].get("tool_calls", ())]
            is_clear = len(set(ids)) == len(ids)
            places = {each: place for place, each in enumerate(ids)} if is_clear else {}
        elif all(turn.get("tool_call_id") in places for turn in turns):
            turns.sort(key=lambda turn: places[turn.get("tool_call_id")])
        yield from turns


def _with_spelled_calls(message: MessageDict, call_format: ToolCallFormat) -> MessageDict:
    rest = dict(message)
    if calls := rest.pop("tool_calls", None):
        spelled = _spell(call_format, [call["function"] for call in calls])
        rest["content"] = "\n".join(filter(None, [message["content"], spelled]))
    return rest


def _with_results_as_user(messages: Sequence[MessageDict]) -> Iterator[MessageDict]:
    """Merges results into the adjacent user turn, since many templates need alternating roles."""
    for is_input, group in itertools.groupby(
        messages, lambda each: each["role"] in ("tool", "user")
    ):
        turns = list(group)
        if is_input and any(turn["role"] == "tool" for turn in turns):
            yield {"role": "user", "content": "\n".join(map(_as_text, turns))}
        else:
            yield from turns


def _as_text(message: MessageDict) -> str:
    text: str = message["content"]
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text


def _one_call_per_turn(messages: Sequence[MessageDict]) -> Iterator[MessageDict]:
    """Llama 3's templates refuse parallel calls, and show no ids to pair the results by."""
    unanswered: dict[object, list[MessageDict]] = {}  # By id. Each call goes before its result.
    beside: list[MessageDict] = []  # The calls' message, whose text goes with the first of them.

    def turn_of(call: MessageDict) -> MessageDict:
        rest = beside.pop() if beside else {"role": "assistant", "content": ""}
        return {**rest, "tool_calls": [call]}

    for message in messages:
        if message["role"] != "tool":
            yield from map(turn_of, itertools.chain.from_iterable(unanswered.values()))
            unanswered = {}
        elif unanswered:
            answered = message.get("tool_call_id")
            answered = answered if answered in unanswered else next(iter(unanswered))
            yield turn_of(unanswered[answered].pop(0))
            if not unanswered[answered]:
                del unanswered[answered]
        for call in message.get("tool_calls", ()):
            unanswered.setdefault(call.get("id"), []).append(call)
        if "tool_calls" in message:
            beside.append(message)
        else:
            yield message
    yield from map(turn_of, itertools.chain.from_iterable(unanswered.values()))


def _with_short_ids(message: MessageDict) -> MessageDict:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(given: str = "") -> str:
        fits = len(given) == 9 and given.isascii() and given.isalnum()
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [call | {"id": short(call.get("id", ""))} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _spell(call_format: ToolCallFormat, functions: Sequence[MessageDict]) -> str:
    if call_format is ToolCallFormat.HARMONY:  # A call is a message, and cannot be inside one.
        return "\n".join(f"to=functions.{x['name']} {_json(x['arguments'])}" for x in functions)
    return syntax_of(call_format).spell(call_format, functions)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
