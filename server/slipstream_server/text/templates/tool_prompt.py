"""Fits tools, earlier calls and their results to what a chat template can show."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from slipstream_server.errors import InvalidRequest
from slipstream_server.text.templates.chat_template import ChatTemplate, Message, TemplateStopped
from slipstream_server.text.tools.answer_shape import CALL, END_CALL, CallFormat, call_format_of
from slipstream_server.text.tools.types import Tool

_INSTRUCTIONS = """\
You can call these tools, each given with the JSON schema of its arguments:
{tools}

To call one, write this and then wait for the result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


class ToolPrompt(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]  # For the template, unless the messages describe them.
    call_format: CallFormat


class _Support(NamedTuple):
    call_format: CallFormat = CallFormat.HERMES
    lists_tools: bool = False
    shows_history: bool = False


def arguments_in(messages: Sequence[Message]) -> list[bytes]:
    """The JSON texts that `normalize` would parse. To a body's limits, they were only strings."""
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    found = (call["function"].get("arguments") for call in calls)
    return [each.encode(errors="replace") for each in found if isinstance(each, str)]


def uses_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(each["role"] == "tool" or "tool_calls" in each for each in messages)


def fit_tools(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Tool]
) -> ToolPrompt:
    """The messages are those of `normalize`."""
    fitted, described = list(messages), [tool.for_template() for tool in tools]
    if not uses_tools(messages, tools):
        return ToolPrompt(fitted, [], CallFormat.HERMES)
    support = _support(template, with_tools=bool(tools))
    if not support.shows_history:
        fitted = list(_as_plain_turns(fitted))
    elif support.call_format is CallFormat.LLAMA:
        fitted = list(_one_call_a_turn(fitted))
    elif support.call_format is not CallFormat.HERMES:
        fitted = list(map(_with_short_ids, fitted))
    if tools and not support.lists_tools:
        lines = "\n".join(_json(tool["function"]) for tool in described)
        system = [fitted.pop(0)["content"]] if fitted[0]["role"] == "system" else []
        content = "\n\n".join([*system, _INSTRUCTIONS.format(tools=lines)])
        fitted, described = [{"role": "system", "content": content}, *fitted], []
    return ToolPrompt(fitted, described, support.call_format)


@functools.lru_cache(maxsize=16)
def _support(template: ChatTemplate, *, with_tools: bool) -> _Support:
    """A source can mention a format and still ignore tools, so this tries the template out."""
    call_format = call_format_of((template.tool_source if with_tools else template.source) or "")
    if call_format is None:
        return _Support()
    tools = [Tool("probed_tool").for_template()] if with_tools else []

    def shows(messages: list[Message], *texts: str) -> bool:
        try:
            return all(map(template.render(messages, tools).__contains__, texts))
        except TemplateStopped:
            raise
        except InvalidRequest:
            return False

    question = {"role": "user", "content": "?"}
    function = {"name": "probed_call", "arguments": {}}
    call = {"id": "123456789", "type": "function", "function": function}
    history: list[Message] = [
        question,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "probed_result", "tool_call_id": call["id"]},
    ]
    lists_tools = not with_tools or shows([question], "probed_tool")
    shows_history = shows(history, "probed_call", "probed_result")
    # Our own words teach the Hermes format, so they can fill a gap only in a template of that one.
    if call_format is CallFormat.HERMES or (lists_tools and shows_history):
        return _Support(call_format, lists_tools, shows_history)
    return _Support()


def normalize(message: Message) -> Message:
    """Templates print a null, test for keys and not values, and expect arguments as a mapping."""
    normal = {key: value for key, value in message.items() if value is not None}
    if calls := normal.pop("tool_calls", None):
        normal["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in calls]
    role = "system" if message["role"] == "developer" else message["role"]
    return normal | {"role": role, "content": normal.get("content", "")}


def _parsed(function: Message) -> Message:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # It may have been cut short.
            arguments = msgspec.json.decode(arguments)
    return {"name": function["name"], "arguments": arguments}


def _as_plain_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Results join the user's turn beside them, since many templates insist on taking turns."""
    for asks, group in itertools.groupby(messages, lambda each: each["role"] in ("tool", "user")):
        turns = list(group)
        if asks and any(turn["role"] == "tool" for turn in turns):
            yield {"role": "user", "content": "\n".join(map(_spelled, turns))}
        else:
            for turn in turns:
                rest = {key: value for key, value in turn.items() if key != "tool_calls"}
                yield rest | {"content": _spelled(turn)}


def _spelled(message: Message) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    calls = (f"{CALL}\n{_json(c['function'])}\n{END_CALL}" for c in message.get("tool_calls", ()))
    return "\n".join(filter(None, [message["content"], *calls]))


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Llama 3's templates refuse parallel calls, and show no ids to pair the results by."""
    waiting: dict[object, list[Message]] = {}  # Calls by id, each to go just before its result.
    for message in messages:
        if message["role"] != "tool":
            yield from itertools.chain.from_iterable(waiting.values())
            waiting = {}
        elif waiting:
            answered = message.get("tool_call_id")
            answered = answered if answered in waiting else next(iter(waiting))
            yield waiting[answered].pop(0)
            if not waiting[answered]:
                del waiting[answered]
        for call in (calls := message.get("tool_calls", ())):
            waiting.setdefault(call.get("id"), []).append({**message, "tool_calls": [call]})
        if not calls:
            yield message
    yield from itertools.chain.from_iterable(waiting.values())


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(given: str = "") -> str:
        fits = len(given) == 9 and given.isascii() and given.isalnum()
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [call | {"id": short(call.get("id", ""))} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
