"""Twenty JSON schemas that use different parts of the language."""


def record(required=True, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(properties) if required else []}


def array(items, **bounds):
    return {"type": "array", "items": items, "maxItems": 3} | bounds


TEXT, FLAG = {"type": "string", "maxLength": 12}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 130}),
    record(required=False, a=FLAG, b=DIGIT, c={"type": "null"}),
    record(mood={"enum": ["glad", "süß", "😀", None, 3]}),
    record(kind={"const": 'a "quoted"\nline'}, on=FLAG),
    record(outer=record(inner=record(leaf=DIGIT))),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    record(host={"type": "string", "format": "ipv4"}),
    record(share={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25}),
    record(even={"type": "integer", "multipleOf": 2, "minimum": -50, "maximum": 50}),
    record(maybe={"anyOf": [TEXT, {"type": "null"}]}, either={"type": ["boolean", "null"]}),
    record(**{"ключ": TEXT, "two words": FLAG}),
    array(record(x=DIGIT), minItems=1),
    array(False, prefixItems=[DIGIT, TEXT, FLAG], minItems=3),
    {"type": "string", "minLength": 3, "maxLength": 8},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"allOf": [DIGIT, {"minimum": 4}]},
    {"oneOf": [record(pet={"const": "cat"}, lives=DIGIT), record(pet={"const": "dog"}, good=FLAG)]},
    {"$defs": {"tree": record(kids=array({"$ref": "#/$defs/tree"}))}, "$ref": "#/$defs/tree"},
]
