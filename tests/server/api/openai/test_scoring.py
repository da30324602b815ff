"""vLLM's `prompt_logprobs`, and scoring from an offset, over real sockets."""

import pytest

from tests.support.fake_executor import hashed_logprob
from tests.support.tiny_model import BOS

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
PROMPT = [*b"abcdefghijB"]  # The fake executor's alternatives are always A, B and so on.


def expected(prompt, start=1):
    scored = (hashed_logprob(prompt[:at], prompt[at]) for at in range(start, len(prompt)))
    return [*[None] * start, *scored]


def own_logprobs(found, prompt):
    return [x and x[str(token)]["logprob"] for x, token in zip(found, prompt, strict=True)]


def test_a_completion_has_them_in_each_choice_in_vllms_shape(server):
    _, reply = server.post(COMPLETE, prompt=PROMPT, prompt_logprobs=2, max_tokens=0, n=2)
    assert len(reply["choices"]) == 2
    for choice in reply["choices"]:
        first, second, *_, last = choice["prompt_logprobs"]
        assert (choice["text"], choice["logprobs"], first) == ("", None, None)
        assert list(second.items()) == [
            ("98", {"logprob": expected(PROMPT)[1], "rank": None, "decoded_token": "b"}),
            ("65", {"logprob": 0, "rank": 1, "decoded_token": "A"}),
            ("66", {"logprob": -0.5, "rank": 2, "decoded_token": "B"}),
        ]
        assert {token: entry["rank"] for token, entry in last.items()} == {"65": 1, "66": 2}
    assert "prompt_logprobs" not in server.fetch(COMPLETE, {"prompt": "a"})[1]


def test_a_chat_has_them_once_beside_its_choices(server):
    prompt = [BOS, *b"[user]hi[assistant]"]
    _, reply = server.post(CHAT, messages=HI, prompt_logprobs=0, max_tokens=1, n=2)
    assert own_logprobs(reply["prompt_logprobs"], prompt) == expected(prompt)
    assert [choice["logprobs"] for choice in reply["choices"]] == [None, None]


def test_tokens_before_the_start_are_null_and_come_from_the_cache(server):
    asked = {"prompt": PROMPT, "prompt_logprobs_start": 9, "max_tokens": 0}
    _, reply = server.post(COMPLETE, prompt_logprobs=0, **asked)
    assert own_logprobs(reply["choices"][0]["prompt_logprobs"], PROMPT) == expected(PROMPT, 9)

    _, reply = server.post(COMPLETE, echo=True, logprobs=0, **asked)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == expected(PROMPT, 9)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 8
    first, *_ = server.events(COMPLETE, echo=True, logprobs=0, **asked)
    assert first["choices"][0]["logprobs"]["token_logprobs"] == expected(PROMPT, 9)


@pytest.mark.parametrize(("echoed", "scored"), [(1, 3), (3, 1)])
def test_an_echo_keeps_its_own_number_of_alternatives(server, echoed, scored):
    asked = {"echo": True, "logprobs": echoed, "prompt_logprobs": scored, "max_tokens": 1}
    (choice,) = server.post(COMPLETE, prompt=[*b"ab"], **asked)[1]["choices"]
    assert [len(x) for x in choice["logprobs"]["top_logprobs"][1:]] == [1 + echoed] * 2
    assert len(choice["prompt_logprobs"][1]) == 1 + scored


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETE, {"prompt_logprobs": 0, "stream": True}, "prompt_logprobs"),
        (COMPLETE, {"prompt_logprobs": -1}, "prompt_logprobs"),
        (COMPLETE, {"prompt_logprobs_start": 1, "logprobs": 1}, "prompt_logprobs_start"),
        (CHAT, {"prompt_logprobs": 0, "prompt_logprobs_start": 10**30}, "prompt_logprobs_start"),
        ("/v1/responses", {"prompt_logprobs": 0}, "prompt_logprobs"),
        ("/v1/responses", {"prompt_logprobs_start": 1}, "prompt_logprobs_start"),
    ],
)
def test_a_mistake_is_named(server, path, body, param):
    given = {COMPLETE: {"prompt": "a"}, CHAT: {"messages": HI}}.get(path, {"input": "a"})
    status, reply = server.post(path, **given, **body)
    assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize("limit", [0, 30])
def test_max_logprobs_is_the_limit_on_every_route(start, limit):
    server = start(shape={"max_logprobs": limit})
    for path, given, param in (
        (COMPLETE, {"prompt": "a"}, "logprobs"),
        (COMPLETE, {"prompt": "a"}, "prompt_logprobs"),
        (CHAT, {"messages": HI, "logprobs": True}, "top_logprobs"),
    ):
        assert server.post(path, max_tokens=1, **given, **{param: limit})[0] == 200
        status, reply = server.post(path, max_tokens=1, **given, **{param: limit + 1})
        assert (status, reply["error"]["param"]) == (400, param)
        assert f"limit of {limit} (--max-logprobs)" in reply["error"]["message"]


def test_only_scored_tokens_count_their_alternatives_towards_the_cap(start):
    server = start(max_request_tokens=100)
    asked = {"prompt": PROMPT, "prompt_logprobs": 20, "max_tokens": 0}
    assert server.post(COMPLETE, prompt_logprobs_start=7, **asked)[0] == 200
    status, reply = server.post(COMPLETE, prompt_logprobs_start=6, **asked)
    assert status == 400 and "--max-request-tokens" in reply["error"]["message"]
