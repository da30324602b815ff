"""Refuses a format's schema that does not say what its author meant.

JSON Schema ignores a keyword that it does not know, so a misspelt one would enforce nothing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from slipstream_server.service.unknown_keys import check_keys, spelling_of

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
_FOREIGN = {
    **dict.fromkeys(("choice", "choices"), spelling_of("enum")),
    **dict.fromkeys(("fields", "property", "propertys", "props"), spelling_of("properties")),
    **dict.fromkeys(("ge", "min"), spelling_of("minimum")),
    **dict.fromkeys(("le", "max"), spelling_of("maximum")),
    "gt": spelling_of("exclusiveMinimum"),
    "lt": spelling_of("exclusiveMaximum"),
    "regex": spelling_of("pattern"),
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
            check_keys(rest, _RULES, _FOREIGN)
    return schema


def _schemas_in(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(each := waiting.pop(), list):
            waiting += each
        elif isinstance(each, Mapping):
            yield each
            for key, value in each.items():
                if key in _SCHEMAS:
                    waiting.append(value)
                elif key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
                    waiting += value.values()
