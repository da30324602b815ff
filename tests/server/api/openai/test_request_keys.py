"""What a request asks for is done, or refused by name."""

import json
import logging

import pytest

from slipstream_protos import jetstream_pb2 as pb
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.tiny_model import BOS, END_OF_TURN

CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = {"role": "user", "content": "hi"}
INPUTS = {CHAT: {"messages": [HI]}, COMPLETE: {"prompt": "hi"}, RESPOND: {"input": [HI]}}
SEVEN, ANY_OBJECT = {"const": 7}, {"json_object": True}
PICTURE = {"type": "text", "text": "What is this?", "image_url": {"url": "data:,"}}
CALL = {"function": {"name": "f"}, "arguments": "{}"}


@pytest.fixture(scope="module")
def server(tiny_folder):
    """Its model says "x" for ever, as far as a format lets it."""
    executor = FakeExecutor(limits(max_model_len=128), lambda _: ord("x"))
    with live.in_thread(tiny_folder, executor) as client:
        yield client


def ask(server, route, **body):
    return server.post(route, **INPUTS[route] | {"max_tokens": 4} | body)


def answer(server, route, **body):
    status, reply = ask(server, route, **body)
    assert status == 200, reply
    if route == RESPOND:
        return reply["output"][0]["content"][0]["text"]
    (choice,) = reply["choices"]
    return choice["text"] if route == COMPLETE else choice["message"]["content"]


def refusal(server, route, **body):
    status, reply = ask(server, route, **body)
    assert status == 400, reply
    return reply["error"]


@pytest.mark.parametrize("route", INPUTS)
def test_a_schema_without_a_type_is_enforced(server, route):
    for given in ({"schema": SEVEN}, {"json_schema": {"name": "n", "schema": SEVEN}}):
        assert answer(server, route, response_format=given) == "7"
    assert answer(server, RESPOND, text={"format": {"name": "n", "schema": SEVEN}}) == "7"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            {"structured_outputs": {"choices": ["a"]}},
            "choices is not supported: did you mean choice",
        ),
        ({"structured_outputs": {"json_schema": SEVEN}}, "structured_outputs.json_schema"),
        ({"structured_outputs": {"regex": ""}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"response_format": {"type": "text", "schema": SEVEN}}, "text takes no schema"),
        ({"response_format": {"type": "json_object", "value": SEVEN}}, "response_format.value"),
        ({"response_format": {"json_schema": SEVEN}}, "response_format.json_schema.const"),
        ({"response_format": {"json_schema": {"name": "n"}}}, "needs the key schema"),
        ({"response_format": {"schema": SEVEN, "json_schema": {"schema": {}}}}, "differ"),
        ({"response_format": SEVEN}, "response_format.const"),
        ({"response_format": {"name": "n", "strict": True}}, "holding a schema"),
        ({"guided_json": {"name": "n", "schema": SEVEN}}, "give only the schema"),
        ({"guided_json": {"items": {"type": "string", "max_length": 1}}}, "mean maxLength"),
        ({"guided_json": {"properties": {"a": {"choices": ["y"]}}}}, "use enum"),
        (
            {"response_format": {"schema": SEVEN}, "structured_outputs": ANY_OBJECT},
            "one kind of structured output",
        ),
    ],
)
def test_no_key_inside_a_format_is_ignored(server, body, cause):
    for route in INPUTS:
        assert cause in refusal(server, route, **body)["message"]


def test_a_schema_may_have_annotations_and_any_name_for_a_property(server):
    schema = {"properties": {"max_length": SEVEN | {"unit": "cm"}}, "required": ["max_length"]}
    text = answer(server, COMPLETE, guided_json=schema | {"type": "object"}, max_tokens=40)
    assert json.loads(text) == {"max_length": 7}


def test_a_format_of_the_responses_route_is_never_dropped(server):
    for text in ({"format": {"json_schema": {"schema": SEVEN}}}, {"schema": SEVEN}, {"regex": "z"}):
        assert refusal(server, RESPOND, text=text)["param"].startswith("text.")
    both = {"text": {"format": {"type": "json_object"}}, "response_format": {"schema": SEVEN}}
    assert "one kind of structured output" in refusal(server, RESPOND, **both)["message"]


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "max_new_tokens": 2,
        "stop_sequences": ["x"],
        "system": "Be brief.",
        "regex": "a",
        "return_tokens_as_token_ids": True,
        "options": {"temperature": 0},
        "do_sample": False,
        "enable_thinking": False,
        "typical_p": 0.5,
        "images": ["aGk="],
        "maxTokens": 2,
        "max-tokens": 2,
        "stopSequences": ["x"],
        "Temperature": 0,
        "temprature": 0,
        "temperatrue": 0,
        "topk": 1,
        "guided_choices": ["a"],
        "cache_slat": "a",
    }.items(),
)
def test_a_key_that_asks_for_another_answer_is_refused_by_name(server, key, value):
    for route in INPUTS:
        error = refusal(server, route, **{key: value})
        assert (error["param"], error["code"]) == (key, "unsupported") and key in error["message"]


