"""vLLM's `skip_special_tokens` and `include_stop_str_in_output`, over real sockets."""

import pytest

from tests.support.tiny_model import BOS, EOS

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
KEEP, INCLUDE = {"skip_special_tokens": False}, {"include_stop_str_in_output": True}


@pytest.mark.parametrize(
    ("asked", "text"),
    [
        ({}, "abcd"),
        (KEEP, "a<s>bcd"),
        (INCLUDE, "abcd"),
        (KEEP | INCLUDE, "a<s>bcd</s>"),
        (KEEP | {"ignore_eos": True, "max_tokens": 7}, "a<s>bcd</s>x"),
        ({"stop": "bc"}, "a"),
        (INCLUDE | {"stop": "bc"}, "abc"),
        ({"stop_token_ids": [99]}, "ab"),
        (INCLUDE | {"stop_token_ids": [99]}, "abc"),
        (KEEP | {"stop": "<s>"}, "a"),
        (KEEP | INCLUDE | {"stop": "<s>"}, "a<s>"),
        (INCLUDE | {"stop": "<s>b"}, "ab"),
        (KEEP | {"stop": "<s>b"}, "a"),
        (KEEP | INCLUDE | {"stop": "<s>b"}, "a<s>b"),
        (KEEP | {"stop": ["<s>z", "z</s>"]}, "a<s>bcd"),
        (KEEP | {"stop": "d</s>"}, "a<s>bc"),
        (INCLUDE | {"stop": "d</s>"}, "abcd"),
        (KEEP | INCLUDE | {"stop": "d</s>"}, "a<s>bcd</s>"),
    ],
    ids=str,
)
def test_the_text_is_the_same_on_every_route_and_in_a_stream(server, asked, text):
    server.script(*b"a", BOS, *b"bcd", EOS)
    assert server.post(COMPLETE, prompt="p", **asked)[1]["choices"][0]["text"] == text
    events = server.events(CHAT, messages=HI, **asked)
    assert "".join(x["choices"][0]["delta"].get("content", "") for x in events) == text
    _, reply = server.post("/v1/responses", input="hi", **asked)
    assert reply["output"][0]["content"][0]["text"] == text


def test_a_stop_string_that_ends_inside_a_token_leaves_out_the_rest(server):
    server.script(*b"x", 259)  # The second spells aE.
    _, reply = server.post(COMPLETE, prompt="p", stop="xa", **INCLUDE)
    assert reply["choices"][0]["text"] == "xa"


def test_offsets_count_the_special_tokens_that_are_kept(server):
    server.script(*b"a", BOS, *b"b")
    _, reply = server.post(COMPLETE, prompt="p", logprobs=0, max_tokens=3, **KEEP)
    assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 1, 4]
