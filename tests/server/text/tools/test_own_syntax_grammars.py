"""Whatever the grammar of a strict tool allows is read as arguments that jsonschema accepts."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from slipstream_server.text.tools.chat_grammar import chat_grammar
from slipstream_server.text.tools.formats import syntax_of
from slipstream_server.text.tools.output_spec import OutputSpec, ToolCallFormat
from slipstream_server.text.tools.types import Tool
from tests.server.text.tools.test_output_parser import read
from tests.support.schemas import DIGIT, FLAG, SCHEMAS, TEXT, array, record

BYTES = llguidance.LLTokenizer("byte")
FORMATS = pytest.mark.parametrize("call_format", [ToolCallFormat.GEMMA, ToolCallFormat.QWEN_XML])
STRING_FORMATS = ("date-time", "duration", "email", "hostname", "ipv6", "time", "uri")
MORE = [
    record(**{"a:b": FLAG, "c>d": DIGIT, "": FLAG, " e": FLAG}),
    record(a={"anyOf": [{"type": "string", "maxLength": 2}, DIGIT, {"const": True}, array(FLAG)]}),
    record(a={"enum": [[1, {"b": "c"}], {}, "1", 2.5, "None", None]}),
    record(a={"type": "string", "pattern": "b[$^]", "maxLength": 4}),
    record(a={"type": "string", "pattern": "^a|b$", "maxLength": 4}, b=array(DIGIT, maxItems=0)),
    record(a=array(DIGIT, prefixItems=[FLAG], minItems=2), b=array(DIGIT, maxItems=1)),
    {"allOf": [{"properties": {"a": DIGIT}, "required": ["a"]}, record(False, a={"minimum": 7})]},
    {"type": "object", "properties": {"a": False, "b": FLAG}, "additionalProperties": DIGIT},
    record(**{f"k{index}": FLAG for index in range(70)}),
    record(False, **{f"k{index}": FLAG for index in range(70)}) | {"required": ["k69"]},
    *(record(a={"type": "string", "format": name}) for name in STRING_FORMATS),
]


def matcher_for(call_format, schema):
    tools = [Tool("f", parameters=schema)]
    spec = OutputSpec(call_format=call_format, tools=tools, must_call=True, parallel=False)
    grammar = chat_grammar(spec, {}, 2**20, lambda _, keyword: pytest.fail(keyword))
    return llguidance.LLMatcher(BYTES, grammar), tools


def random_text(matcher, rng):
    """It favours the bytes that end a value, so that the text ends too."""
    text = bytearray()
    while not matcher.is_accepting():
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask[:256]).tolist()
        ending = [x for x in allowed if x in b'\n<|"}]/:>']
        assert allowed and len(text) < 20_000, (text[-200:], matcher.get_error())
        text.append(rng.choice(ending if ending and rng.random() < 0.5 else allowed))
        matcher.consume_token(text[-1])
        if rng.random() < 0.1:
            for end in (b'<|"|>', b"\n</parameter>\n<", b">\n"):
                text += end[: matcher.try_consume_tokens(list(end))]
    return text.decode()


@pytest.mark.slow
@FORMATS
def test_every_call_that_a_grammar_allows_fits_the_schema(call_format, rounds=8):
    rng = random.Random(0)
    for given in SCHEMAS + MORE:
        if "maxProperties" in given:
            continue
        is_object = given.get("type") == "object" or "$ref" in given or "allOf" in given
        schema = given if is_object and given.get("allOf", [0])[0] != DIGIT else record(a=given)
        matcher, tools = matcher_for(call_format, schema)
        for _ in range(rounds):
            text = random_text(matcher.deep_copy(), rng)
            ((_, arguments),) = read([text], call_format, tools=tools, must_call=True)[2]
            checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
            jsonschema.validate(json.loads(arguments), schema, format_checker=checker)


@FORMATS
def test_keys_may_come_in_any_order_but_only_once_and_none_may_be_missing(call_format):
    schema = record(a=DIGIT, b=TEXT, c=array(record(d=FLAG))) | {"required": ["b"]}
    matcher, _ = matcher_for(call_format, schema)

    def allows(arguments, old="", new=""):
        text = syntax_of(call_format).spell(call_format, [{"name": "f", "arguments": arguments}])
        tokens = list((text.replace(old, new) if old else text).encode())
        return matcher.validate_tokens([*tokens, BYTES.eos_token]) > len(tokens)

    assert allows({"c": [{"d": True}], "b": "", "a": 1}) and allows({"b": '"\\'})
    assert not allows({"a": 1}) and not allows({"b": "", "a": 10}) and not allows({"b": "", "e": 1})
    assert not allows({"b": "", "z": ""}, "z", "b")
