"""Gemma 4's calls: `<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,true]}<tool_call|>`.

Keys are bare, and a string stands between two quote tokens with no escapes.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from slipstream_server.text.grammars.lark import json_expression, unenforceable
from slipstream_server.text.grammars.raw_strings import raw_string
from slipstream_server.text.grammars.rules import GAP, Rules, literal
from slipstream_server.text.grammars.schema_branches import Branches
from slipstream_server.text.grammars.schema_faults import Schema
from slipstream_server.text.tools.answer import Answer
from slipstream_server.text.tools.cursor import SPACE, Step
from slipstream_server.text.tools.output_spec import (
    END_GEMMA_CALL,
    GEMMA_CALL,
    QUOTE,
    OutputSpec,
    ToolCallFormat,
)
from slipstream_server.text.tools.types import NAME, as_scalar

_UP_TO_COLON = re.compile(r"[^:{}]*")
_NO_KEY = re.compile(r"""=["']|<\||\|>""")  # Signs that a run has gone on past a key.
_BARE = re.compile(r"""[^,{}\[\]<"]*""")
_SAFE_KEY = r"""[^\s:,{}\[\]<>|"=]([^\n:,{}\[\]<>|"=]*[^\s:,{}\[\]<>|"=])?"""
_CLOSERS = {"{": "}", "[": "]"}


def read(answer: Answer, call_format: ToolCallFormat) -> Step[bool]:
    cursor = answer.cursor
    yield from cursor.accept_any("call:", ":")
    yield from cursor.run(SPACE)
    name = yield from cursor.run(NAME)
    if name not in answer.tools or not (yield from cursor.accept("{")):
        return False
    cursor.take()
    answer.start_call(name)
    answer.add_arguments("{")
    if not (yield from _members(answer)):
        yield from answer.add_rest_of_call(END_GEMMA_CALL, GEMMA_CALL)
    answer.end_call()
    return True


def _members(answer: Answer) -> Step[bool]:
    """Turns them into JSON as they come. A list holds the open brackets, which may be very many."""
    cursor, closers, is_first = answer.cursor, ["}"], True
    while closers:
        if (yield from cursor.accept(closers[-1])) or (yield from cursor.accept(",", closers[-1])):
            cursor.take()
            answer.add_arguments(closers.pop())
            is_first = False
            continue
        if not (is_first or (yield from cursor.accept(","))):
            return False
        cursor.take()
        answer.add_arguments("" if is_first else ", ")
        if closers[-1] == "}" and not (yield from _key(answer)):
            return False
        if is_first := bool(opener := (yield from cursor.accept_any(*_CLOSERS))):
            cursor.take()
            answer.add_arguments(opener)
            closers.append(_CLOSERS[opener])
        elif not ((yield from _string(answer)) or (yield from _bare_value(answer))):
            return False
    return True


def _key(answer: Answer) -> Step[bool]:
    cursor = answer.cursor
    if (yield from _string(answer)):
        key = ""
    elif _NO_KEY.search(key := (yield from cursor.run(_UP_TO_COLON))):
        return False
    else:
        # A key may have colons itself, as `xml:lang` has. The value then follows the last.
        end = cursor.at
        more, _, rest = (yield from cursor.run(_BARE)).rpartition(":")
        is_value = not rest.strip() or as_scalar(rest)
        key, cursor.at = (key + more, end + len(more)) if is_value else (key, end)
        key = json.dumps(key.strip(), ensure_ascii=False)
    if not (yield from cursor.accept(":")):
        return False
    cursor.take()
    answer.add_arguments(f"{key}: ")
    return True


def _string(answer: Answer) -> Step[bool]:
    """Also reads a string in JSON's quotes, which the model slips into."""
    cursor = answer.cursor
    if not (quote := (yield from cursor.accept_any(QUOTE, '"'))):
        return False
    cursor.take()
    answer.add_arguments('"')
    if quote == QUOTE:
        yield from cursor.stream_until(answer.add_to_string, QUOTE, keeps_space=True)
    else:
        while (yield from cursor.stream_until(answer.add_to_string, quote, "\\", keeps_space=True)):
            if not (yield from cursor.accept("\\")):
                break
            cursor.at += len((yield from cursor.peek()))
            answer.add_arguments(cursor.take())
    if (yield from cursor.accept(quote)):
        cursor.take()
        answer.add_arguments('"')
    return True


def _bare_value(answer: Answer) -> Step[bool]:
    """A number or a constant, or a string whose quotes the model has left out."""
    cursor = answer.cursor
    text = (yield from cursor.run(_BARE)).strip()
    if not text or text[0] == "'" or (yield from cursor.peek()) not in (",", "}", "]"):
        return False
    cursor.take()
    answer.add_arguments(as_scalar(text) or json.dumps(text, ensure_ascii=False))
    return True


