"""The grammar of a chat's whole output: reasoning, and then tool calls or content."""

import json
import re
from collections.abc import Mapping

from slipstream_server.text.grammars.lark import (
    grammar_of,
    json_expression,
    may_have_keys,
    unenforceable,
)
from slipstream_server.text.tools.output_parser import CALL_KEYS
from slipstream_server.text.tools.output_spec import (
    ARGS,
    BEGIN_ONE,
    CALL_ID,
    END_ONE,
    SEPARATOR,
    OutputSpec,
    ToolCallFormat,
)
from slipstream_server.text.tools.types import Tool

_ANY = "(?s:.*)"
_GAP = r"/[ \n]/?"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def chat_grammar(spec: OutputSpec, special_ids: Mapping[str, int]) -> str | None:
    """`special_ids` has the markers that are special tokens. None allows any output."""
    limits_calls = spec.must_call or not spec.parallel or any(t.strict for t in spec.tools)
    if not (spec.constraint or (spec.tools and limits_calls)):
        return None
    return _Builder(spec, special_ids).grammar()


class _Builder:
    """llguidance's lexer takes the longest match and never goes back, unless a rule is lazy."""

    def __init__(self, spec: OutputSpec, special_ids: Mapping[str, int]) -> None:
        self._spec = spec
        self._special_ids = special_ids
        self._rules: list[str] = []

    def grammar(self) -> str:
        start = self._rule(self._after_reasoning())
        if self._spec.reasoning != "never":
            tag, closing = self._spec.reasoning_tags
            opening, reasoning = self._marker(tag), rf"{self._text_through(closing)} /\n\n?/?"
            if self._spec.reasoning == "optional":
                if tag not in self._special_ids:
                    # Without a lazy rule, free text would be the longer match.
                    opening = self._rule(opening, "[lazy]")
                reasoning = f"({opening} {reasoning})?"
            elif tag in self._special_ids:  # Free text has no special tokens.
                reasoning = f"{opening}? {reasoning}"
            start = f"{reasoning} {start}"
        return grammar_of(start, *self._rules)

    def _after_reasoning(self) -> str:
        spec, openers = self._spec, self._spec.call_format.openers
        if not spec.tools:
            return spec.constraint or ""
        arguments = {tool.name: self._arguments(tool) for tool in spec.tools}
        calls = {x.opener: self._rule(self._calls(x, arguments)) for x in spec.call_format.accepted}
        only_calls = " | ".join(f"{self._marker(opener)} {rest}" for opener, rest in calls.items())
        if spec.must_call:
            return only_calls
        if spec.constraint:
            if not openers and any(tool.strict for tool in spec.tools):
                _refuse_schema_like_a_call(spec.constraint)
            return f"{only_calls} | {self._rule(spec.constraint)}"
        if openers:
            after_text = (f"{self._text_through(x, *openers)} {calls[x]}" for x in openers)
            return " | ".join([*after_text, self._text_without(*openers)])
        like_a_call = rf'\s*\{{\s*"({"|".join(CALL_KEYS)})"{_ANY}'
        return f"{only_calls} | {self._text_unlike(like_a_call)}"

    def _arguments(self, tool: Tool) -> str:
        schema = tool.parameters or _NO_ARGUMENTS
        if schema.get("properties") == {} and schema.keys() <= {"properties", "required", "type"}:
            schema = {**schema, **_NO_ARGUMENTS}
        enforced = schema if tool.strict or self._spec.must_call else {}
        return self._rule(json_expression({**enforced, "type": "object"}))

    def _calls(self, call_format: ToolCallFormat, arguments: Mapping[str, str]) -> str:
        """What follows the first opening marker. `arguments` has a rule for each tool's name."""
        opener, closer = map(self._marker, (call_format.opener, call_format.closer))
        call = self._rule(" | ".join(self._call(call_format, *x) for x in arguments.items()))

        def several(each: str, between: str) -> str:
            return f"{each} ({between} {each})*" if self._spec.parallel else each

        listed = several(call, '"," " "') + ' "]"'
        match call_format:
            case ToolCallFormat.HERMES:
                return several(f"{_GAP} {call} {_GAP} {closer}", f"{_GAP} {opener}")
            case ToolCallFormat.LLAMA:
                return several(call, '";" " "')
            case ToolCallFormat.MISTRAL:
                return several(call, opener)
            case ToolCallFormat.DEEPSEEK:
                begin, separator, end = map(self._marker, (BEGIN_ONE, SEPARATOR, END_ONE))
                fenced = f'{begin} "function" {separator} {call} {_GAP} "```" {end}'
                return f"{several(fenced, _GAP)} {closer}"
            case ToolCallFormat.FUNCTOOLS:
                return listed
            case ToolCallFormat.PHI:
                return f'{_GAP} ("[" {listed} | {call}) {closer}?'
            case _:
                return f'{_GAP} "[" {listed}'

    def _call(self, call_format: ToolCallFormat, name: str, arguments: str) -> str:
        if call_format is ToolCallFormat.DEEPSEEK:
            return _literal(f"{name}\n```json\n") + f" {arguments}"
        if call_format is ToolCallFormat.MISTRAL:
            own_id = f"({self._marker(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
            # Only the models that were taught to write an id have a token for it.
            own_id = own_id if CALL_ID in self._special_ids else ""
            return f"{_literal(name)} {own_id} {self._marker(ARGS)} {arguments}"
        key = "parameters" if call_format is ToolCallFormat.LLAMA else "arguments"
        head = ["{", '"name"', ":", " ", f'"{name}"', ",", " ", f'"{key}"', ":", " "]
        # A call without a marker starts as content may, and the lexer must keep both possible. So
        # split it into JSON's lexemes if the content is JSON, and otherwise make it one lexeme.
        start = " ".join(map(_literal, head))
        if not self._spec.constraint:
            breaks = r"/\n\n?/?" if call_format is ToolCallFormat.LLAMA else ""
            start = self._terminal(f"{breaks} {start}")
        elif call_format is ToolCallFormat.LLAMA:
            # JSON content that starts with "name" too takes this space as its own whitespace.
            start = start.replace('":" " "', '":" " "?', 1)
        own_id = r'/, "id": "[a-zA-Z0-9]{9}"/?' * (call_format is ToolCallFormat.MISTRAL_LIST)
        return f'{start} {arguments} {own_id} "}}"'

    def _text_through(self, marker: str, *others: str) -> str:
        """Text that ends with the marker, and has none of the others before it."""
        if marker in self._special_ids:
            return f"{self._text_without(marker, *others)} {self._marker(marker)}"
        before = self._text_without(*others) if {*others} - {marker} else f"/{_ANY}/"
        return self._rule(f"{before} {_literal(marker)}", "[lazy]")

    def _text_without(self, *markers: str) -> str:
        # The parser cannot tell a special token from the same letters written in plain tokens.
        any_of = "|".join(map(re.escape, markers)).replace("/", r"\/")
        return self._text_unlike(f"{_ANY}({any_of}){_ANY}")

    def _text_unlike(self, pattern: str) -> str:
        return self._terminal(f"/(?s:.+)/ & ~/{pattern}/") + "?"

    def _terminal(self, expression: str) -> str:
        name = f"PART_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def _marker(self, marker: str) -> str:
        if marker in self._special_ids:
            return f"<[{self._special_ids[marker]}]>"
        return marker and _literal(marker)

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"part_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name


def _refuse_schema_like_a_call(constraint: str) -> None:
    """Without a marker, structured output could parse as a call that breaks its tool's schema."""
    if any(may_have_keys(constraint, "name", key) for key in ("arguments", "parameters")):
        raise unenforceable(
            "this model writes a call as bare JSON, and the schema allows such an object, so "
            "strict tools cannot be held to their schemas. Give a schema that lists other keys"
        )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
