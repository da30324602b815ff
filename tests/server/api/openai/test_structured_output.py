"""Grammars over real sockets, with answers checked by jsonschema and re."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from slipstream_server.orchestrator.masks import GrammarCompiler
from tests.support import live
from tests.support.schemas import SCHEMAS, record

ROOMY = {"max_model_len": 256, "page_count": 256}


def as_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def complete(server, **body):
    status, reply = server.post("/v1/completions", **{"prompt": "a", "max_tokens": 200} | body)
    assert status == 200, reply
    return [(choice["text"], choice["finish_reason"]) for choice in reply["choices"]]


def chain(length):
    links = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}]} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.fixture(scope="module")
def model(tiny_folder, tiny_executor):
    """A random model, which knows nothing of JSON."""
    with live.in_thread(tiny_folder, tiny_executor()) as client:
        yield client


@pytest.mark.slow
def test_sampled_answers_validate_whenever_they_finish(model):
    closers = dict.fromkeys(map(str, b'"]}'), 2)  # So that it gets to the end of most.
    finished = []
    for seed, schema in enumerate(SCHEMAS):
        answers = complete(model, n=10, seed=seed, logit_bias=closers, **as_format(schema))
        texts = [text for text, reason in answers if reason == "stop"]
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        assert len(set(texts)) > 1, schema
        finished += texts
    assert len(finished) > 180


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"guided_regex": r"\d{2}/\w+\.é"}, r"[0-9]{2}/[0-9A-Za-z_]+\.é"),
        ({"structured_outputs": {"regex": "^(ab|c){2}$"}}, "(ab|c){2}"),
        ({"guided_choice": ["yes", "yes!", 'n"o', "😀"]}, 'yes!?|n"o|😀'),
        ({"structured_outputs": {"choice": ["a b"]}, "ignore_eos": True, "min_tokens": 9}, "a b"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"guided_choice": [f"{n}/\n\\d" for n in range(3000)]}, r"\d+/\n\\d"),
        ({"guided_choice": ["", "é_."]}, r"(é_\.)?"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"guided_json": chain(290)}, "null"),
        ({"structured_outputs": {"json": {"enum": [1, 22]}}}, "1|22"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"125": 50}}, r"\{\}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_spelling_of_a_constraint_holds(model, body, pattern):
    for text, reason in complete(model, n=4, seed=0, **{"logit_bias": {"46": 4}} | body):
        assert reason == "stop" and re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    ("more", "answer"),
    [
        ({"$id": "urn:x", "examples": []}, '{"a":1}'),
        ({"additionalProperties": True}, '{"a":1,"b":2}'),
        ({"required": ["a", "b"]}, '{"a":1,"b":2}'),
    ],
)
def test_a_record_gets_no_keys_that_its_schema_does_not_ask_for(server, more, answer):
    server.script(*b'{"a":1,"b":2}')
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}} | more
    assert complete(server, max_tokens=30, **as_format(schema)) == [(answer, "stop")]


@pytest.mark.parametrize("space", [" ", "\n", "\t"])
def test_a_model_that_likes_spaces_still_finishes(start, space):
    server = start(shape=ROOMY)
    server.executor.next_token = lambda _: ord(space)
    ((text, reason),) = complete(server, **as_format(record(a={"type": "array", "maxItems": 0})))
    assert (json.loads(text), reason) == ({"a": []}, "stop") and len(text) < 20


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "a(?=b)"}, "look-around"),
        ({"guided_regex": r"[^\s\S]"}, "no text can match"),  # Only the replica finds it empty.
        (as_format(record(a={"type": "string", "pattern": "["})), "unclosed character class"),
        (as_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (as_format(record(a={"items": {"format": "path"}})), "at properties.a.items.format"),
        (as_format({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (as_format({"$ref": "#/nowhere"}), "nowhere"),
        (as_format(chain(9000)), "too many definitions"),  # It would overflow the stack.
        ({"guided_json": '{"not":' * 500 + "{}" + "}" * 500}, "levels in a schema"),
        ({"guided_regex": "a" * 2**20}, "longer than"),
        ({"guided_regex": "a\\"}, "lone backslash"),
        (as_format(record(**dict.fromkeys(map(str, range(5001)), True))), "5000 properties"),
        ({"response_format": {"type": "json_schema", "json_schema": {"enum": [1]}}}, ".enum is"),
        ({"guided_json": "{"}, "guided_json: is not valid JSON"),
        ({"guided_choice": []}, "guided_choice"),
        ({"response_format": {"type": "json_schema"}}, "needs the key json_schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "one kind of structured output"),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "grammar is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_fails_that_request_alone(model, body, cause):
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(complete, model, guided_regex="x{40}")
        status, reply = model.post("/v1/completions", prompt="a", **body)
        assert status == 400 and cause in reply["error"]["message"]
        assert "llguidance" not in reply["error"]["message"]
        assert neighbour.result() == [("x" * 40, "stop")]


def test_a_stream_whose_format_fails_late_ends_with_the_same_error(model):
    body = {"prompt": "a", "guided_regex": r"[^\s\S]"}
    assert model.events("/v1/completions", **body) == [model.post("/v1/completions", **body)[1]]


def test_a_slow_compile_holds_up_no_one_and_can_be_abandoned(start, monkeypatch):
    server, compiling, done = start(), threading.Event(), threading.Event()
    compile_now = GrammarCompiler.compile

    def compile_slowly(self, grammar):
        if "slow" in grammar:
            compiling.set()
            assert done.wait(30)
        return compile_now(self, grammar)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    ask = {"model": "org/tiny", "prompt": [7], "extra_body": {"guided_regex": "slow"}}
    kept, dropped = (server.openai.completions.create(stream=True, **ask) for _ in range(2))
    assert compiling.wait(30)
    dropped.close()
    live.wait_until(lambda: server.metric("requests_total", finish_reason="abort"))
    assert complete(server, max_tokens=3) == [("xxx", "length")]
    assert complete(server, max_tokens=9, guided_regex="quick") == [("quick", "stop")]
    done.set()
    assert "".join(chunk.choices[0].text for chunk in kept) == "slow"
    starts = [span.tokens for plan in server.executor.plans for span in plan.spans]
    assert starts.count((7,)) == 1


def test_a_mask_is_made_after_its_own_forward_has_started(start):
    server, order = start(), []
    forward, sample = server.executor.forward, server.executor.sample

    def note(name, call):
        return lambda *args: order.append((name, server.executor.results_read)) or call(*args)

    server.executor.forward, server.executor.sample = note("F", forward), note("S", sample)
    complete(server, max_tokens=3, guided_regex="abc")
    assert order == [("F", 0), ("S", 0), ("F", 0), ("S", 1), ("F", 1), ("S", 2)]
