import json
import re

import pytest

from slipstream_server.text.templates.chat_template import ChatTemplate
from slipstream_server.text.templates.prompt import write_prompt
from slipstream_server.text.templates.tool_prompt import normalize
from slipstream_server.text.tools.output_spec import ToolCallFormat
from slipstream_server.text.tools.types import Tool
from tests.support import own_syntax, tool_templates

HI = {"role": "user", "content": "hi"}
TOOLS = [Tool("f", "é < 3", {"z": 1, "a": 2})]
F_JSON = '{"name": "f", "description": "é < 3", "parameters": {"z": 1, "a": 2}}'
CALLS = [
    {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}},
    {"id": "abcDEF123", "type": "function", "function": {"name": "g", "arguments": ""}},
]
HISTORY = [
    HI,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "content": "of g", "tool_call_id": "abcDEF123"},
    {"role": "tool", "content": "of f", "tool_call_id": "call_1"},
]


@pytest.fixture
def prompt(tmp_path):
    def prompt(source, messages, tools=TOOLS, call_format=ToolCallFormat.HERMES):
        template = ChatTemplate(tmp_path, {}, source)
        text, fitted = write_prompt(template, list(map(normalize, messages)), tools)
        assert fitted.call_format is call_format
        return text

    return prompt


def test_null_content_is_not_printed_and_arguments_are_a_mapping(prompt):
    assert prompt(tool_templates.HERMES, HISTORY) == (
        f'<tools>[{{"type": "function", "function": {F_JSON}}}]</tools>[user]hi[assistant]'
        '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
        '<tool_call>{"name": "g", "arguments": {}}</tool_call>[tool]of f[tool]of g[assistant]'
    )


@pytest.mark.parametrize("arguments", ['{"a": "b', '{"a": "\\ud800"}', "[" * 5000], ids=len)
def test_arguments_that_are_not_json_stay_text(prompt, arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    messages = [HI, {"role": "assistant", "tool_calls": [call]}]
    assert json.dumps(arguments) in prompt(tool_templates.HERMES, messages)


def test_llama_gets_each_parallel_call_just_before_its_result(prompt):
    messages = [*HISTORY, {"role": "assistant", "content": "ok", "tool_calls": []}]
    assert prompt(tool_templates.LLAMA, messages, call_format=ToolCallFormat.LLAMA) == (
        '[tools]f[user]hi[assistant]{"name": "g", "parameters": {}}[ipython]of g'
        '[assistant]{"name": "f", "parameters": {"a": 1}}[ipython]of f[assistant]ok[assistant]'
    )
    unanswered = prompt(tool_templates.LLAMA, [*HISTORY[:2], HI], call_format=ToolCallFormat.LLAMA)
    assert re.findall(r'"name": "(.)"|\[user\]', unanswered) == ["", "f", "g", ""]


@pytest.mark.parametrize(
    ("source", "call_format"),
    [
        (tool_templates.HERMES, ToolCallFormat.HERMES),
        (own_syntax.QWEN, ToolCallFormat.QWEN_XML),
    ],
    ids=["hermes", "qwen"],
)
def test_results_that_show_no_ids_come_in_the_order_of_their_calls(prompt, source, call_format):
    def results(messages):
        return re.findall(r"of [fg]\b", prompt(source, messages, call_format=call_format))

    assert [x["content"] for x in HISTORY[2:]] == ["of g", "of f"]
    assert results(HISTORY) == ["of f", "of g"]
    unknown = [*HISTORY[:3], HISTORY[3] | {"tool_call_id": "another"}]
    assert results(unknown) == ["of g", "of f"]


@pytest.mark.parametrize("family", ["MISTRAL", "MISTRAL_LIST"])
def test_mistral_gets_short_ids_that_still_pair_up(prompt, family):
    text = prompt(getattr(tool_templates, family), HISTORY, call_format=ToolCallFormat[family])
    of_f, of_g, for_g, for_f = re.findall(r"\b[a-zA-Z0-9]{9}(?=\"}|\[ARGS|of)", text)
    assert of_f == for_f != of_g == for_g == "abcDEF123"


@pytest.mark.parametrize(
    "mention", ["", "{# <tool_call> #}", "{# [TOOL_CALLS] #}", "{# <tool_call><function= #}"]
)
def test_a_template_that_ignores_tools_still_shows_them_and_their_history(prompt, mention):
    messages = [{"role": "developer", "content": "Be brief."}, *HISTORY, HI]
    text = prompt(mention + tool_templates.PLAIN, messages)
    assert text.startswith("[user]Be brief.\n\nYou can call") and F_JSON in text
    assert text.endswith(
        'hi[assistant]<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>[user]'
        "<tool_response>\nof f\n</tool_response>\n<tool_response>\nof g\n</tool_response>\n"
        "hi[assistant]"
    )


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["offered", "withdrawn"])
@pytest.mark.parametrize(
    ("family", "call_format", "role"),
    [("SMOLLM3", ToolCallFormat.HERMES, "user"), ("GRANITE", ToolCallFormat.GRANITE, "tool")],
)
def test_a_template_that_shows_no_calls_still_places_the_results(
    prompt, family, call_format, role, tools
):
    text = prompt(getattr(tool_templates, family), HISTORY, tools, call_format)
    assert '{"name": "f", "arguments": {"a": 1}}' in text
    assert text.endswith(f"[{role}]of f[{role}]of g[assistant]")


def test_a_system_message_that_hides_the_tools_stays_one_and_gets_them(prompt):
    text = prompt(tool_templates.SMOLLM3, [{"role": "system", "content": "/bare"}, HI])
    assert text.startswith("[system]/bare\n\nYou can call") and F_JSON in text
    assert "with its <tool_call></tool_call> tags" in text
    assert text.endswith("</tool_call>[user]hi[assistant]")


def test_a_format_that_we_cannot_read_is_not_taught(prompt):
    text = prompt(tool_templates.HERMES + "{# <function= #}", [HI])
    assert "<tools>" not in text and F_JSON in text


def test_the_template_named_tool_use_is_for_chats_with_tools(prompt, tmp_path):
    sources = {"tool_use": tool_templates.HERMES, "default": tool_templates.PLAIN}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert prompt(None, HISTORY) == prompt(tool_templates.HERMES, HISTORY)
    assert prompt(None, HISTORY, ()) == prompt(tool_templates.PLAIN, HISTORY, ())
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(tool_templates.LLAMA)
    assert prompt(None, [HI], call_format=ToolCallFormat.LLAMA) == "[tools]f[user]hi[assistant]"
