"""The HTTP routes, over real sockets. The tokenizer's ids below 256 are bytes."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from slipstream_server.api.openai.requests import ChatBody, CompletionBody
from slipstream_server.api.openai.responses_body import ResponsesBody
from tests.support.fake_executor import hashed_logprob
from tests.support.tiny_model import BOS, END_OF_TURN, EOS, WORDS

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
F = {"type": "function", "function": {"name": "f"}}


def both_ways(server, **body):
    """A completion's text and finish reason, after checking that streaming gives the same."""
    status, reply = server.post(COMPLETE, prompt="p", **body)
    assert status == 200, reply
    (choice,) = Completion.model_validate(reply).choices
    chunks = [event["choices"][0] for event in server.events(COMPLETE, prompt="p", **body)]
    assert "".join(chunk["text"] for chunk in chunks) == choice.text
    reasons = [chunk["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [choice.finish_reason]
    return choice.text, choice.finish_reason


def test_chat_through_the_openai_client(server):
    server.script(*"héllo".encode(), EOS)
    (model,) = server.openai.models.list().data
    assert server.openai.models.retrieve(model.id) == model
    reply = server.openai.chat.completions.create(model=model.id, messages=HI)
    ChatCompletion.model_validate(reply.to_dict())
    assert server.prompts == [[BOS, *b"[user]hi[assistant]"]]
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("héllo", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (20, 7)

    usage = {"include_usage": True}
    with server.openai.chat.completions.stream(
        model=model.id, messages=HI, stream_options=usage
    ) as s:
        streamed = s.get_final_completion()
    assert streamed.choices[0].message.content == "héllo"
    assert streamed.usage.prompt_tokens_details.cached_tokens == 16


def test_the_role_comes_with_the_first_token_and_usage_comes_alone(server):
    events = server.events(CHAT, messages=HI, max_tokens=2, stream_options={"include_usage": True})
    for event in events:
        ChatCompletionChunk.model_validate(event)
    deltas = [[choice["delta"] for choice in event["choices"]] for event in events]
    assert deltas == [[{"role": "assistant", "content": "x"}], [{"content": "x"}], []]
    assert [event["usage"] and event["usage"]["total_tokens"] for event in events] == [
        None,
        None,
        22,
    ]


def test_there_is_one_bos_and_ids_are_untouched(server):
    server.script()
    for prompt in ("a", "<s>b", [99, 100]):
        server.post(COMPLETE, prompt=prompt, max_tokens=1)
    server.post(COMPLETE, prompt="e", max_tokens=1, add_special_tokens=False)
    assert server.prompts == [[BOS, 97], [BOS, 98], [99, 100], [101]]


def test_other_spellings_of_a_chat(server):
    server.script()
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    messages = [{"role": "developer", "content": parts, "name": None, "tool_calls": None}]
    extras = {"tool_choice": "none", "user": {"a": 1}, "unheard_of": 1, "functions": []}
    assert server.post(CHAT, messages=messages, max_completion_tokens=1, **extras)[0] == 200
    assert server.prompts == [[BOS, *b"[system]h\ni[assistant]"]]
    assert server.fetch(COMPLETE, b'\xef\xbb\xbf{\r\n"prompt": "a"}\r\n')[0] == 200


def test_null_means_absent_for_every_optional_field(server):
    for path, kind, needed in [
        (CHAT, ChatBody, {"messages": HI}),
        (COMPLETE, CompletionBody, {"prompt": "a"}),
    ]:
        status, reply = server.post(path, **dict.fromkeys([*kind.model_fields, "audio"]) | needed)
        assert (status, reply["choices"]) == (200, server.post(path, **needed)[1]["choices"])
    nulls = {field.alias or name: None for name, field in ResponsesBody.model_fields.items()}
    assert server.post("/v1/responses", **nulls | {"input": "a"})[0] == 200


def test_completions_through_the_openai_client(server):
    server.script(*b"ab", EOS)
    client = server.openai.with_options(_extra_kwargs={"_strict_response_validation": True})
    ask = {"model": "org/tiny", "prompt": "p", "logprobs": 1}
    assert client.completions.create(**ask).choices[0].logprobs.tokens == ["a", "b", "</s>"]
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(server.openai.completions.create(stream=True, stream_options=usage, **ask))
    assert "".join(choice.text for chunk in chunks for choice in chunk.choices) == "ab"
    assert all(chunk.usage.prompt_tokens == 2 for chunk in chunks)
    for chunk in map(Completion.to_dict, chunks):
        # The SDK's type has no room for the null that OpenAI too sends before the last chunk.
        for choice in chunk["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        Completion.model_validate(chunk, strict=True)


def test_harmless_spellings_are_accepted(server):
    text = {"type": "text", "json_schema": None}
    spellings = {"max_tokens": 2.0, "top_k": 40.0, "logprobs": False, "response_format": text}
    status, reply = server.post(COMPLETE, prompt="a", n=2, best_of=2, **spellings)
    assert status == 200
    assert [(each["text"], each["logprobs"]) for each in reply["choices"]] == [("xx", None)] * 2


def test_stop_strings(server):
    server.script(WORDS["aE"], ord("N"), WORDS["Db"])
    assert both_ways(server, stop="END") == ("a", "stop")
    assert both_ways(server, stop="END", max_tokens=3) == ("a", "stop")
    assert both_ways(server, stop="END", max_tokens=2) == ("aEN", "length")
    server.script(WORDS["aE"], ord("N"))
    assert both_ways(server, stop=["END", ""], max_tokens=3) == ("aENx", "length")


def test_stop_tokens(server):
    server.script(ord("a"), END_OF_TURN, ord("b"))
    assert both_ways(server) == ("a", "stop")
    assert both_ways(server, ignore_eos=True, max_tokens=4) == ("abx", "length")
    assert both_ways(server, ignore_eos=True, stop_token_ids=[ord("b")]) == ("a", "stop")


def test_split_characters_and_ids_past_the_tokenizer(server):
    server.script(1000, *"😀😀".encode())
    assert both_ways(server, max_tokens=7) == ("😀\ufffd", "length")


def test_echo_with_logprobs_as_evaluation_harnesses_send_it(server):
    server.script(EOS)
    prompts = [[*b"ab", 0xC3, 0xA9, *b"c"], [*b"z" * 63]]
    for _ in ("cold", "in the prefix cache"):
        _, reply = server.post(
            COMPLETE, prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1
        )
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            ids = [*prompt, EOS]
            expected = [hashed_logprob(ids[:at], ids[at]) for at in range(1, len(ids))]
            assert choice["logprobs"]["token_logprobs"] == [None, *expected]
    first = reply["choices"][0]
    assert first["text"] == "abéc"
    assert first["logprobs"]["tokens"] == ["a", "b", "bytes:\\xc3", "bytes:\\xa9", "c", "</s>"]
    assert first["logprobs"]["text_offset"] == [0, 1, 2, 2, 3, 4]
    assert first["logprobs"]["top_logprobs"][:2] == [None, {"A": 0, "b": hashed_logprob(b"a", 98)}]


def test_echo_of_a_text_and_of_a_prompt_that_fills_the_context(server):
    assert both_ways(server, echo=True, max_tokens=2) == ("pxx", "length")
    _, reply = server.post(COMPLETE, prompt="y" * 63, echo=True, logprobs=0, max_tokens=0)
    assert reply["choices"][0]["text"] == "y" * 63 and reply["usage"]["completion_tokens"] == 0
    assert reply["choices"][0]["logprobs"]["text_offset"] == [0, *range(63)]


def test_chat_logprobs(server):
    server.script(0xC3, 0xA9)
    reply = server.openai.chat.completions.create(
        model="org/tiny", messages=HI, max_tokens=2, logprobs=True, top_logprobs=2
    )
    content = ChatCompletion.model_validate(reply.to_dict()).choices[0].logprobs.content
    assert [entry.bytes for entry in content] == [[0xC3], [0xA9]]
    assert content[0].logprob == hashed_logprob(server.prompts[0], 0xC3)
    assert [(top.token, top.logprob) for top in content[1].top_logprobs] == [("A", 0), ("B", -0.5)]
    with server.openai.chat.completions.stream(
        model="org/tiny", messages=HI, stop="x", logprobs=True, top_logprobs=20, n=2
    ) as stream:
        for choice in stream.get_final_completion().choices:
            assert [entry.bytes for entry in choice.logprobs.content] == [[0xC3], [0xA9], [120]]
            assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {20}


def test_sampling_options_reach_the_engine_and_a_prompt_counts_once(server):
    _, reply = server.post(
        COMPLETE,
        prompt=["a", "bc"],
        n=2,
        max_tokens=1,
        seed=-5,
        temperature=0.5,
        top_k=-1,
        top_p=0.9,
    )
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 4)
    assert server.metric("prompt_tokens_total") == 5
    asked = [row.sampling for plan in server.executor.plans for row in plan.rows]
    assert [each.choice for each in asked] == [0, 1, 0, 1]
    assert {(s.temperature, s.top_k, s.top_p) for s in asked} == {(0.5, 0, 0.9)}
    assert asked[0].seed == asked[1].seed != asked[2].seed == asked[3].seed
    for _ in range(2):
        server.post(COMPLETE, prompt="a", max_tokens=1)
    assert len({plan.rows[0].sampling.seed for plan in server.executor.plans[-2:]}) == 2


def test_the_context_limit(server):
    status, reply = server.post(COMPLETE, prompt=[1] * 70, stream=True)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    status, reply = server.post(COMPLETE, prompt=[1] * 60, max_tokens=10)
    assert status == 400 and all(n in reply["error"]["message"] for n in ("64", "60", "10"))
    assert server.post(COMPLETE, prompt=[1] * 60)[1]["usage"]["completion_tokens"] == 4
    assert server.post(CHAT, messages=HI)[1]["usage"]["total_tokens"] == 64


BAD_REQUESTS = [
    (COMPLETE, b"{", 400, "Invalid JSON"),
    (COMPLETE, b"[]", 400, "JSON object"),
    (COMPLETE, b'{"prompt": "\xff"}', 400, "Invalid JSON"),
    (COMPLETE, b'{"prompt": "\\ud80"}', 400, "Invalid JSON"),
    (COMPLETE, b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    (COMPLETE, b'{"prompt": "' + b"a" * 2**24 + b'"}', 413, "--max-request-bytes"),
    (COMPLETE, {}, 400, "prompt: Field required"),
    (COMPLETE, {"prompt": []}, 400, "empty"),
    (COMPLETE, {"prompt": [1, "a"]}, 400, "prompt: must be"),
    (COMPLETE, {"prompt": [True]}, 400, "prompt: must be"),
    (COMPLETE, {"prompt": [1001]}, 400, "token id 1001"),
    (COMPLETE, {"prompt": [[1], [-1]]}, 400, "token id -1"),
    (COMPLETE, {"prompt": [2**70]}, 400, "outside the vocabulary"),
    (COMPLETE, {"prompt": "a" * 2**22}, 400, "characters"),
    (COMPLETE, {"prompt": "a", "max_tokens": -1}, 400, "max_tokens"),
    (COMPLETE, {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens"),
    (COMPLETE, {"prompt": "a", "top_p": 1.5}, 400, "top_p"),
    (COMPLETE, {"prompt": "a", "logprobs": 21}, 400, "logprobs"),
    (COMPLETE, {"prompt": "a", "stop": [1]}, 400, "stop.0"),
    (COMPLETE, {"prompt": "a", "n": 10**12}, 400, "completions"),
    (COMPLETE, {"prompt": "a", "n": 200}, 400, "holds at most 104"),
    (COMPLETE, {"prompt": "a", "model": "gpt-4"}, 404, "'org/tiny' is"),
    (COMPLETE, {"prompt": "a", "presence_penalty": 3}, 400, "presence_penalty"),
    (COMPLETE, {"prompt": "a", "lora_path": "mine"}, 400, "lora_path is not supported"),
    (COMPLETE, {"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
    (COMPLETE, {"prompt": "a", "max_tokens": 1.5}, 400, "max_tokens"),
    (CHAT, {"messages": HI * 10_001}, 400, "at most 10000"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "messages.0.role"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "needs content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
    (CHAT, {"messages": HI, "tools": [{"type": "function"}]}, 400, "tools.0.function: Field req"),
    (CHAT, {"messages": HI, "tools": [{"type": "custom"}]}, 400, "tools.0.custom: Field req"),
    (CHAT, {"messages": HI, "tools": [F, F]}, 400, "'f' is given twice"),
    (CHAT, {"messages": HI, "tools": [{"function": {"name": 'a"b'}}]}, 400, "needs a name"),
    (CHAT, {"messages": HI, "tool_choice": F}, 400, "'f', which is not among"),
    (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "needs tools"),
    (CHAT, {"messages": HI, "tool_choice": "any"}, 400, "tool_choice: must be"),
    (CHAT, {"messages": HI, "tool_choice": {"type": "allowed_tools"}}, 400, "allowed_tools: Field"),
    (CHAT, {"messages": HI, "tool_choice": {"function": {}}}, 400, "tool_choice.function.name"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "tool_calls.0.function"),
    (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "1"}}]}, 400, "audio is not"),
    (CHAT, {"messages": HI, "functions": [{"name": "f"}]}, 400, "functions is not supported"),
    (CHAT, {"messages": HI, "modalities": ["audio"]}, 400, "modalities is not supported"),
    (CHAT, {"messages": HI, "chat_template_kwargs": {"messages": []}}, 400, "cannot set messages"),
    (
        CHAT,
        {"messages": HI, "add_generation_prompt": True, "continue_final_message": True},
        400,
        "cannot both be true",
    ),
    (CHAT, {"messages": HI, "top_logprobs": 2}, 400, "needs logprobs"),
    ("/v1/models/org/other", None, 404, "'org/other' is not served"),
    (CHAT, None, 405, "Method Not Allowed"),
    ("/v1/embeddings", {}, 404, "/v1/embeddings"),
]


def test_bad_input_is_named_and_reaches_no_step(server, subtests):
    for path, body, expected, cause in BAD_REQUESTS:
        with subtests.test(cause):
            status, text = server.fetch(path, body)
            error = json.loads(text)["error"]
            assert status == expected and cause in error["message"]
            assert error.keys() == {"message", "type", "param", "code"}
    assert server.executor.plans == []
    assert both_ways(server, max_tokens=2) == ("xx", "length")


def test_metrics_count_what_was_served(server):
    for _ in range(2):
        server.post(COMPLETE, prompt=[1] * 10, max_tokens=3)
    expected = {
        "prompt_tokens_total": 20,
        "generated_tokens_total": 6,
        "prefix_cache_queries_total": 20,
        "prefix_cache_hits_total": 8,
        "time_to_first_token_seconds_count": 2,
        "requests_running": 0,
    }
    assert {name: server.metric(name) for name in expected} == pytest.approx(expected)
    assert server.metric("requests_total", finish_reason="length") == 2