@pytest.mark.parametrize(
    ("route", "key", "value"),
    [
        (CHAT, "instructions", "Be brief."),
        (CHAT, "max_output_tokens", 2),
        (CHAT, "echo", True),
        (CHAT, "reasoning", {"effort": "none"}),
        (CHAT, "text", {"format": {"type": "json_object"}}),
        (COMPLETE, "messages", [HI]),
        (COMPLETE, "top_logprobs", 2),
        (COMPLETE, "tools", [{"function": {"name": "f"}}]),
        (RESPOND, "reasoning_effort", "none"),
        (RESPOND, "logprobs", True),
        (RESPOND, "continue_final_message", True),
    ],
)
def test_so_is_a_key_of_another_route(server, route, key, value):
    assert refusal(server, route, **{key: value})["param"] == key


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [HI | {"images": ["aGk="]}]}, "messages.0.images"),
        ({"messages": [HI, {"role": "assistant", "prefix": True}]}, "messages.1.prefix"),
        ({"messages": [HI, {"role": "assistant", "toolCalls": [{}]}]}, "messages.1.toolCalls"),
        ({"tools": [{"function": {"name": "f"}, "strict": True}]}, "tools.0.strict"),
        ({"tools": [{"function": {"name": "f", "input_schema": SEVEN}}]}, "input_schema"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "content.image_url"),
        ({"messages": [HI, {"role": "assistant", "tool_calls": [CALL]}]}, "tool_calls.0.arguments"),
        ({"messages": [HI | {"tool_calls": [{"function": {"name": "f"}}]}]}, "messages.0"),
        ({"input": [HI | {"images": ["aGk="]}]}, "input.0.images"),
    ],
)
def test_so_is_one_further_inside(server, body, param):
    route = RESPOND if "input" in body else CHAT
    assert refusal(server, route, **body)["param"].endswith(param)
    if route == CHAT:
        assert server.post("/tokenize", **INPUTS[CHAT] | body)[0] == 400


@pytest.mark.parametrize("route", INPUTS)
def test_a_value_that_asks_for_nothing_or_for_the_same_is_served(server, route):
    same = {"max_new_tokens": 4, "maxTokens": 4, "temperature": 0, "do_sample": False}
    nothing = {"stop_sequences": [], "typical_p": 1.0, "system": "", "mirostat": 0, "images": None}
    assert answer(server, route, **same, **nothing) == "xxxx"


def test_a_history_in_other_clients_spellings_loses_no_text(server):
    messages = [
        HI | {"parts": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": "", "refusal": "No", "context": {"a": 1}, "thinking": []},
    ]
    tokens = server.post("/tokenize", messages=messages, mode="chat")[1]["tokens"]
    assert bytes(tokens[1:]) == b"[user]hi[assistant]No[assistant]"


def test_every_limit_on_the_length_holds(server):
    for route in INPUTS:
        assert answer(server, route, max_completion_tokens=2) == "xx"
        assert answer(server, route, max_completion_tokens=9) == "xxxx"
    assert answer(server, RESPOND, max_output_tokens=3) == "xxx"
    assert "differ" in refusal(server, CHAT, repeat_penalty=2, repetition_penalty=3)["message"]


def test_any_other_key_is_logged_once_and_a_users_text_never(server, caplog):
    caplog.set_level(logging.WARNING)
    keys = {"trace_label": "secret one", "a secret\nkey": 1}
    for route in INPUTS:
        assert answer(server, route, **keys) == "xxxx"
    assert answer(server, CHAT, chat_template_kwargs={"unread_variable": 1}) == "xxxx"
    assert caplog.text.count("trace_label") == caplog.text.count("unread_variable") == 1
    assert "secret" not in caplog.text


def test_text_parts_have_a_line_break_between_them(server):
    parts = [{"type": "text", "text": text} for text in ("Total: 12", "34 more")]
    tokens = server.post("/tokenize", messages=[{"role": "user", "content": parts}])[1]["tokens"]
    assert bytes(tokens[1:]) == b"[user]Total: 12\n34 more[assistant]"
    usage = ask(server, RESPOND, input=[{"role": "user", "content": parts}])[1]["usage"]
    assert usage["input_tokens"] == len(tokens)


def test_a_chat_can_ask_for_the_tokenizers_special_tokens(start):
    server = start(chat_template="{{ messages[0].content }}")
    for asked, ids in (({}, [*b"hi"]), ({"add_special_tokens": True}, [BOS, *b"hi"])):
        assert server.post("/tokenize", messages=[HI], **asked)[1]["tokens"] == ids


def test_a_stop_string_that_spells_a_special_token_stops_there(start):
    server = start()
    server.script(*b"ab", BOS, *b"cd", END_OF_TURN)
    assert answer(server, COMPLETE, max_tokens=9) == "abcd"
    assert answer(server, COMPLETE, max_tokens=9, stop="<s>") == "ab"


@pytest.mark.parametrize("route", INPUTS)
@pytest.mark.parametrize("key", ["user", "safety_identifier", "prompt_cache_key", "extra_key"])
def test_requests_that_name_different_users_share_no_page(server, route, key):
    text = json.dumps([route, key])
    secret = {"role": "user", "content": text}
    prompt = {CHAT: {"messages": [secret]}, COMPLETE: {"prompt": text}, RESPOND: {"input": text}}

    def hits(**names):
        usage = ask(server, route, **prompt[route], **names)[1]["usage"]
        details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
        return details["cached_tokens"] > len(text) - 8

    ann, bob = {key: "ann"}, {key: "bob"}
    assert [hits(**ann), hits(**bob), hits(), hits(**ann)] == [False, False, False, True]
    assert not hits(cache_salt="ann")
    assert hits(cache_salt="ann", **bob)
    assert not hits(metadata={"user_id": "cat"}) and not hits(**ann, cache_prompt=False)


def test_grpc_logs_none_of_jetstreams_own_fields_as_unknown(server, caplog):
    request = pb.DecodeRequest(
        text_content={"text": "hi"}, max_tokens=1, has_bos=True, metadata={"start_time": 1}
    )
    assert len(list(server.stub.Decode(request))) == 1
    assert "Ignoring" not in caplog.text
