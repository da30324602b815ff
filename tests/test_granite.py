"""A trained mixture of experts, with its own format for calls, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.reference import WEATHER, stored_chats
from tests.support import trained

REFERENCE = stored_chats("granite")
MODEL, CHATS = REFERENCE["model"], REFERENCE["chats"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with trained.serving(MODEL, "--dtype", "float32") as client:
        yield client


def test_prompts_and_greedy_answers_are_those_of_transformers(server):
    def ask(chat):
        keys = {"max_tokens": 32, "logprobs": True, "top_logprobs": 3}
        return trained.ask(server, **chat["request"], **keys)

    with ThreadPoolExecutor() as pool:
        choices = list(pool.map(ask, CHATS.values()))
    for chat, choice in zip(CHATS.values(), choices, strict=True):
        assert server.post("/tokenize", **chat["request"])[1]["tokens"] == chat["prompt"]
        top = [[x.logprob for x in entry.top_logprobs] for entry in choice.logprobs.content]
        np.testing.assert_allclose(top, chat["top"], atol=1e-3)
        if not choice.message.tool_calls:
            assert choice.message.content == chat["answer"]


def test_a_streamed_call_and_its_result_go_round(server):
    question = CHATS["call"]["request"]["messages"]
    choice = trained.ask(server, question, tools=[WEATHER], stream=True)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    stored = CHATS["result"]
    chat = trained.with_result(question, choice, stored["request"]["messages"][-1]["content"])
    answer = trained.ask(server, chat, tools=[WEATHER], stream=True, max_tokens=32)
    assert answer.message.content == stored["answer"]
