"""The tools that coding agents send, with every reply checked by the openai package's types."""

import contextlib
import json
import typing

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseInputItemParam, ToolParam

from slipstream_server.service import unknown_keys
from tests.server.api.openai.test_responses import PATH, both_ways, gist
from tests.server.api.openai.test_tools import CHAT, HI, Model, spelled

TIME, DATE = ({"type": "function", "name": name} for name in ("time", "date"))
SEARCH = {"type": "web_search"}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /.*/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files.", "format": LARK}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [TIME, PATCH]}
TEXT = '+print("é\\n")\n'
PATCHING = ("patch", json.dumps({"input": TEXT}, ensure_ascii=False))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Model(stack, tmp_path_factory.mktemp("model"), "HERMES", False)


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(unknown_keys, "_logged", set())


def in_chat(tool):
    keys = {key: value for key, value in tool.items() if key != "type"}
    return {"type": tool["type"]} | ({tool["type"]: keys} if keys else {})


def respond(model, *calls, **body):
    model.will_say(spelled("HERMES", *calls))
    return both_ways(model.server, **{"input": "hi", "max_output_tokens": 300} | body)


def names(reply):
    return [(item.get("namespace"), item.get("name")) for item in reply["output"]]


def types_in(union):
    """The value of `type` in each of the package's TypedDicts."""
    hints = (typing.get_type_hints(each)["type"] for each in typing.get_args(union))
    return {name for hint in hints for name in typing.get_args(hint) if isinstance(name, str)}


def test_built_in_tools_are_left_out_and_each_is_logged_once(model, caplog):
    kinds = types_in(ToolParam) - {"custom", "function", "namespace"}
    tools = [TIME, *({"type": kind, "authorization": "secret"} for kind in kinds)]
    reply = respond(model, ("time", "{}"), tools=[*tools, {"type": "a secret\nline"}])
    assert names(reply) == [(None, "time")] and [x["name"] for x in reply["tools"]] == ["time"]
    assert "time" in model.prompt and "web_search" not in model.prompt
    answer = model.answer(spelled("HERMES", ("time", "{}")), tools=[in_chat(TIME), SEARCH])
    assert answer[2] == [("time", "{}")]
    assert {caplog.text.count(f"built-in tool {kind},") for kind in kinds} == {1}
    assert "secret" not in caplog.text


def test_a_built_in_tool_cannot_be_forced(model):
    allowed = {"mode": "required", "tools": [SEARCH]}
    for path, body in (
        (PATH, {"tools": [TIME, SEARCH], "tool_choice": SEARCH}),
        (PATH, {"tools": [SEARCH], "tool_choice": "required"}),
        (PATH, {"tools": [TIME, SEARCH], "tool_choice": {"type": "allowed_tools"} | allowed}),
        (CHAT, {"tools": [SEARCH], "tool_choice": SEARCH}),
    ):
        given = {"input": "hi"} if path == PATH else {"messages": HI}
        status, reply = model.server.post(path, **given, **body)
        assert (status, reply["error"]["param"]) == (400, "tool_choice")
        assert "not supported" in reply["error"]["message"]


def test_calls_in_a_namespace_say_so_and_can_be_sent_back(model):
    calls = [("crm.time", "{}"), ("time", "{}"), ("crm.patch", PATCHING[1])]
    reply = respond(model, *calls, tools=[TIME, CRM])
    assert names(reply) == [("crm", "time"), (None, "time"), ("crm", "patch")]
    assert model.prompt.count("Customers.") == 1
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "done"}
        for item in reply["output"]
    ]
    respond(model, input=[*HI, *reply["output"], *results], tools=[TIME, CRM])
    for name, arguments in calls:
        assert f'{{"name": "{name}", "arguments": {arguments}}}' in model.prompt
    assert model.prompt.count("done") == 3
    for name in ("time", "crm.time"):
        forced = respond(model, *calls, tools=[DATE, CRM], tool_choice=TIME | {"name": name})
        assert names(forced) == [("crm", "time")]


def test_a_custom_tools_input_is_plain_text(model, caplog):
    reply = respond(model, PATCHING, ("time", "{}"), PATCHING, tools=[PATCH, TIME])
    custom = ("custom_tool_call", TEXT, "completed")
    assert [*map(gist, reply["output"])] == [custom, ("function_call", "{}", "completed"), custom]
    assert "Begin Patch" in model.prompt and caplog.text.count("custom tool's grammar") == 1
    cut = respond(model, PATCHING, tools=[PATCH], max_output_tokens=47)
    ((_, text, status),) = map(gist, cut["output"])
    assert status == "incomplete" and text and TEXT.startswith(text)

    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "1|23"}}
    named = {"type": "custom", "name": "patch"}
    forced = respond(model, ("patch", '{"input": "2x'), tools=[digits], tool_choice=named)
    assert forced["output"][0]["input"] == "23"


