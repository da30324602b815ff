"""Whatever a field holds, the answer is never a 5xx, and the replica lives."""

import json

import grpc
import pytest

from slipstream_server.api.openai.requests import ChatBody, CompletionBody
from slipstream_server.api.openai.responses_body import ResponsesBody
from slipstream_server.api.openai.tokens import DetokenizeBody, TokenizeBody

HELLO = [{"role": "user", "content": "a"}]
ROUTES = {
    "/v1/completions": (CompletionBody, {"prompt": "a"}),
    "/v1/chat/completions": (ChatBody, {"messages": HELLO}),
    "/v1/responses": (ResponsesBody, {"input": "a"}),
    "/tokenize": (TokenizeBody, {"messages": HELLO}),
    "/detokenize": (DetokenizeBody, {"tokens": [1]}),
}
HUGE = str(2**200).encode()
VALUES = [
    *(b"NaN", b"-Infinity", b"1e999", b"1e308", b"5e-324", b"-1", b"0", b"true"),
    *(HUGE, b"-" + HUGE, b"9" * 400, b"9" * 5000),
    *(b'""', b'"\\ud800"', b'"\xff"', b'"\\u0000"', b'"{\\"const\\": \\"\\\\ud800\\"}"'),
    *(b"[]", b"[[]]", b"[null]", b'[""]', b"[{}]", b"[%s]" % HUGE, b"[[-%s]]" % HUGE),
    *(b"{}", b'{"%s": 1}' % HUGE, b'{"type": []}', b'{"a": NaN, "b": %s}' % HUGE),
]


@pytest.mark.slow
@pytest.mark.parametrize("path", ROUTES)
def test_no_value_in_any_field_gets_a_5xx(start, path):
    server, (kind, usual) = start(), ROUTES[path]
    opening = json.dumps(usual | {"max_tokens": 1}).removesuffix("}").encode()
    statuses = set()
    for key in kind.model_json_schema()["properties"]:
        for value in VALUES:
            status, text = server.fetch(path, b'%s, "%s": %s}' % (opening, key.encode(), value))
            assert status < 500 and "server_error" not in text, (key, value, text)
            statuses.add(status)
    assert {200, 400} <= statuses and server.fetch("/health")[0] == 200


def chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


SCHEMAS = {
    "itself": {"$ref": "#"},
    "a loop": {"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [{"$ref": "#/$defs/a"}] * 2}}},
    "endless": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    "a long chain": chain(5000, lambda ref: ref),
    "a chain just allowed": chain(480, lambda ref: ref),
    "doubling": chain(60, lambda ref: {"allOf": [{"anyOf": [ref, {"minLength": 1}]}, ref]}),
    "a file": {"$ref": "file:///no/such/schema.json"},
    "huge counts": {"type": "array", "minItems": 10**9, "items": {"minLength": 2**63}},
    "huge numbers": {"type": "number", "minimum": -1e308, "multipleOf": 5e-324},
    "repeats": {"type": "string", "pattern": "((a{999}){999}){999}"},
    "deep groups": {"type": "string", "pattern": "(" * 50_000 + ")" * 50_000},
}


def test_no_schema_gets_a_5xx_or_harms_the_server(start, subtests):
    server = start(grammar_timeout=1)
    for name, schema in SCHEMAS.items():
        with subtests.test(name):
            status, _ = server.post("/v1/completions", prompt="a", guided_json=schema)
            assert status in (200, 400)
    assert server.post("/v1/completions", prompt="a")[0] == 200


def test_a_grammar_that_fails_in_the_replica_ends_its_own_request(start, monkeypatch):
    def panic(*_):
        raise BaseException("a panic")  # As one from Rust is.

    server = start()
    monkeypatch.setattr("slipstream_server.orchestrator.masks.GrammarCompiler.compile", panic)
    status, reply = server.post("/v1/completions", prompt="a", guided_regex="x")
    assert status == 400 and "a panic" in reply["error"]["message"]
    assert server.post("/v1/completions", prompt="a")[0] == 200 and server.is_empty()


@pytest.mark.parametrize("raw", [b"\x2a\x03\x0a\x01\xff", b"\x2a\x7f", b"\xff" * 20])
def test_a_malformed_message_is_an_invalid_argument(server, raw):
    with pytest.raises(grpc.RpcError) as raised:
        list(server.channel.unary_stream("/jetstream_proto.Orchestrator/Decode")(raw))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_an_error_quotes_only_a_little_of_a_request(server):
    status, text = server.fetch("/v1/completions", {"prompt": "a", "model": "é" * 10**6})
    assert status == 404 and len(text) < 2000 and "is not served here" in text
