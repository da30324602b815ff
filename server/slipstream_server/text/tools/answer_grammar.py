"""The grammar of a whole chat answer: thinking, and then calls or content."""

import json
import re
from collections.abc import Mapping

from slipstream_server.text.grammars.lark import (
    grammar_of,
    json_expression,
    may_have_keys,
    unenforceable,
)
from slipstream_server.text.tools.answer_reader import CALL_KEYS
from slipstream_server.text.tools.answer_shape import (
    ARGS,
    CALL_ID,
    END_CALL,
    END_THINK,
    THINK,
    AnswerShape,
    CallFormat,
)
from slipstream_server.text.tools.types import Tool

_ANY = "(?s:.*)"
_GAP = r"/[ \n]/?"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def answer_grammar(shape: AnswerShape, special_ids: Mapping[str, int]) -> str | None:
    """`special_ids` has the markers that are special tokens. None if any answer will do."""
    limits_calls = shape.must_call or not shape.parallel or any(t.strict for t in shape.tools)
    if not (shape.constraint or (shape.tools and limits_calls)):
        return None
    return _Builder(shape, special_ids).grammar()


class _Builder:
    """llguidance's lexer takes the longest match and never goes back, unless a rule is lazy."""

    def __init__(self, shape: AnswerShape, special_ids: Mapping[str, int]) -> None:
        self._shape = shape
        self._special_ids = special_ids
        self._rules: list[str] = []

    def grammar(self) -> str:
        start = self._rule(self._answer())
        if self._shape.thinking != "never":
            thought = rf"{self._text_through(END_THINK)} /\n\n?/?"
            if self._shape.thinking == "optional":
                opening = self._marker(THINK)
                if THINK not in self._special_ids:
                    opening = self._rule(opening, "[lazy]")  # Or free text would run over it.
                thought = f"({opening} {thought})?"
            start = f"{thought} {start}"
        return grammar_of(start, *self._rules)

    def _answer(self) -> str:
        shape, opener = self._shape, self._shape.call_format.opener
        if not shape.tools:
            return shape.constraint or ""
        calls = self._rule(self._calls())
        if shape.must_call:
            return f"{self._marker(opener)} {calls}"
        if shape.constraint:
            if not opener and any(tool.strict for tool in shape.tools):
                _refuse_a_format_like_a_call(shape.constraint)
            return f"{self._marker(opener)} {calls} | {self._rule(shape.constraint)}"
        if opener:
            return f"{self._text_through(opener)} {calls} | {self._text_without(opener)}"
        like_a_call = rf'\s*\{{\s*"({"|".join(CALL_KEYS)})"{_ANY}'
        return f"{calls} | {self._text_unlike(like_a_call)}"

    def _calls(self) -> str:
        """What follows the first opening marker."""
        call_format, opener = self._shape.call_format, self._marker(self._shape.call_format.opener)
        call = self._rule(" | ".join(map(self._call, self._shape.tools)))
        before, between, after = "", opener, ""
        if call_format is CallFormat.HERMES:
            call, between = f"{_GAP} {call} {_GAP} {self._marker(END_CALL)}", f"{_GAP} {opener}"
        elif call_format is CallFormat.LLAMA:
            between = '";" " "'
        elif call_format is CallFormat.MISTRAL_LIST:
            before, between, after = f'{_GAP} "["', '"," " "', '"]"'
        more = f"({between} {call})*" if self._shape.parallel else ""
        return f"{before} {call} {more} {after}"

    def _call(self, tool: Tool) -> str:
        shape, schema = self._shape, tool.parameters or _NO_ARGUMENTS
        if schema.get("properties") == {} and schema.keys() <= {"properties", "required", "type"}:
            schema = {**schema, **_NO_ARGUMENTS}
        held = schema if tool.strict or shape.must_call else {}
        arguments = self._rule(json_expression({**held, "type": "object"}))
        if shape.call_format is CallFormat.MISTRAL:
            own_id = f"({self._marker(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
            # Only the models that were taught to write an id have a token for it.
            own_id = own_id if CALL_ID in self._special_ids else ""
            return f"{_literal(tool.name)} {own_id} {self._marker(ARGS)} {arguments}"
        key = "parameters" if shape.call_format is CallFormat.LLAMA else "arguments"
        head = ["{", '"name"', ":", " ", f'"{tool.name}"', ",", " ", f'"{key}"', ":", " "]
        # A bare call starts as other answers may. It stays in the race with a JSON answer by
        # being cut where JSON is cut, and with free text by not being cut at all.
        start = " ".join(map(_literal, head))
        if not shape.constraint:
            breaks = r"/\n\n?/?" if shape.call_format is CallFormat.LLAMA else ""
            start = self._terminal(f"{breaks} {start}")
        elif shape.call_format is CallFormat.LLAMA:
            # A JSON answer that starts with "name" too takes this space as its own whitespace.
            start = start.replace('":" " "', '":" " "?', 1)
        own_id = r'/, "id": "[a-zA-Z0-9]{9}"/?' * (shape.call_format is CallFormat.MISTRAL_LIST)
        return f'{start} {arguments} {own_id} "}}"'

    def _text_through(self, marker: str) -> str:
        if marker in self._special_ids:
            return f"{self._text_without(marker)} {self._marker(marker)}"
        return self._rule(f"/{_ANY}/ {_literal(marker)}", "[lazy]")

    def _text_without(self, marker: str) -> str:
        # The reader could not tell a special token from the same letters in plain ones.
        return self._text_unlike(_ANY + re.escape(marker).replace("/", r"\/") + _ANY)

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


def _refuse_a_format_like_a_call(constraint: str) -> None:
    """Without a marker, an answer in the format could be read as a call that no schema held."""
    if any(may_have_keys(constraint, "name", key) for key in ("arguments", "parameters")):
        raise unenforceable(
            "this model writes a call as bare JSON, and the format allows such an object, so "
            "strict tools cannot be held to their schemas. Give a schema that lists other keys"
        )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
