"""Tools whose schemas cannot be enforced whole, over real sockets."""

import contextlib
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.server.api.openai.test_agent_tools import (  # noqa: F401  (Two are fixtures.)
    in_chat,
    model,
    nothing_logged_yet,
    respond,
)
from tests.server.api.openai.test_tools import CHAT, HI, Model, spelled
from tests.support.schemas import record

# ruff: noqa: F811  (A test takes the imported fixture by its name.)

UNIT = {"enum": ["C", "F"]}
# Each has the keyword that is at fault, and a value that it allows.
FIELDS = [
    ("propertyNames", {"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}),
    ("uniqueItems", {"type": "array", "uniqueItems": True, "contains": {}}, ["a"]),
    ("pattern", {"type": "string", "pattern": r"^(?!\.)\w+$"}, "a"),
    ("format", {"type": "string", "format": "path"}, "/a"),
    ("oneOf", {"oneOf": [{"type": "string"}, {"maxLength": 0}]}, "a"),
    ("type", {"type": "int"}, 1),
    ("$ref", {"$ref": "#/$defs/lost"}, [1]),
    (
        "patternProperties",
        {"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False},
        {"a": 1},
    ),
]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Visit(pydantic.BaseModel):
    tags: set[str]
    notes: pathlib.Path
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def function(name, parameters, **more):
    return {"type": "function", "name": name, "parameters": parameters, **more}


def forced_call(model, tools, said):
    text = spelled("HERMES", (tools[-1]["name"], json.dumps(said)))
    answer = model.answer(text, tools=list(map(in_chat, tools)), tool_choice="required")
    ((_, arguments),) = answer[2]
    return json.loads(arguments)


@pytest.mark.parametrize(("keyword", "field", "value"), FIELDS, ids=[x[0] for x in FIELDS])
def test_a_keyword_is_relaxed_unless_the_tool_is_strict(model, caplog, keyword, field, value):
    tool, other = function("heat", record(x=field, unit=UNIT)), function("fine", record(x=UNIT))
    arguments = forced_call(model, [other | {"strict": True}, tool], {"x": value, "unit": "K"})
    assert arguments["x"] == value and arguments["unit"] in ("C", "F")
    assert f'"{keyword}"' in model.prompt
    assert caplog.text.count(f"keyword {keyword.lstrip('$')},") == 1

    tools = [in_chat(other), in_chat(tool | {"strict": True})]
    status, reply = model.server.post(CHAT, messages=HI, tools=tools, tool_choice="required")
    assert (status, reply["error"]["param"]) == (400, "tools")
    assert f"tool 'heat', at properties.x.{keyword}: " in reply["error"]["message"]


def test_a_pydantic_model_gives_a_call_that_it_accepts(model):
    said = '{"tags": ["a"], "notes": "/n", "pet": {"kind": "cow"}}'
    tools = [function("visit", Visit.model_json_schema())]
    (call,) = respond(model, ("visit", said), tools=tools, tool_choice="required")["output"]
    assert Visit.model_validate_json(call["arguments"]).pet == Cat(kind="cat")
    jsonschema.validate(json.loads(call["arguments"]), tools[0]["parameters"])


def test_a_schema_that_no_keyword_mends_takes_any_object(model):
    clash = function("f", record(x={"allOf": [{"type": "string"}, {"type": "integer"}]}))
    assert forced_call(model, [clash], {"y": 1}) == {"y": 1}


def test_so_do_schemas_that_are_too_long_together(start):
    server = start(shape={"max_model_len": 4096, "page_count": 4096}, max_grammar_size=1000)
    tools = [in_chat(function(x, record(x={"description": "a" * 500}))) for x in "fg"]
    server.script(*spelled("HERMES", ("g", "{}")).encode())
    named = {"tool_choice": "required", "parallel_tool_calls": False}
    reply = server.openai.chat.completions.create(
        model="org/tiny", messages=HI, tools=tools, **named
    )
    assert reply.choices[0].message.tool_calls[0].function.name == "g"


def test_a_loose_tool_may_have_more_optional_keys_than_the_parser_holds(tmp_path, caplog):
    many = {"type": "object", "properties": {f"k{at}": {"type": "boolean"} for at in range(600)}}
    tools, call = [in_chat(function("f", record(a=many)))], ("f", '{"a": {"k1": true}}')
    with contextlib.ExitStack() as stack:
        llama = Model(stack, tmp_path, "LLAMA", False)  # Its prompt has only the tools' names.
        answer = llama.answer(spelled("LLAMA", call), tools=tools, tool_choice="required")
    assert answer[2] == [call]
    assert "optional keys" in caplog.text


@pytest.mark.parametrize("kind", [None, "OBJECT", "dict", ["object", "null"]])
def test_other_ways_to_say_that_parameters_are_an_object(model, kind):
    tools = [function("f", record(unit=UNIT) | {"type": kind})]
    (item,) = respond(model, ("f", '{"unit": "F"}'), tools=tools, tool_choice="required")["output"]
    assert item["arguments"] == '{"unit": "F"}'
