"""Refuses a structured output's schema that does not say what its author meant.

JSON Schema ignores a keyword that it does not know, so a misspelt one would enforce nothing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from slipstream_server.service.unknown_keys import check_keys, use_instead

_SCHEMAS_BY_NAME = ("$defs", "definitions", "dependentSchemas", "patternProperties", "properties")
_SCHEMAS = (
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if"),
    *("items", "not", "oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems"),
    "unevaluatedProperties",
)
_RULES = frozenset(
    (
        *(*_SCHEMAS_BY_NAME, *_SCHEMAS, "$dynamicRef", "$ref", "const", "dependencies"),
        *("dependentRequired", "enum", "exclusiveMaximum", "exclusiveMinimum", "format"),
        *("maxContains", "maxItems", "maxLength", "maxProperties", "maximum", "minContains"),
        *("minItems", "minLength", "minProperties", "minimum", "multipleOf", "pattern"),
        *("required", "type", "uniqueItems"),
    )
)
_ANNOTATIONS = (
    *("$anchor", "$comment", "$id", "$schema", "default", "deprecated", "description"),
    *("examples", "readOnly", "title", "writeOnly"),
)
_UNSUPPORTED = {
    **dict.fromkeys(("choice", "choices"), use_instead("enum")),
    **dict.fromkeys(("fields", "property", "propertys", "props"), use_instead("properties")),
    **dict.fromkeys(("ge", "min"), use_instead("minimum")),
    **dict.fromkeys(("le", "max"), use_instead("maximum")),
    "gt": use_instead("exclusiveMinimum"),
    "lt": use_instead("exclusiveMaximum"),
    "regex": use_instead("pattern"),
}


def check_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    if _RULES.isdisjoint(schema) and (others := [x for x in schema if x not in _ANNOTATIONS]):
        raise ValueError(
            f"is no JSON schema: it has the key {others[0]!r}, and no keyword such as type. "
            "If a name and a schema are wrapped in it, give only the schema"
        )
    for each in _schemas_in(schema):
        if not _RULES.issuperset(each):
            rest = {key: x for key, x in each.items() if key not in _ANNOTATIONS and x is not None}
            check_keys(rest, _RULES, _UNSUPPORTED)
    return schema


def _schemas_in(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    stack: list[Any] = [schema]
    while stack:
        if isinstance(each := stack.pop(), list):
            stack += each
        elif isinstance(each, Mapping):
            yield each
            for key, value in each.items():
                if key in _SCHEMAS:
                    stack.append(value)
                elif key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
                    stack += value.values()
