"""Refuses a structured output's schema that does not say what its author meant.

JSON Schema ignores a keyword that it does not know, so a misspelt one would enforce nothing.
"""

from typing import Any

from slipstream_server.service.unknown_keys import check_keys, use_instead
from slipstream_server.text.grammars.schema_faults import SCHEMAS, SCHEMAS_BY_NAME, subschemas

_RULES = frozenset(
    (
        *(*SCHEMAS_BY_NAME, *SCHEMAS, "$dynamicRef", "$ref", "const", "dependencies"),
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
    for _, each in subschemas(schema):
        if not _RULES.issuperset(each):
            rest = {key: x for key, x in each.items() if key not in _ANNOTATIONS and x is not None}
            check_keys(rest, _RULES, _UNSUPPORTED)
    return schema
