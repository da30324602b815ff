"""vLLM's `return_token_ids`, over real sockets. The tokenizer's ids below 256 are bytes."""

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.tiny_model import BOS, EOS

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
CHAT_PROMPT = [BOS, *b"[user]hi[assistant]"]
SAID = [*"aé".encode(), BOS, *b"b", EOS]  # Three of these add no text of their own.
ASK = {"return_token_ids": True, "n": 2}


def test_a_whole_reply_has_the_ids_of_its_prompt_and_of_each_choice(server):
    server.script(*SAID)
    reply = ChatCompletion.model_validate(server.post(CHAT, messages=HI, **ASK)[1])
    assert reply.prompt_token_ids == CHAT_PROMPT
    assert [(x.message.content, x.token_ids) for x in reply.choices] == [("aéb", SAID)] * 2

    reply = Completion.model_validate(server.post(COMPLETE, prompt=["p", [7]], echo=True, **ASK)[1])
    assert [x.prompt_token_ids for x in reply.choices] == [[BOS, *b"p"]] * 2 + [[7]] * 2
    assert [x.token_ids for x in reply.choices] == [SAID] * 4

    for path, body in ((CHAT, {"messages": HI}), (COMPLETE, {"prompt": "p"})):
        assert "token_ids" not in server.fetch(path, body)[1]
    assert server.post("/v1/responses", input="hi", return_token_ids=True)[0] == 400


def streamed(events, index, key):
    choices = (x for event in events for x in event["choices"] if x["index"] == index)
    return [token for choice in choices for token in choice.get(key) or ()]


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_stream_has_each_id_once(server, logprobs):
    server.script(*SAID)
    first, *later = events = server.events(CHAT, messages=HI, logprobs=logprobs, **ASK)
    assert first["prompt_token_ids"] == CHAT_PROMPT
    assert not any("prompt_token_ids" in event for event in later)
    assert [streamed(events, index, "token_ids") for index in (0, 1)] == [SAID] * 2

    events = server.events(COMPLETE, prompt=[[7], [8]], logprobs=logprobs, **ASK)
    assert [streamed(events, x, "prompt_token_ids") for x in range(4)] == [[7], [7], [8], [8]]
    assert [streamed(events, x, "token_ids") for x in range(4)] == [SAID] * 4
