"""The calls of Qwen3.5 and Qwen3-Coder, which have a tag for each argument.

    <tool_call>
    <function=f>
    <parameter=a>
    text
    </parameter>
    </function>
    </tool_call>

A string has no quotes and no escapes, so only the tool's schema can tell `1` from `"1"`.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import msgspec

from slipstream_server.errors import InvalidRequest
from slipstream_server.text.grammars.lark import json_expression, unenforceable
from slipstream_server.text.grammars.raw_strings import raw_string
from slipstream_server.text.grammars.rules import ANY, GAP, Rules, literal
from slipstream_server.text.grammars.schema_branches import Branches, types_of
from slipstream_server.text.grammars.schema_faults import Schema
from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.cursor import Cursor, Sink, Step
from slipstream_server.text.tools.output_spec import (
    CALL,
    END_CALL,
    END_FUNCTION,
    FUNCTION,
    OutputSpec,
    ToolCallFormat,
)
from slipstream_server.text.tools.types import NAME, Tool, as_scalar, is_json

_PARAMETER, _END = "<parameter=", "</parameter>"
# In a grammar, a value's end includes this start of the next tag, so a string can have `_END` too.
_NEXT = "\n<"
_KEY = re.compile(r"[^>\n]*")
_NUMBERS = "-0123456789"
# How a value of each type starts, and how the constants are written. The template writes Python's.
_STARTS = {"array": "[", "object": "{", "integer": _NUMBERS, "number": _NUMBERS}
_STARTS |= {"boolean": "tTfF", "null": "nN"}
_WORDS = {True: "true|True", False: "false|False", None: "null|None"}
_CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_STEPS = 2000  # For finding a parameter's types, which happens on the event loop.


def read(answer: Answer, call_format: ToolCallFormat) -> Step[bool]:
    cursor = answer.cursor
    if call_format.opener != FUNCTION and not (yield from cursor.accept(FUNCTION)):
        return False
    name = yield from cursor.run(NAME)
    if name not in answer.tools or not (yield from cursor.accept(">")):
        return False
    cursor.take()
    answer.start_call(name)
    answer.add_arguments("{")
    if (yield from _parameters(answer, answer.tools[name])):
        answer.add_arguments("}")
    else:
        yield from answer.add_rest_of_call(END_CALL, CALL)
    answer.end_call()
    return True


def _parameters(answer: Answer, tool: Tool) -> Step[bool]:
    cursor, root = answer.cursor, {**(tool.parameters or {}), "type": "object"}
    objects = [_members(root, each) for each in _branches(root, root)]
    unused, separator = {key for listed, _ in objects for key in listed}, ""
    while (yield from cursor.accept(_PARAMETER)):
        odd_keys = sorted((f"{x}>" for x in unused if not _KEY.fullmatch(x)), reverse=True)
        if not (key := (yield from cursor.accept_any(*odd_keys))[:-1]):
            key = yield from cursor.run(_KEY)
            if not (yield from cursor.accept(">")):
                return False
        cursor.at += (yield from cursor.peek()) == "\n"
        cursor.take()
        answer.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        separator = ", "
        unused.discard(key)
        schemas = [listed[key] for listed, _ in objects if key in listed]
        options = _branches(root, {"anyOf": schemas or [others for _, others in objects]})
        if not (yield from _value(answer, options, None if answer.spec.holds(tool) else unused)):
            return False
    if ending := (yield from cursor.accept_any(END_FUNCTION, END_CALL)):
        cursor.at = cursor.at if ending == END_FUNCTION else 0
        cursor.take()
    return bool(ending)


def _branches(root: Schema, schema: Any) -> list[Schema]:
    try:
        return Branches(root, _STEPS, lambda _: None).of(schema)
    except InvalidRequest:  # A schema that is not enforced may refer to itself in a circle.
        return []


def _members(root: Schema, branch: Schema) -> tuple[dict[str, Any], Any]:
    listed, _, others = Branches(root, _STEPS, lambda _: None).members(branch)
    return listed, others


def _value(answer: Answer, options: list[Schema], unused: Collection[str] | None) -> Step[bool]:
    """`options` are the schema's branches. A string streams, and any other value comes whole."""
    cursor = answer.cursor
    kinds = {each["type"] for each in options} or {"string", *_STARTS}
    first = yield from cursor.peek()
    if "string" in kinds and not any(first in _STARTS[kind] for kind in kinds - {"string"}):
        answer.add_arguments('"')
        is_whole = yield from _up_to_end(cursor, answer.add_to_string, unused, lambda: False)
        answer.add_arguments('"' * is_whole)
        return is_whole
    parts: list[str] = []

    def is_in_json() -> bool:
        return first in "[{" and not is_json("".join(parts))

    is_whole = yield from _up_to_end(cursor, parts.append, unused, is_in_json)
    text = "".join(parts)
    answer.add_arguments(_typed(text, kinds, options) if is_whole else text)
    return is_whole


