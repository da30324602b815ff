"""A client that cuts an emoji in half leaves a lone surrogate in its history."""

import json
import random

import pytest

from slipstream_server.api.openai.requests import ChatBody
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.request_model import parse
from slipstream_server.service.surrogates import repair_json

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def history(text):
    return [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": history("cut \ud83d"), "max_tokens": 1}),
        ("/v1/completions", {"prompt": "cut \ud83d", "max_tokens": 1}),
        ("/v1/responses", {"input": "cut \ud83d", "max_output_tokens": 1}),
    ],
)
def test_the_model_sees_a_replacement_character(start, path, body):
    server = start(shape={"max_model_len": 512, "page_count": 256})
    server.script()
    assert server.post(path, **body)[0] == 200
    assert "cut \ufffd".encode() in bytes(x for x in server.prompts[0] if x < 256)


def test_python_s_strings_are_repaired_too():
    chat = parse(ChatBody, {"messages": history("\ude00 \ud83d\ude00 \ud83d")}).chat()
    assert chat.messages[-1]["content"] == "\ufffd \U0001f600 \ufffd"


def test_nothing_else_in_a_json_text_changes():
    rng = random.Random(0)
    parts = [r"\ud83d", r"\uDE00", r"\udbff", r"\\", "ud83d", "ude00", r"\ud7ff", r"\"", "é"]
    for _ in range(2000):
        text = '"' + "".join(rng.choices(parts, k=5)) + '"'
        expected = "".join("\ufffd" if "\ud800" <= x <= "\udfff" else x for x in json.loads(text))
        assert json.loads(repair_json(text.encode())) == expected, text


def result_of(raw):
    body = json.dumps({"messages": history("HERE")}).encode().replace(b"HERE", raw)
    return parse(ChatBody, body).chat().messages[-1]["content"]


@pytest.mark.parametrize("character", ["é", "€", "\U0001f600"])
def test_a_character_that_was_cut_in_its_bytes_is_replaced(character):
    whole = character.encode()
    halves = [half for at in range(1, len(whole)) for half in (whole[:at], whole[at:])]
    for half in (*halves, "\ud83d".encode(errors="surrogatepass")):
        assert result_of(b"%s %s" % (whole, half)) == f"{character} \ufffd"


@pytest.mark.parametrize(("text", "encoding"), [("привет", "cp1251"), ("你好", "gbk")])
def test_a_text_in_another_encoding_is_still_refused(text, encoding):
    with pytest.raises(InvalidRequest, match="Invalid JSON"):
        result_of(text.encode(encoding))
