"""/v1/responses, over real sockets. The tokenizer's ids below 256 are bytes."""

import http.client
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.live import wait_until
from tests.support.tiny_model import BOS, EOS, TEMPLATE

PATH = "/v1/responses"
ROOMY = {"max_model_len": 2048, "page_count": 2048, "max_step_tokens": 256}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
TIME, DATE = ({"type": "function", "name": name} for name in ("time", "date"))


class City(pydantic.BaseModel):
    name: str


def call(name, city):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'name': city}})}\n</tool_call>"


@pytest.fixture
def server(start):
    server = start(shape=ROOMY)
    server.say = lambda text: server.script(*text.encode(), EOS)
    return server


def stream(server, **body):
    status, text = server.fetch(PATH, body | {"stream": True})
    assert status == 200, text
    events = []
    for number, block in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        EVENT.validate_python(event, strict=True)
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
    assert events[0]["type"] == "response.created" and events[0]["response"]["output"] == []
    assert events[-1]["type"] == f"response.{events[-1]['response']['status']}"
    return events


def gist(item):
    text = (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )
    return item["type"], text, item["status"]


def both_ways(server, **body):
    """The whole reply, after checking that a stream's events build the same."""
    status, reply = server.post(PATH, **body)
    assert status == 200, reply
    Response.model_validate(reply, strict=True)
    events = stream(server, **body)
    final = events[-1]["response"]
    assert (final["id"], final["status"]) == (events[0]["response"]["id"], reply["status"])
    assert [*map(gist, final["output"])] == [*map(gist, reply["output"])]
    for index, item in enumerate(final["output"]):
        added, *inner, done = (each for each in events if each.get("output_index") == index)
        assert added["item"]["id"] == item["id"] and done["item"] == item
        assert {each["item_id"] for each in inner} == {item["id"]}
        assert "".join(each.get("delta", "") for each in inner) == gist(item)[1]
    return reply


def test_a_text_with_instructions_and_usage(server):
    server.say("hé")
    reply = both_ways(server, input="hi", instructions="Be brief.", metadata={"a": "b"}, top_p=0.5)
    assert server.prompts == [[BOS, *b"[system]Be brief.[user]hi[assistant]"]]
    assert [*map(gist, reply["output"])] == [("message", "hé", "completed")]
    assert (reply["status"], reply["metadata"], reply["top_p"]) == ("completed", {"a": "b"}, 0.5)
    usage = server.openai.responses.create(input="hi", instructions="Be brief.").usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (37, 4, 41)
    assert usage.input_tokens_details.cached_tokens == 36


def test_the_order_of_events(server):
    server.say("a")
    assert [event["type"].removeprefix("response.") for event in stream(server, input="hi")] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]


def test_an_answer_that_is_cut_short_or_empty(server):
    reply = both_ways(server, input="hi", max_output_tokens=2)
    assert (reply["status"], reply["max_output_tokens"]) == ("incomplete", 2)
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [*map(gist, reply["output"])] == [("message", "xx", "incomplete")]
    server.say("")
    assert [*map(gist, both_ways(server, input="hi")["output"])] == [("message", "", "completed")]


def test_parse_and_stream_hold_an_answer_to_its_format(server):
    server.say('{"name":"Rome"} and more')
    assert server.openai.responses.parse(input="?", text_format=City).output_parsed.name == "Rome"
    with server.openai.responses.stream(model="org/tiny", input="?", text_format=City) as events:
        assert events.get_final_response().output_parsed.name == "Rome"
    server.say('x"a":1} and more')
    schema = {"type": "json_schema", "name": "seven", "schema": {"const": 7}}
    for asked, answer in ((schema, 7), ({"type": "json_object"}, {"a": 1})):
        reply = both_ways(server, input="!", text={"format": asked})
        assert json.loads(gist(reply["output"][0])[1]) == answer
        assert reply["text"] == {"format": asked}


def test_calls_are_items_and_can_be_sent_back(server):
    server.say(f"Wait.\n{call('weather', 'Rome')}\n{call('weather', 'Oslo')}")
    output = both_ways(server, input="?", tools=[WEATHER])["output"]
    assert [*map(gist, output)] == [
        ("message", "Wait.", "completed"),
        ("function_call", '{"name": "Rome"}', "completed"),
        ("function_call", '{"name": "Oslo"}', "completed"),
    ]
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": result}
        for item, result in zip(
            output[1:], ("sun", [{"type": "input_text", "text": "snow"}]), strict=True
        )
    ]
    history = [{"role": "user", "content": "!"}, *output, *results]
    server.openai.responses.create(input=history, tools=[WEATHER], max_output_tokens=1)
    assert bytes(server.prompts[-1][1:]).decode().partition("[user]!")[2] == (
        f"[assistant]Wait.\n{call('weather', 'Rome')}\n{call('weather', 'Oslo')}[user]"
        "<tool_response>\nsun\n</tool_response>\n<tool_response>\nsnow\n</tool_response>[assistant]"
    )