def _up_to_end(
    cursor: Cursor, sink: Sink, unused: Collection[str] | None, is_in_json: Callable[[], bool]
) -> Step[bool]:
    """The closing tag ends a value only before another tag of the call, and is otherwise text.

    Without a grammar the model may forget it. `unused` then has the keys that could come next.
    """
    ends = [f"\n{_END}", _END]
    if unused is not None:
        ends += [f"\n{_PARAMETER}", f"\n{END_FUNCTION}"]
    while (yield from cursor.stream_until(sink, *ends, keeps_space=True)):
        end = next(each for each in ends if cursor.text.startswith(each))
        cursor.at = len(end)
        if end.endswith(_END):
            follows = yield from cursor.accept_any(_PARAMETER, END_FUNCTION, END_CALL)
            if unused is None and not cursor.text.startswith(f"{end}\n{follows}"):
                follows = ""  # The grammar allows any other spacing within a string.
            rest = cursor.text[len(end) :].lstrip()
            is_cut = any(x != rest and x.startswith(rest) for x in (_PARAMETER, END_FUNCTION))
            is_end = bool(follows or is_cut) and (end != _END or not is_in_json())
        elif end.endswith(_PARAMETER):
            is_end = (yield from cursor.run(_KEY)) in (unused or ())
        else:
            is_end = yield from cursor.accept(END_CALL)
        cursor.at = len(end) if end.endswith(_END) or not is_end else 0
        if is_end:
            cursor.take()
            return True
        sink(cursor.take())
    return False


def _typed(text: str, kinds: Collection[str], options: list[Schema]) -> str:
    """The value as JSON. One that fits none of the types is left for the client to refuse."""
    as_json = as_scalar(text) or text.strip()
    is_listed = any(text in each.get("enum", ()) for each in options)
    if not is_listed and is_json(as_json):
        found = types_of(msgspec.json.decode(as_json))
        if "string" not in kinds or not (found - {"string"}).isdisjoint(kinds):
            return as_json
    return json.dumps(text, ensure_ascii=False)


def arguments(rules: Rules, schema: Branches) -> str:
    objects = schema.of(schema.root)
    if not objects:
        raise unenforceable("no text can match it")
    free = rules.text_through(_END + _NEXT)
    ways = " | ".join(_object(rules, schema, each, free) for each in objects)
    return rules.rule(f"{literal(_NEXT)} ({ways})")


def calls(
    rules: Rules, spec: OutputSpec, call_format: ToolCallFormat, arguments: Mapping[str, str]
) -> str:
    each = " | ".join(f"{literal(f'{name}>')} {rule}" for name, rule in arguments.items())
    call, function = rules.rule(f"({each}) {GAP} {rules.marker(END_CALL)}"), literal(FUNCTION)
    first = call if call_format.opener == FUNCTION else f"{GAP} {function} {call}"
    more = f"({GAP} {rules.marker(CALL)} {GAP} {function} {call})*"
    return f"{first} {more}" if spec.parallel else first


def _object(rules: Rules, schema: Branches, branch: Schema, free: str) -> str:
    if "enum" in branch:
        schema.lose("enum")
    listed, required, others = schema.members(branch)
    tags = {key: literal(f"{_PARAMETER[1:]}{key}>\n") for key in listed}
    members = {
        key: f"{tags[key]} {value}"
        for key in listed
        if (value := _value_rule(rules, schema, listed[key], free))
    }
    if required - members.keys():
        raise unenforceable("no text can match it")
    if other := _value_rule(rules, schema, others, free):
        unlisted = "".join(f" & ~{tag}" for tag in tags.values())
        any_tag = rf"/{_PARAMETER[1:]}[^<>\n]+>\n/"
        other = f"{rules.terminal(any_tag + unlisted)} {other}"
    needed = [member for key, member in members.items() if key in required]
    optional = [member for key, member in members.items() if key not in required]
    return rules.in_any_order(needed, optional, other, "", literal(END_FUNCTION[1:]))


def _value_rule(rules: Rules, schema: Branches, value: Any, free: str) -> str:
    """A value with its closing tag. Empty if no value fits."""
    options, end = schema.of(value), literal(f"\n{_END}{_NEXT}")
    if {"type": "string"} in options and all(len(each) == 1 for each in options):
        return free
    kinds = {each["type"] for each in options}
    # A string must not be read as a value of another type, which the schema might not allow.
    unlike = [f"({_WORDS[x]})\\s*" for x in _WORDS if types_of(x) <= kinds]
    unlike += [f"[{re.escape(_STARTS[x])}]{ANY}" for x in sorted(kinds - {"string", *_CONSTANTS})]
    ways, in_json = [], []
    for each in options:
        if each["type"] == "string":
            text = raw_string(each, schema.lose) + rules.lacking(_END)
            text += f" & ~/{'|'.join(unlike)}/" if unlike and "enum" not in each else ""
            ways.append(rules.terminal(f"({text}) {end}"))
        elif each["type"] in _CONSTANTS:
            words = "|".join(_WORDS[x] for x in each.get("enum", _CONSTANTS[each["type"]]))
            ways.append(rules.terminal(f"/{words}/ {end}"))
        else:
            in_json.append(each)
    if in_json:
        ways.append(f"{rules.rule(json_expression(schema.whole({'anyOf': in_json})))} {end}")
    return rules.rule(" | ".join(ways)) if ways else ""


def spell(call_format: ToolCallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    def body(given: Any) -> str:
        if not isinstance(given, dict):  # The model's own call was broken.
            return f"{given}\n"
        return "".join(f"{_PARAMETER}{key}>\n{text(x)}\n{_END}\n" for key, x in given.items())

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    written = (f"{FUNCTION}{x['name']}>\n{body(x['arguments'])}{END_FUNCTION}" for x in functions)
    return "\n".join(f"{CALL}\n{call}\n{END_CALL}" for call in written)
