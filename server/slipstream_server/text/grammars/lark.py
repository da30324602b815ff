"""Grammars for structured output, in the Lark dialect that llguidance compiles.

An expression can be nested in a larger one, which is how a chat adds reasoning and tool calls.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import llguidance

from slipstream_server.errors import InvalidRequest

_JSON = "%json "
# Allow one space, or one line break and an indent, so that a model cannot pad JSON for ever.
_JSON_STYLE = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}
# With one of these, an object may need keys beyond its `properties`.
_OPENING_KEYWORDS = frozenset(
    [
        "$ref",
        "additionalProperties",
        "allOf",
        "anyOf",
        "const",
        "enum",
        "minProperties",
        "oneOf",
        "patternProperties",
    ]
)
_MAX_PROPERTIES = 5000  # OpenAI's limit. The time to compile grows quadratically.
# llguidance follows references by recursion, and a few thousand levels overflow a thread's stack.
_MAX_REFERENCE_DEPTH = 1500
CHECKING_STACK_BYTES = 8 * 2**20  # A replica compiles with twice as much.
MAX_NESTING = 120  # llguidance's JSON parser stops at 128.
# llguidance's limits, in a client's terms.
_REASONS = {
    "Current row has": "too many keys or alternatives are possible at one place",
    "lexer error": "a pattern is too complex; avoid counted repeats inside others",
    "coerce_one_of": "the options of a oneOf may overlap; use anyOf",
    "NoExtension": "no text can match it",
}
UNENFORCEABLE = "the structured output cannot be enforced: "


def json_expression(schema: Mapping[str, Any]) -> str:
    _check_size(schema)
    return _JSON + json.dumps(closed(schema) | {"x-guidance": _JSON_STYLE})


def closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """If a record allowed additional properties, a small model could invent keys without end."""
    return {**schema, "additionalProperties": False} if _is_plain_record(schema) else {**schema}


def may_have_keys(expression: str, *keys: str) -> bool:
    """Whether the expression is a JSON schema that may allow an object with all these keys."""
    if not expression.startswith(_JSON):
        return False
    schema = json.loads(expression.removeprefix(_JSON))
    if isinstance(kind := schema.get("type"), str) and kind != "object":
        return False
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    listed = schema.get("properties")
    return not is_closed or (isinstance(listed, dict) and all(key in listed for key in keys))


def _is_plain_record(schema: Mapping[str, Any]) -> bool:
    """Whether the schema lists its keys, and nothing in it could require other keys."""
    keys, required = schema.get("properties"), schema.get("required", [])
    if not (keys and isinstance(keys, dict) and isinstance(required, list)):
        return False
    return _OPENING_KEYWORDS.isdisjoint(schema) and all(str(key) in keys for key in required)


def _check_size(schema: Mapping[str, Any]) -> None:
    objects = list(_objects_in(schema))
    keys = (each.get("properties") for each, _ in objects)
    if sum(len(each) for each in keys if isinstance(each, dict)) > _MAX_PROPERTIES:
        raise unenforceable(f"the schema has more than {_MAX_PROPERTIES} properties")
    # A chain of references visits each target once, so equal ones count once. With several $id
    # bases, however, equal references can name different targets.
    depths = [(str(each["$ref"]), depth) for each, depth in objects if "$ref" in each]
    if sum("$id" in each for each, _ in objects) < 2:
        depths = list(dict(depths).items())
    if sum(depth for _, depth in depths) > _MAX_REFERENCE_DEPTH:
        raise unenforceable("the schema refers to too many definitions")


def _objects_in(schema: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], int]]:
    """Every object in the schema with its depth, the deepest last."""
    level: list[Any] = [schema]
    for depth in range(1, MAX_NESTING):
        objects = [each for each in level if isinstance(each, Mapping)]
        yield from ((each, depth) for each in objects)
        holders = [*(x.values() for x in objects), *(x for x in level if isinstance(x, list))]
        if not (level := [child for holder in holders for child in holder]):
            return
    raise unenforceable(f"the schema is nested more than {MAX_NESTING} deep")


def regex_expression(pattern: str) -> str:
    """The whole output must match. As in JSON Schema, \\d and \\w are ASCII."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise unenforceable("the regex ends with a lone backslash")
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def choice_expression(choices: Sequence[str]) -> str:
    """Builds one regex, since llguidance's parser holds no more than 2,000 alternatives."""
    escaped = (re.sub(r"\W", lambda x: rf"\x{{{ord(x[0]):x}}}", choice) for choice in choices)
    return f"/({'|'.join(escaped)})/"


def grammar_of(start: str, *rules: str) -> str:
    """`start` is the output's expression, and `rules` are the lines that define its names."""
    # The replica has no tokenizer to spell fixed text with, so the model chooses the tokens.
    return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *rules, ""])


def schemas_of(grammar: str) -> list[dict[str, Any]]:
    """The JSON schemas that are whole rules of a grammar."""
    found = re.findall(rf"^\w+: {_JSON}(.*)", grammar, re.MULTILINE)
    return [json.JSONDecoder().raw_decode(text)[0] for text in found]


def in_plain_words(reason: str) -> str:
    return next((ours for theirs, ours in _REASONS.items() if theirs in reason), reason[:800])


def unenforceable(reason: str, param: str | None = None) -> InvalidRequest:
    message = UNENFORCEABLE + in_plain_words(reason)
    return InvalidRequest(message, param=param, code="invalid_format")