def arguments(rules: Rules, schema: Branches) -> str:
    return _Values(rules, schema).rule()


def calls(
    rules: Rules, spec: OutputSpec, call_format: ToolCallFormat, arguments: Mapping[str, str]
) -> str:
    each = " | ".join(f"{literal(f'call:{name}')} {rule}" for name, rule in arguments.items())
    call = rules.rule(f"({each}) {rules.marker(END_GEMMA_CALL)}")
    return f"{call} ({GAP} {rules.marker(GEMMA_CALL)} {call})*" if spec.parallel else call


class _Values:
    """The rules of one tool's schema. Equal parts share a rule, which is how a recursion ends."""

    def __init__(self, rules: Rules, schema: Branches) -> None:
        self._rules, self._schema = rules, schema
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, list[Schema]]] = []

    def rule(self) -> str:
        if not (root := self._name(self._schema.root)):
            raise unenforceable("no text can match it")
        while self._undefined:
            name, branches = self._undefined.pop()
            self._rules.define(name, " | ".join(map(self._branch, branches)))
        return root

    def _name(self, schema: Any) -> str:
        """Empty if no value fits."""
        if (key := json.dumps(schema)) not in self._names:
            branches = self._schema.of(schema)
            self._names[key] = self._rules.reserve() if branches else ""
            self._undefined += [(self._names[key], branches)] * bool(branches)
        return self._names[key]

    def _branch(self, branch: Schema) -> str:
        match branch["type"]:
            case "string":
                return self._string(raw_string(branch, self._schema.lose))
            case "null":
                return '"null" | "None"'  # The template writes the second.
            case "array" | "object" if "enum" in branch:
                for keyword in branch.keys() - {"enum", "type"}:
                    self._schema.lose(keyword)
                return " | ".join(self._name(_exactly(value)) for value in branch["enum"])
            case "array":
                return self._array(branch)
            case "object":
                return self._object(branch)
            case "boolean":
                return " | ".join(f'"{json.dumps(x)}"' for x in branch.get("enum", (True, False)))
            case _:
                return self._rules.rule(json_expression(branch))

    def _string(self, expression: str) -> str:
        rules, quote = self._rules, self._rules.marker(QUOTE)
        text = rules.terminal(expression + rules.lacking(QUOTE))
        quoted = f"{quote} {text} {quote}"
        return quoted if QUOTE in rules.special_ids else rules.terminal(quoted)

    def _object(self, branch: Schema) -> str:
        listed, required, others = self._schema.members(branch)
        members = {
            key: f"{self._key(key)} {value}"
            for key in sorted(listed, key=str.lower)  # As the template shows them.
            if (value := self._name(listed[key]))
        }
        if required - members.keys():
            raise unenforceable("no text can match it")
        if other := self._name(others):
            unlisted = "".join(f" & ~{literal(f'{key}:')}" for key in listed)
            other = f"{self._rules.terminal(f'/{_SAFE_KEY}:/{unlisted}')} {other}"
        needed = [member for key, member in members.items() if key in required]
        optional = [member for key, member in members.items() if key not in required]
        return '"{" ' + self._rules.in_any_order(needed, optional, other, '","', '"}"')

    def _key(self, key: str) -> str:
        if re.fullmatch(_SAFE_KEY, key):
            return literal(f"{key}:")
        return f'{self._string(literal(key))} ":"'

    def _array(self, branch: Schema) -> str:
        first, others = branch.get("prefixItems", []), branch.get("items", True)
        if isinstance(others, list):  # As older drafts write a tuple.
            first, others = others, branch.get("additionalItems", True)
        least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
        *items, rest = map(self._name, [*(first or [others]), others])
        if "" in items:
            items, rest = items[: items.index("")], ""
        items = items if most is None else items[: int(most)]
        more = "" if most is None else int(most) - len(items)
        text = f'("," {rest}){{{max(least - len(items), 0)},{more}}}' if rest and more != 0 else ""
        for index, item in reversed(list(enumerate(items))):
            text = self._rules.rule('"," ' * bool(index) + f"{item} {text}") + "?" * (
                index >= least
            )
        return f'"[" {text} "]"'


def _exactly(value: Any) -> Schema:
    if isinstance(value, list):
        each = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": each, "items": False, "minItems": len(value)}
    listed = {"properties": {key: {"const": x} for key, x in value.items()}, "required": [*value]}
    return {"type": "object", **listed, "additionalProperties": False}


def spell(call_format: ToolCallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    written = (f"call:{each['name']}{_spelled(each['arguments'])}" for each in functions)
    return "".join(f"{GEMMA_CALL}{call}{END_GEMMA_CALL}" for call in written)


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)
