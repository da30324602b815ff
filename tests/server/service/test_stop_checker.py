"""Stop strings that spell special tokens, and those of a model that thinks first."""

import random

import pytest

from slipstream_protos import jetstream_pb2 as pb
from tests.support import live, tool_templates
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.tiny_model import BOS, END_OF_TURN, EOS


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("\n<s>user", "ab"),
        ("<s>user", "ab\n"),
        ("<s", "ab\n"),
        ("r:<eot>", "ab\nuse"),
        ("<s>model", "ab\nuser:"),
        ("s>", "ab\nuser:"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(server, stop, text):
    server.script(*b"ab\n", BOS, *b"user:", END_OF_TURN)
    body = {"prompt": "a", "max_tokens": 20, "stop": stop}
    assert server.post("/v1/completions", **body)[1]["choices"][0]["text"] == text
    events = server.events("/v1/completions", **body)
    assert "".join(event["choices"][0]["text"] for event in events) == text
    asked = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=20, stop=[stop])
    assert "".join(x.stream_content.samples[0].text for x in server.stub.Decode(asked)) == text


def test_plain_tokens_that_spell_a_special_one_stop_too(server):
    server.script(*b"ab\n<s>user")
    reply = server.post("/v1/completions", prompt="a", max_tokens=20, stop="\n<s>")[1]
    assert reply["choices"][0]["text"] == "ab"


@pytest.fixture(scope="module", params=[False, True], ids=["plain tags", "special tags"])
def answer(request, tmp_path_factory):
    """The thinking and the content that a client gets when the model tries to say a text."""
    folder, scripts = tmp_path_factory.mktemp("thinking"), {}
    tokenizer = tool_templates.write(folder, tool_templates.HERMES, request.param)

    def next_token(context):
        prompt = next(x for x in scripts if tuple(context[: len(x)]) == x)
        return next(iter(scripts[prompt][len(context) - len(prompt) :]), EOS)

    executor = FakeExecutor(limits(max_model_len=256, page_count=256), next_token)
    with live.in_thread(folder, executor) as server:

        def answer(text, **body):
            chat = {"messages": [{"role": "user", "content": str(len(scripts))}]} | body
            prompt = tuple(server.post("/tokenize", **chat)[1]["tokens"])
            scripts[prompt] = tokenizer.encode(text, add_special_tokens=False).ids
            deltas = [
                x["choices"][0]["delta"] for x in server.events("/v1/chat/completions", **chat)
            ]
            keys = ("reasoning_content", "content")
            return tuple("".join(delta.get(key, "") for delta in deltas) for key in keys)

        yield answer


def test_stop_strings_apply_to_the_answer_and_not_to_the_thinking(answer):
    text = "One.\n\nTwo.\n</think>\n\nYes.\n\nAnd more."
    opened = {"chat_template_kwargs": {"opening": "<think>\n"}}
    assert answer("<think>\n" + text, stop="\n\n") == ("One.\n\nTwo.", "Yes.")
    assert answer(text, stop="\n\n", **opened) == ("One.\n\nTwo.", "Yes.")
    assert answer("No.\n\nMore.", stop="\n\n") == ("", "No.")
    assert answer("<think>\n" + text, stop="\n\n", min_tokens=9) == ("One.\n\nTwo.", "Yes.")
    for closing in ("</think>", "\n</think>", "</think>\n"):
        thinking, content = answer("<think>\n" + text, stop=["Two", closing])
        assert (thinking.rstrip(), content) == ("One.\n\nTwo.", "")


def test_a_stop_string_only_ever_cuts_the_content(answer):
    rng, parts = random.Random(0), ["<think>", "</think>", "\n", "\n", " ", "a", "b", "<"]
    for _ in range(25):
        text = rng.choice(["", "<think>", "<think>a</think>"]) + "".join(rng.choices(parts, k=9))
        stop = "".join(rng.choices("\n ab", k=rng.randint(1, 2)))
        thinking, content = answer(text)
        assert answer(text, stop=stop) == (thinking, content.partition(stop)[0]), (text, stop)