def test_a_chat_has_custom_tools_too(model):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: /.*/"}}
    body = {"messages": HI, "tools": [in_chat(PATCH | {"format": grammar})]}
    model.will_say(spelled("HERMES", PATCHING))
    choice = ChatCompletion.model_validate(model.server.post(CHAT, **body)[1]).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.custom.input, choice.finish_reason) == (TEXT, "tool_calls")
    deltas = [event["choices"][0]["delta"] for event in model.server.events(CHAT, **body)]
    assert [x["custom"] for delta in deltas for x in delta.get("tool_calls", ())] == [
        {"name": "patch", "input": TEXT}
    ]
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    model.answer("", messages=[*HI, choice.message.to_dict(), result])
    assert PATCHING[1] in model.prompt


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_an_allowed_tool_is_called(model, mode):
    allowed, tools = {"mode": mode, "tools": [DATE, SEARCH]}, [TIME, DATE, SEARCH]
    choice = {"type": "allowed_tools"} | allowed
    in_a_chat = in_chat(choice | {"tools": list(map(in_chat, allowed["tools"]))})
    for said in ("date", "time"):
        expected = ["date"] if said == "date" or mode == "required" else []
        reply = respond(model, (said, "{}"), tools=tools, tool_choice=choice)
        assert [name for _, name in names(reply) if name] == expected
        assert reply["tool_choice"] == choice
        text = spelled("HERMES", (said, "{}"))
        calls = model.answer(text, tools=list(map(in_chat, tools)), tool_choice=in_a_chat)[2]
        assert [name for name, _ in calls] == expected
    status, reply = model.server.post(PATH, input="hi", tools=[TIME], tool_choice=choice)
    assert status == 400 and "'date', which is not among the tools" in reply["error"]["message"]
    whole = choice | {"tools": [{"type": "namespace", "name": "crm"}]}
    respond(model, ("crm.time", "{}"), tools=[DATE, CRM], tool_choice=whole)
    assert "crm.patch" in model.prompt and "date" not in model.prompt


def test_a_history_with_built_in_tools_items_is_served(model, caplog):
    ours = {"message", "reasoning", "function_call", "custom_tool_call"}
    ours |= {"function_call_output", "custom_tool_call_output"}
    with_tools = {"additional_tools", "tool_search_output"}
    refused = {"compaction", "compaction_trigger", "configuration_update"}
    kinds = types_in(ResponseInputItemParam) - ours - with_tools - refused
    items = [{"type": kind} for kind in kinds]
    items += [{"type": kind, "tools": [TIME, DATE]} for kind in with_tools]
    reply = respond(model, ("date", "{}"), input=[*HI, *items], tools=[TIME])
    assert names(reply) == [(None, "date")] and "web_search_call" in kinds
    assert {caplog.text.count(f"input item {kind},") for kind in kinds} == {1}
    for kind in (*refused, "input_text"):
        assert model.server.post(PATH, input=[*HI, {"type": kind}])[0] == 400


def test_the_model_is_told_of_a_picture_in_a_tools_result(model, caplog):
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    parts = [
        {"type": "input_text", "text": "Here:"},
        {"type": "input_image", "image_url": "data:,"},
    ]
    result = {"type": "function_call_output", "call_id": "c", "output": parts}
    respond(model, input=[*HI, call, result])
    assert "Here:\n[input_image left out" in model.prompt and "input_image" in caplog.text
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    model.answer("", messages=[*HI, {"role": "tool", "content": [picture]}])
    assert "[image_url left out" in model.prompt


def test_a_format_without_a_schema_is_any_object(model):
    asked = {"type": "json_schema", "json_schema": {"name": "any", "strict": True}}
    assert model.answer('{"a": 1} and more', response_format=asked)[1] == '{"a": 1}'


def test_a_picture_that_follows_a_result_is_left_out_too(model):
    """OpenAI's tool messages cannot hold one, so agents send it as the user's."""
    call = {"type": "function_call", "call_id": "c", "name": "time", "arguments": "{}"}
    shown = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    history = [*HI, call, {"type": "function_call_output", "output": "a"}, shown, shown]
    respond(model, input=history)
    assert model.prompt.count("[user][input_image left out") == 2
    answered = [*history, {"role": "assistant", "content": "b"}, shown]
    assert model.server.post(PATH, input=answered)[0] == 400

    calling = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "time"}}]}
    results = [{"role": "tool", "content": x} for x in (None, [{"type": "video_url"}])]
    parts = [{"type": "text", "text": "See:"}, {"type": "image_url", "image_url": {"url": "a"}}]
    model.answer("b", messages=[*HI, calling, *results, {"role": "user", "content": parts}])
    assert "[tool][tool][video_url left out" in model.prompt
    assert "[user]See:\n[image_url left out" in model.prompt


def test_other_providers_thinking_and_mcp_results_reach_the_template(start):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
    )
    calls = [{"id": x, "function": {"name": "f", "arguments": "{}"}} for x in "12"]
    thinking = [{"type": "thinking", "thinking": "Hm"}, {"type": "redacted_thinking", "data": "?"}]
    files = [{"type": "resource", "resource": x} for x in ({"text": "A file"}, {"blob": "AAAA"})]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [*thinking, {"type": "text", "text": "So"}]}
        | {"tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": files},
        {"role": "tool", "tool_call_id": "2", "content": {"sum": 3}},
    ]
    server = start(chat_template=template, shape={"max_model_len": 1024, "page_count": 256})
    status, reply = server.post("/tokenize", messages=messages)
    assert status == 200, reply
    prompt = bytes(x for x in reply["tokens"] if x < 256).decode()
    assert "[assistant]Hm|So" in prompt and '{"sum": 3}' in prompt
    assert "A file\n[resource left out" in prompt


def test_reasoning_comes_back_under_either_name_or_both(start, caplog):
    server = start(chat_template="{% for m in messages %}{{ m.reasoning_content }}{% endfor %}")
    for names in (
        {"reasoning": "Hm"},
        {"reasoning": "Hm", "reasoning_content": "Hm"},
        {"reasoning": "Hm", "reasoning_content": None},
        {"reasoning": None, "reasoning_content": "Hm"},
    ):
        _, reply = server.post("/tokenize", messages=[{"role": "assistant", **names}])
        assert bytes(x for x in reply["tokens"] if x < 256) == b"Hm"
    assert "reasoning" not in caplog.text