def test_a_call_that_is_not_json_is_incomplete_even_if_another_follows(server):
    server.say(call("weather", "Rome").replace('"Rome"', "'Rome'") + call("weather", "Oslo"))
    output = both_ways(server, input="?", tools=[WEATHER])["output"]
    assert [item["status"] for item in output] == ["incomplete", "completed"]


def test_the_clients_helpers_parse_a_call(server):
    server.say(call("City", "Rome"))
    asked = {"model": "org/tiny", "input": "?", "tools": [openai.pydantic_function_tool(City)]}
    with server.openai.responses.stream(**asked) as events:
        streamed = events.get_final_response()
    for reply in (streamed, server.openai.responses.parse(**asked)):
        assert [item.parsed_arguments for item in reply.output] == [City(name="Rome")]


@pytest.mark.parametrize(
    ("choice", "name"),
    [("none", None), ("required", "date"), (TIME, "time")],
)
def test_tool_choice_overrules_the_model(server, choice, name):
    server.say(call("time", "Rome") if choice == "none" else "No.")
    reply = both_ways(server, input="?", tools=[TIME, DATE], tool_choice=choice)
    assert [item.get("name") for item in reply["output"]] == [name]
    assert reply["tool_choice"] == choice


def test_thinking_is_an_item_that_reaches_the_template_again(start, monkeypatch):
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = TEMPLATE.replace("{{ m.content }}", thought + "{{ m.content }}")
    template += "{{ reasoning_effort }}"
    monkeypatch.setattr(
        "slipstream_server.text.templates.chat_template._from_json", lambda *_: template
    )
    server = start(shape=ROOMY)
    server.script(*b"<think>hm</think>Yes", EOS)
    reply = both_ways(server, input="?")
    assert [*map(gist, reply["output"])] == [
        ("reasoning", "hm", "completed"),
        ("message", "Yes", "completed"),
    ]
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == len("<think>hm")
    history = [
        {"role": "developer", "content": "b"},
        *reply["output"],
        {"role": "user", "content": "c"},
    ]
    server.post(PATH, instructions="a", input=history, reasoning={"effort": "low"})
    expected = b"[system]a\n\nb[assistant]<think>hm</think>Yes[user]c[assistant]low"
    assert server.prompts[-1] == [BOS, *expected]


def test_a_failure_ends_a_stream_with_what_was_said(server):
    server.executor.next_token = lambda context: ord("x") // (len(context) < 26)
    response = stream(server, input="hi")[-1]["response"]
    assert response["status"] == "failed" and "by zero" in response["error"]["message"]
    assert [item["status"] for item in response["output"]] == ["incomplete"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_hang_up_aborts(server, streamed):
    server.executor.unblocked.clear()
    connection = http.client.HTTPConnection(server.address, timeout=30)
    connection.request("POST", PATH, json.dumps({"input": "hi", "stream": streamed}))
    wait_until(lambda: server.executor.blocked)
    connection.close()
    wait_until(lambda: server.metric("requests_total", finish_reason="abort") == 1)


def test_values_that_ask_for_nothing_are_accepted(server):
    harmless = {"store": True, "background": False, "truncation": "disabled", "conversation": None}
    include = ["reasoning.encrypted_content"]
    reply = both_ways(server, input="hi", max_output_tokens=1, include=include, **harmless)
    assert reply["store"] is False


def part(kind):
    return {"input": [{"role": "user", "content": [{"type": kind}]}]}


BAD_REQUESTS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
    ({"conversation": {"id": "conv_1"}}, "conversation is not supported"),
    ({"background": True}, "background is not supported"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt is not supported"),
    ({"truncation": "auto"}, "truncation is not supported"),
    ({"n": 2}, "n is not supported"),
    ({"include": ["message.output_text.logprobs"]}, "output_text.logprobs is not supported"),
    ({"tools": [{"type": "fuction", "name": "f"}]}, "did you mean function?"),
    ({"tools": [{"type": "function"}]}, "tools.0.name"),
    ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
    ({"tool_choice": "any"}, "tool_choice: must be"),
    ({"tool_choice": {"type": "function", "name": "f"}}, "not among the tools"),
    ({"text": {"format": {"type": "json_schema"}}}, "needs the key schema"),
    ({"max_output_tokens": -1}, "max_output_tokens"),
    ({"max_output_tokens": 5000}, "maximum context length"),
    ({"input": None}, "input: Field required"),
    ({"input": []}, "input is empty"),
    ({"input": [{"content": "a"}]}, "input.0: a message item needs role"),
    ({"input": [{"type": "function_call_output", "call_id": "a"}]}, "needs output"),
    ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference' is not supported"),
    (part("input_text"), "needs a string"),
    *((part(kind), kind) for kind in ("input_image", "input_file", "input_audio")),
]


def test_bad_input_is_named_and_reaches_no_step(server, subtests):
    for body, cause in BAD_REQUESTS:
        with subtests.test(cause):
            status, reply = server.post(PATH, **{"input": "hi", "stream": True} | body)
            assert status == 400 and cause in reply["error"]["message"]
    assert server.executor.plans == []
