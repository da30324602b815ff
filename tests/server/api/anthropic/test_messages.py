"""/v1/messages, with Anthropic's own package over a socket. Ids below 256 are bytes."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.shared import ErrorResponse

from slipstream_engine.contract import NO_TOKEN
from tests.support.live import wait_until
from tests.support.tiny_model import BOS, EOS

PATH = "/v1/messages"
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}{# <think></think> #}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}/no_think{% endif %}{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's", "input_schema": CITY}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "day": "Monday"}}</tool_call>'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
ASK = {"model": "org/tiny", "max_tokens": 300}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def client_of(server, **keys):
    keys = keys or {"api_key": "none"}
    return anthropic.Anthropic(base_url=server.url, max_retries=0, **keys)


@pytest.fixture
def server(start):
    shape = {"max_model_len": 2048, "page_count": 2048, "max_step_tokens": 256}
    server = start(shape=shape, chat_template=TEMPLATE)
    server.client = client_of(server)

    def say(text, *ending):
        server.prompts.clear()
        server.script(*text.encode(), *ending or [EOS])

    server.say = say
    server.prompt = lambda: "".join(
        server.service.tokenizer.token_bytes(x).decode() for x in server.prompts[-1]
    )
    return server


def gist(message):
    keys = {"type", "text", "thinking", "signature", "name", "input"}
    blocks = [block.model_dump(include=keys) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def both_ways(server, **body):
    """The whole reply, after checking that it and the events fit the types, and agree."""
    body = ASK | {"messages": HI} | body
    whole = server.client.messages.with_raw_response.create(**body)
    whole = Message.model_validate_json(whole.http_response.read(), strict=True)
    with server.client.messages.stream(**body) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    kinds = ""
    for block in server.fetch(PATH, body | {"stream": True})[1].removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        event = EVENT.validate_json(data.removeprefix("data: "), strict=True)
        assert name == f"event: {event.type}"
        kinds += "" if event.type == "content_block_delta" else f"{event.type} "
    blocks = "content_block_start content_block_stop " * len(whole.content)
    assert kinds == f"message_start {blocks}message_delta message_stop "
    return whole


def test_an_answer_streams_and_reports_the_tokens_that_were_counted(server):
    server.say("Hé there")
    asked = {"model": "org/tiny", "system": "Be brief.", "messages": HI, "tools": [WEATHER]}
    count = server.client.messages.count_tokens(**asked).input_tokens
    with server.client.messages.stream(max_tokens=50, **asked) as stream:
        texts, first = list(stream.text_stream), stream.get_final_message()
    assert "".join(texts) == "Hé there" and len(texts) > 1 and first.stop_reason == "end_turn"
    assert first.usage.input_tokens == count == len(server.prompts[0])
    assert first.usage.output_tokens == len("Hé there".encode()) + 1
    opening = next(iter(server.client.messages.create(max_tokens=50, stream=True, **asked)))
    usage = opening.message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == count > 9 * usage.input_tokens


def test_a_tool_round_trip_with_thinking(server):
    server.say(f"<think>Hm</think>I will look.{CALL}{CALL}")
    asked = {"tools": [WEATHER], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = both_ways(server, **asked)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm", "I will look.", "tool_use")
    assert [x.input for x in calls] == [{"city": "Oslo", "day": "Monday"}] * 2
    assert thought.signature and calls[0].id != calls[1].id
    results = [
        {"type": "text", "text": "Go on."},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Rain"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [IMAGE], "is_error": True},
    ]
    history = [*HI, first.to_param(), {"role": "user", "content": results}]
    server.say("It rains.")
    second = server.client.messages.create(**ASK, **asked, messages=history)
    assert (second.content[0].text, second.stop_reason) == ("It rains.", "end_turn")
    assert server.prompt().endswith(
        f"[user]Hi[assistant](Hm)I will look.{CALL}{CALL}[tool]Rain"
        "[tool]Error:\n\n[image left out: you can read only text][user]Go on.[assistant]"
    )


def test_a_picture_is_left_out_only_straight_after_a_result(server):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a"}
    picture = {"role": "user", "content": [IMAGE]}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result, IMAGE]}]
    server.say("Yes")
    reply = server.client.messages.create(**ASK, messages=[*HI, *turns, picture])
    assert server.prompt().count("[image left out") == 2
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.4\.content\.0: .*'image'"):
        server.client.messages.create(**ASK, messages=[*HI, *turns, reply.to_param(), picture])


def test_a_coding_agents_request_is_served_and_its_prefix_is_cached(server):
    server.say("Done")
    cached = {"cache_control": {"type": "ephemeral"}}
    note = {"type": "document", "title": "T", "source": {"type": "text", "data": "Notes"}}

    def ask(checksum, user):
        system = [f"x-anthropic-billing-header: cch={checksum};", "You code.", "Be brief."]
        return server.client.beta.messages.create(
            model="org/tiny",
            max_tokens=32_000,
            timeout=60,
            betas=["interleaved-thinking-2025-05-14"],
            system=[{"type": "text", "text": x} | cached for x in system],
            messages=[*HI, {"role": "user", "content": [note | cached]}],
            tools=[WEATHER | cached, SEARCH],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": user},
        )

    hits = [ask(*x).usage.cache_read_input_tokens for x in [(1, "a"), (2, "a"), (2, "b")]]
    assert hits[0] == hits[2] == 0 and hits[1] >= len(server.prompts[0]) - 4
    assert server.prompt().endswith("[system]You code.\n\nBe brief.[user]Hi\n\nT\nNotes[assistant]")
    assert "web_search" not in server.prompt() and "Today" in server.prompt()


def test_each_way_to_end_has_its_stop_reason(server):
    def ending(**body):
        reply = both_ways(server, **body)
        return reply.content[-1].text, reply.stop_reason, reply.stop_sequence

    server.say("one, two; three")
    assert ending(stop_sequences=["three", "o;"]) == ("one, tw", "stop_sequence", "o;")
    assert ending(max_tokens=3) == ("one", "max_tokens", None)
    assert ending(max_tokens=0) == ("", "max_tokens", None)
    full = [{"role": "user", "content": "." * (2046 - len(server.prompts[0]) + len("Hi"))}]
    assert ending(messages=full) == ("on", "model_context_window_exceeded", None)
    server.say("ab", BOS, EOS)
    special = server.service.tokenizer.token_bytes(BOS).decode()
    assert ending(stop_sequences=[special]) == ("ab", "stop_sequence", special)
    assert ending(stop_sequences=[f"b{special}"]) == ("a", "stop_sequence", f"b{special}")
    server.say(CALL)
    cut = both_ways(server, tools=[WEATHER], max_tokens=CALL.index('day"}'))
    assert (cut.content[0].input, cut.stop_reason) == ({"city": "Oslo"}, "max_tokens")
    server.say(f"So.{CALL}")
    assert ending(tools=[WEATHER], max_tokens=len("So.") + CALL.index("ther"))[0] == "So."


def test_thinking_is_off_unless_asked_for_and_can_be_omitted(server):
    for asked in ({}, {"thinking": {"type": "disabled"}}):
        server.say("Yes")
        both_ways(server, **asked)
        assert server.prompt().endswith("/no_think")
    server.say("<think>Hm</think>Yes")
    thought, text = both_ways(server, thinking={"type": "adaptive", "display": "omitted"}).content
    assert (thought.thinking, text.text) == ("", "Yes") and server.prompt().endswith("[assistant]")


def test_a_final_assistant_turn_is_continued(server):
    server.say(" there")
    reply = both_ways(server, messages=[*HI, {"role": "assistant", "content": "Hello"}])
    assert reply.content[0].text == " there" and server.prompt().endswith("[assistant]Hello")


def test_a_begun_answer_cannot_have_a_format(server):
    begun = [*HI, {"role": "assistant", "content": "{"}]
    config = {"format": {"type": "json_schema", "schema": CITY}}
    with pytest.raises(anthropic.BadRequestError, match="cannot be a begun answer"):
        both_ways(server, messages=begun, output_config=config)


def test_tool_choices_and_formats_are_enforced(server):
    server.say("<to", *[EOS] * 300)  # It would stop at once, were it not for the grammar.
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        (call,) = both_ways(server, tools=[WEATHER], tool_choice=choice).content
        assert call.name == "weather" and list(call.input) == ["city"]
    server.say("{", *[EOS] * 300)
    reply = both_ways(server, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert list(json.loads(reply.content[0].text)) == ["city"]
    server.say(CALL * 2)
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(both_ways(server, tools=[WEATHER], tool_choice=one).content) == 1
    assert (
        both_ways(server, tools=[WEATHER], tool_choice={"type": "none"}).stop_reason == "end_turn"
    )


def test_bad_input_is_named_in_anthropics_shape(server):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    for body, status, words in [
        ({"max_tokens": None}, 400, "max_tokens: Field required"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "'image' is not supported"),
        ({"messages": [{"role": "user", "content": [call]}]}, 400, "needs the role assistant"),
        ({"messages": [*HI, {"role": "assistant", "content": [call]}]}, 400, "no tool_result"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
            400,
            "tool_use_id",
        ),
        ({"messages": [{"role": "user", "content": [3]}]}, 400, "an object with a type"),
        ({"messages": [{"role": "user", "content": "." * 3000}]}, 400, "prompt is too long"),
        ({"system": 3}, 400, "system: must be a text"),
        ({"tools": [{"name": "f"}]}, 400, "tools.0: a tool needs input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, 400, "not among"),
        (
            {"tools": [WEATHER, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            400,
            "built-in tools are not supported",
        ),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, 400, "built-in tools are not"),
        ({"thinking": {"type": "adaptive", "display": "omited"}}, 400, "thinking.display"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers is not supported"),
        ({"stop_sequences": ["a"] * 999}, 400, "--max-stop-strings"),
        ({"n": 2}, 400, "n is not supported"),
        ({"temprature": 1}, 400, "did you mean temperature"),
        ({"model": "claude"}, 404, "not served here"),
    ]:
        found, reply = server.post(PATH, **ASK | {"messages": HI} | body)
        error = ErrorResponse.model_validate(reply, strict=True).error
        assert found == status and words in error.message, error
        assert error.type == ("not_found_error" if status == 404 else "invalid_request_error")
    assert server.post(f"{PATH}/batches")[1]["error"]["type"] == "not_found_error"


def test_the_key_comes_in_either_header(start):
    server, body = start(api_key="KEY"), ASK | {"messages": HI, "max_tokens": 1}
    both = {"x-api-key": "KEY", "Authorization": "Bearer other"}
    assert server.send(PATH, both, **body).getresponse().status == 200
    for keys in ({"api_key": "KEY"}, {"auth_token": "KEY"}):
        assert client_of(server, **keys).messages.create(**body)._request_id
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client_of(server, api_key="other").messages.create(**body)
    error = ErrorResponse.model_validate(raised.value.body)
    assert (error.error.type, error.request_id) == ("authentication_error", raised.value.request_id)
    assert server.post(PATH, **body)[0] == 401


def test_overload_a_failure_in_a_stream_and_a_hang_up(start):
    server = start(shape={"max_sequences": 1}, max_queued=0)
    create, body = client_of(server).messages.create, ASK | {"messages": HI}
    server.executor.unblocked.clear()
    with create(stream=True, **body), pytest.raises(anthropic.RateLimitError, match="rate_limit"):
        create(**body)
    wait_until(lambda: server.metric("requests_total"))
    server.executor.unblocked.set()
    wait_until(server.is_empty)
    server.script(*b"ab", NO_TOKEN)
    with pytest.raises(anthropic.APIStatusError, match=r"not finite.*api_error"):
        list(create(stream=True, **body))
