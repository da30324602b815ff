"""Finds the keywords that keep a JSON schema from compiling, by trying each part of it alone."""

import functools
import json
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Schema = dict[str, Any]
ErrorOf = Callable[[str], str | None]  # Compiles a schema's JSON text.

# The keywords whose values are schemas by name, and those that hold one schema or a list of them.
SCHEMAS_BY_NAME = ("$defs", "definitions", "dependentSchemas", "patternProperties", "properties")
SCHEMAS = (
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if"),
    *("items", "not", "oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems"),
    "unevaluatedProperties",
)
# Without the first of a pair, the second would forbid what the schema allows.
_DEPENDENT = {
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
    "properties": "additionalProperties",
}


class Fault(NamedTuple):
    place: str  # Such as properties.tags.uniqueItems.
    keyword: str
    reason: str


def subschemas(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The schema and those inside it, each with its place. The caller may change each in turn."""
    stack: list[tuple[str, Any]] = [("", schema)]
    while stack:
        place, each = stack.pop()
        if isinstance(each, list):
            stack += ((f"{place}{index}.", item) for index, item in enumerate(each))
        elif isinstance(each, dict):
            yield place, each
            for key, value in each.items():
                if key in SCHEMAS:
                    stack.append((f"{place}{key}.", value))
                elif key in SCHEMAS_BY_NAME and isinstance(value, dict):
                    stack += ((f"{place}{key}.{name!s:.64}.", x) for name, x in value.items())


def drop_faults(schema: Schema, error_of: ErrorOf) -> list[Fault]:
    """Changes the schema, which then allows all that it did, and perhaps more."""
    error_of, faults = functools.cache(error_of), []
    for place, each in subschemas(schema):
        found = list(_faulty_keywords(_without_subschemas(each), error_of))
        if "$ref" in each and resolve(each["$ref"], schema) is None:
            found.append(("$ref", error_of(json.dumps({"$ref": each["$ref"]})) or ""))
        for keyword, reason in found:
            faults.append(Fault(place + keyword, keyword, reason))
            dropped = each.pop(keyword, None)
            each.pop(_DEPENDENT.get(keyword, keyword), None)
            if keyword == "oneOf" and isinstance(dropped, list) and dropped:
                each.setdefault("anyOf", dropped)
    return faults


def with_place(error: str, faults: Iterable[Fault]) -> str:
    """llguidance says what is wrong, and not where. A fault that it never reached is no cause."""
    places = (x.place for x in faults if x.reason == error or f'"{x.keyword}"' in error)
    return f"at {place}: {error}" if (place := next(places, None)) else error


def _without_subschemas(schema: Schema) -> Schema:
    def emptied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(emptied, value))
        return True if isinstance(value, dict) else value

    own = {key: value for key, value in schema.items() if key not in ("$ref", "description")}
    for key, value in own.items():
        if key in SCHEMAS:
            own[key] = emptied(value)
        elif key in SCHEMAS_BY_NAME and isinstance(value, dict):
            own[key] = {name: emptied(each) for name, each in value.items()}
    return own


def _faulty_keywords(own: Schema, error_of: ErrorOf) -> Iterator[tuple[str, str]]:
    if error_of(json.dumps(own)):
        kept: Schema = {}
        for keyword in sorted(own, key=lambda key: key != "type"):  # The type matters most.
            if reason := error_of(json.dumps(kept | {keyword: own[keyword]})):
                yield keyword, reason
            else:
                kept[keyword] = own[keyword]


def resolve(reference: Any, schema: Schema) -> Schema | bool | None:
    """The part of the schema that a JSON pointer names, if it names one."""
    start, *steps = urllib.parse.unquote(str(reference)).split("/")
    target: Any = schema
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if start == "#" and isinstance(target, dict | bool) else None
