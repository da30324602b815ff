"""SmolLM3-3B thinks and calls a tool through the openai client.

It is a 6 GB download, and takes minutes on a CPU, so CI leaves it out. Run it by name:

    .venv/bin/pytest tests/check_smollm3.py
"""

import json

import numpy as np
import pytest

from tests.reference import WEATHER, stored_chats
from tests.support import trained

REFERENCE = stored_chats("smollm3")
MODEL, CHATS = REFERENCE["model"], REFERENCE["chats"]
ASK = CHATS["call"]["request"]["messages"]
RESULT = CHATS["result"]["request"]["messages"][-1]["content"]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server():
    with trained.serving(MODEL, "--quantization", "w8a8") as client:
        yield client


def reasoning_of(choice):
    return getattr(choice.message, "reasoning_content", None)


def assert_asks_for_the_weather(choice):
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}


@pytest.mark.parametrize("name", CHATS)
def test_prompts_are_those_of_transformers(server, name):
    assert server.post("/tokenize", **CHATS[name]["request"])[1]["tokens"] == CHATS[name]["prompt"]


def test_logprobs_in_eight_bits_are_near_those_of_transformers_in_bfloat16(server):
    """Its answer is scored, since rounding may tip a near tie and so change all that follows."""
    chat = CHATS["short"]
    ids = chat["prompt"] + chat["answer_ids"]
    reply = server.openai.completions.create(
        model=MODEL, prompt=ids, echo=True, logprobs=1, max_tokens=0
    )
    found = reply.choices[0].logprobs.token_logprobs[len(chat["prompt"]) :]
    errors = np.abs(np.array(found) - np.array(chat["top"])[:, 0])
    assert errors.mean() < 0.07 and errors.max() < 0.5


@both_ways
def test_it_thinks_and_calls_a_tool(server, stream):
    keys = {"tools": [WEATHER], "stream": stream, "max_tokens": 300}
    choice = trained.ask(server, ASK, **keys)
    assert "Paris" in reasoning_of(choice) and "think>" not in reasoning_of(choice)
    assert_asks_for_the_weather(choice)
    answer = trained.ask(server, trained.with_result(ASK, choice, RESULT), **keys)
    # After this thinking, the model's likeliest tokens are stray tags, in transformers as well.
    assert "17" in reasoning_of(answer)


@both_ways
@pytest.mark.parametrize(
    ("system", "variables"),
    [
        ([{"role": "system", "content": "/no_think"}], {}),
        ([{"role": "system", "content": "Be brief. /system_override /no_think"}], {}),
        ([], {"enable_thinking": False}),
    ],
    ids=["no_think", "system_override", "enable_thinking"],
)
def test_it_calls_a_tool_without_thinking(server, stream, system, variables):
    keys = {"tools": [WEATHER], "stream": stream, "chat_template_kwargs": variables}
    choice = trained.ask(server, system + ASK, **keys)
    assert_asks_for_the_weather(choice)
    answer = trained.ask(server, trained.with_result(system + ASK, choice, RESULT), **keys)
    assert "17" in answer.message.content
    assert not reasoning_of(choice) and not reasoning_of(answer)
