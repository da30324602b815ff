"""Takes a JSON schema apart, for a model that writes values in a syntax other than JSON.

A branch is a schema of one type, with no reference or combinator at its top. A value fits a schema
if it fits one of the schema's branches. The schema may be any JSON that a client sent.
"""

import copy
import json
from collections.abc import Callable
from typing import Any

from slipstream_server.text.grammars.lark import unenforceable
from slipstream_server.text.grammars.schema_faults import Schema, resolve, subschemas

_BOUNDS = ("exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf")
_KEYWORDS = {
    "string": ("format", "maxLength", "minLength", "pattern"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
    "array": ("additionalItems", "items", "maxItems", "minItems", "prefixItems"),
    "object": (
        *("additionalProperties", "maxProperties", "minProperties", "patternProperties"),
        *("properties", "required"),
    ),
}
_TYPES = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
_MAX_DEPTH = 100  # Of references and combinators with no value between them.


def types_of(value: Any) -> set[str]:
    if isinstance(value, float):
        return {"number", "integer"} if value.is_integer() else {"number"}
    kind = _TYPES.get(type(value), "null")
    return {kind, "number"} if kind == "integer" else {kind}


class Branches:
    def __init__(self, root: Schema, steps: int, lose: Callable[[str], None]) -> None:
        """`lose` hears of each keyword that the branches leave out. References can multiply the
        work without end, so there is a number of `steps` for all of it."""
        self.root, self.lose = root, lose
        self.steps = steps

    def of(self, schema: Any, depth: int = 0) -> list[Schema]:
        self._spend(1 if depth < _MAX_DEPTH else self.steps + 1)
        if not isinstance(schema, dict):
            return [] if schema is False else _own_branches({})
        self._spend(_weight(schema))
        parts = [self.of(each, depth + 1) for each in _listed(schema.get("allOf"))]
        for key in ("anyOf", "oneOf"):
            if options := _listed(schema.get(key)):
                parts.append([x for each in options for x in self.of(each, depth + 1)])
        if "$ref" in schema:
            parts.append(self.of(self._target(schema["$ref"]), depth + 1))
        found = _own_branches(schema)
        for part in parts:
            self._spend(len(found) * len(part) // len(_KEYWORDS))
            found = [both for x in found for y in part if (both := self._both(x, y))]
        return found

    def members(self, branch: Schema) -> tuple[dict[str, Any], set[str], Any]:
        """An object's schemas by key, its required keys, and the schema of any other key."""
        for keyword in ("maxProperties", "minProperties", "patternProperties"):
            if keyword in branch:
                self.lose(keyword)
        others = bool(branch.get("patternProperties")) or branch.get("additionalProperties", True)
        required = list(map(str, _listed(branch.get("required"))))
        listed = _properties(branch)
        return listed | {key: others for key in required if key not in listed}, {*required}, others

    def whole(self, schema: Schema) -> Schema:
        """A part of the root as a schema of its own, with the definitions that it refers to."""
        names: dict[str, str] = {}
        parts = [copy.deepcopy(schema)]
        for part in parts:
            for _, each in subschemas(part):
                self._spend(1)
                if "$ref" in each:
                    if (reference := str(each["$ref"])) not in names:
                        names[reference] = str(len(names))
                        parts.append(copy.deepcopy(self._target(reference)))
                    each["$ref"] = f"#/$defs/{names[reference]}"
        return parts[0] | {"$defs": dict(zip(names.values(), parts[1:], strict=True))}

    def _target(self, reference: Any) -> Any:
        if (target := resolve(reference, self.root)) is None:
            self.lose("$ref")
            return True
        return target

    def _spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise unenforceable("the schema has too many references and alternatives")

    def _both(self, first: Schema, second: Schema) -> Schema | None:
        """The branch of the values that fit both, if there are any."""
        kinds = {first["type"], second["type"]}
        if len(kinds) > 1 and kinds != {"integer", "number"}:
            return None
        self._spend(_weight(first) + _weight(second))
        both = first | second | {"type": min(kinds)}
        for key in first.keys() & second.keys() - {"type", "properties"}:
            pair = one, other = first[key], second[key]
            if key == "enum":
                allowed = set(map(json.dumps, other))
                both[key] = [value for value in one if json.dumps(value) in allowed]
            elif key == "required":
                both[key] = _listed(one) + _listed(other)
            elif one == other:
                continue
            elif key == "additionalProperties" or (key == "items" and list not in map(type, pair)):
                both[key] = {"allOf": [one, other]}
            elif key[:3] in ("min", "max") and {*map(type, pair)} <= {int, float}:
                both[key] = max(pair) if key[:3] == "min" else min(pair)
            else:
                self.lose(key)
        if both["type"] == "object" and len(first) > 1 < len(second):
            sides = [(_properties(x), x.get("additionalProperties", True)) for x in (first, second)]
            both["properties"] = {
                key: {"allOf": [listed.get(key, others) for listed, others in sides]}
                for key in sides[0][0] | sides[1][0]
            }
        if any("items" in x and "prefixItems" in both.keys() - x.keys() for x in (first, second)):
            self.lose("items")  # It would have to hold for the other's first items too.
        return _with_values_of_its_type(both)


def _own_branches(schema: Schema) -> list[Schema]:
    given = schema.get("type")
    named = [given] if isinstance(given, str) else _listed(given)
    kinds = [kind for kind in _KEYWORDS if kind in named] or list(_KEYWORDS)
    values = {"enum": schema["enum"]} if isinstance(schema.get("enum"), list) else {}
    if "const" in schema:
        values = {"enum": [schema["const"]]}
    found = (
        {"type": kind, **{key: schema[key] for key in _KEYWORDS[kind] if key in schema}, **values}
        for kind in kinds
        if not (kind == "integer" and "number" in kinds)
    )
    return list(filter(None, map(_with_values_of_its_type, found)))


def _with_values_of_its_type(branch: Schema) -> Schema | None:
    if "enum" not in branch:
        return branch
    values = [value for value in branch["enum"] if branch["type"] in types_of(value)]
    return branch | {"enum": values} if values else None


def _weight(schema: Schema) -> int:
    """The steps that its long lists count for."""
    lists = (schema.get(key) for key in ("enum", "properties", "required"))
    return sum(len(each) for each in lists if isinstance(each, list | dict)) // 20


def _properties(branch: Schema) -> dict[str, Any]:
    return listed if isinstance(listed := branch.get("properties"), dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
