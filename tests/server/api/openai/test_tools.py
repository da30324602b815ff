"""Tool calls and thinking over real sockets, with every reply checked by the SDK's own types."""

import contextlib
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from slipstream_server.api.openai.requests import ChatBody
from slipstream_server.text.templates.tool_prompt import normalize
from tests.reference import from_transformers
from tests.support import live, tiny_model, tool_templates
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.tiny_model import EOS

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
UNIT = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "heat", "parameters": UNIT}},
    {"type": "function", "function": {"name": "now"}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
JSON_OBJECT = {"type": "json_object"}
HEAT, NOW = ("heat", '{"unit": "F"}'), ("now", "{}")
FAMILIES = ["HERMES", "LLAMA", "MISTRAL_LIST", "MISTRAL", "PLAIN", "GRANITE", "PHI", "DEEPSEEK"]


def spelled(family, *calls):
    """As that family's models write calls."""
    key = "parameters" if family == "LLAMA" else "arguments"
    objects = [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]
    begin, end = map(tool_templates.deepseek, ["<|tool_calls_begin|>", "<|tool_calls_end|>"])
    one = tool_templates.deepseek("<|tool_call_begin|>function<|tool_sep|>%s<|tool_call_end|>")
    return {
        "GRANITE": f"<|tool_call|>[{', '.join(objects)}]",
        "PHI": f"<|tool_call|>[{', '.join(objects)}]<|/tool_call|>",
        "FUNCTOOLS": f"functools[{', '.join(objects)}]",
        "DEEPSEEK": begin + "\n".join(one % f"{x}\n```json\n{y}\n```" for x, y in calls) + end,
        "LLAMA": "; ".join(objects),
        "MISTRAL_LIST": f"[TOOL_CALLS] [{', '.join(objects)}]",
        "MISTRAL": "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls),
    }.get(family, "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects))


class Model:
    """A server whose model tries to say a given text, and then to stop."""

    shape = {"max_model_len": 2048, "page_count": 2048}  # noqa: RUF012  (Nothing changes it.)

    def __init__(self, stack, folder, family, special_tags, **options):
        self.tokenizer = self.write(folder, family, special_tags)
        executor = FakeExecutor(limits(**self.shape), self._next_token)
        self.server = stack.enter_context(live.in_thread(folder, executor, **options))
        self.sdk = self.server.openai.chat.completions

    @staticmethod
    def write(folder, family, special_tags):
        return tool_templates.write(folder, getattr(tool_templates, family), special_tags)

    def will_say(self, text):
        # An answer that a stop string ended runs on until its abort arrives.
        live.wait_until(lambda: not self.server.service.monitor.read()[0].requests_running)
        self._script = self.tokenizer.encode(text, add_special_tokens=False).ids
        self._prompt = None

    def _next_token(self, context):
        self._prompt = self._prompt or list(context)
        return next(iter(self._script[len(context) - len(self._prompt) :]), EOS)

    @property
    def prompt(self):
        return self.tokenizer.decode(self._prompt, skip_special_tokens=False)

    def answer(self, text, **body):
        """The thinking, content, calls and finish reason, which streaming must give too."""
        self.will_say(text)
        body = {"messages": HI, "max_tokens": 300} | body
        status, reply = self.server.post(CHAT, **body)
        assert status == 200, reply
        whole = summary(ChatCompletion.model_validate(reply, strict=True).choices[0])
        with self.sdk.stream(model="org/tiny", messages=HI, extra_body=body) as stream:
            for event in stream:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
            assert summary(stream.current_completion_snapshot.choices[0]) == whole
        return whole


def summary(choice):
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    named = [(call.function.name, call.function.arguments) for call in calls]
    thinking = getattr(choice.message, "reasoning_content", None)
    assert getattr(choice.message, "reasoning", None) == thinking
    return thinking, choice.message.content, named, choice.finish_reason


def called(*calls):
    return None, None, list(calls), "tool_calls"


def said(content):
    return None, content, [], "stop"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        started = {}

        def get(family, special_tags=False, **options):
            if (key := (family, special_tags, *options.items())) not in started:
                folder = tmp_path_factory.mktemp(family)
                started[key] = Model(stack, folder, family, special_tags, **options)
            return started[key]

        yield get


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_may_call_or_not(models, family):
    model, both = models(family), spelled(family, HEAT, NOW)
    for tools in (TOOLS, STRICT):
        assert model.answer(both, tools=tools) == called(HEAT, NOW)
        assert "heat" in model.prompt
        assert model.answer("\n" + spelled(family, NOW), tools=tools) == called(NOW)
        for text in ("No <b>need</b>.", '{"a": [1]}', ""):
            assert model.answer(text, tools=tools) == said(text)
    assert model.answer(both, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")
    assert "heat" not in model.prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_the_grammar_holds_calls_to_the_choice_and_the_schema(models, family):
    model, both = models(family), spelled(family, HEAT, NOW)
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert model.answer(both, **required) == called(HEAT, NOW)
    unwilling = model.answer("I would rather not.", reasoning_effort="none", **required)
    assert unwilling[1::2] == (None, "tool_calls")
    named = {"type": "function", "function": {"name": "now"}}
    assert model.answer(both, tools=TOOLS, tool_choice=named) == called(NOW)
    assert model.answer(both, tools=TOOLS, parallel_tool_calls=False) == called(HEAT)

    kelvin = ("heat", '{"unit": "K"}')
    assert model.answer(spelled(family, kelvin), tools=TOOLS) == called(kelvin)
    for body in (required, {"tools": STRICT}):
        ((_, arguments),) = model.answer(spelled(family, kelvin), **body)[2]
        assert json.loads(arguments)["unit"] in ("C", "F")


@pytest.mark.parametrize("family", FAMILIES)
def test_with_a_response_format_the_answer_is_a_call_or_has_that_format(models, family):
    model, body = models(family), {"tools": TOOLS, "response_format": JSON_OBJECT}
    assert model.answer(spelled(family, HEAT), **body) == called(HEAT)
    for text in ('{"a": "<tool_call>"}', '{"name": "Ada"}', '{\n  "name": 1\n}'):
        assert model.answer(text, **body) == said(text)
    assert model.answer("yak", tools=TOOLS, guided_choice=["yes"]) == said("yes")


@pytest.mark.parametrize("special_tags", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("PHI", "FUNCTOOLS"),
        *((x, y) for x in ("GRANITE", "PHI", "DEEPSEEK") for y in (x, "HERMES")),
    ],
)
def test_each_format_that_a_model_writes_is_read_and_held(models, family, written, special_tags):
    model, call = models(family, special_tags), spelled(written, HEAT)
    assert model.answer(call, tools=TOOLS, tool_choice="required") == called(HEAT)
    after_text = model.answer(f"import functools\n{call}", tools=TOOLS)
    assert after_text == (None, "import functools", [HEAT], "tool_calls")
    ((_, arguments),) = model.answer("So " + call.replace('"F"', '"K"'), tools=STRICT)[2]
    assert json.loads(arguments)["unit"] in ("C", "F")


@pytest.mark.parametrize(
    ("family", "listing", "result"),
    [
        ("GRANITE", "[tools]heatnow", "[tool]70"),
        ("PHI", '<|tool|>[{"name": "heat"', "[user]<tool_response>\n70\n</tool_response>"),
        ("DEEPSEEK", '\n{"name": "heat"', "[user]<tool_response>\n70\n</tool_response>"),
    ],
)
def test_a_model_sees_its_earlier_calls_as_it_wrote_them(models, family, listing, result):
    model, arguments = models(family), r'{"a": "<\/think>"}' if family == "DEEPSEEK" else "{}"
    answer = {"content": "So.", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    messages = [*HI, {"role": "assistant", **answer}, {"role": "tool", "content": "70"}]
    model.answer("", messages=messages, tools=TOOLS)
    call = spelled(family, ("f", arguments))
    assert listing in model.prompt
    assert model.prompt.endswith(f"[assistant]So.\n{call}{result}[assistant]")


def test_a_format_that_could_pass_for_a_bare_call_is_refused_beside_strict_tools(models):
    model = models("LLAMA")
    status, reply = model.server.post(CHAT, messages=HI, tools=STRICT, response_format=JSON_OBJECT)
    assert status == 400 and "strict tools cannot be held" in reply["error"]["message"]
    named = {"properties": {"name": {"const": "Ada"}}, "required": ["name"]}
    assert model.answer(spelled("LLAMA", HEAT), tools=STRICT, guided_json=named) == called(HEAT)


@pytest.mark.parametrize("special_tags", [False, True])
def test_thinking_comes_before_any_kind_of_answer(models, special_tags):
    model, call = models("HERMES", special_tags), spelled("HERMES", HEAT)
    thought = "Use <tool_call>?"
    opening = f"<think>\n{thought}\n</think>\n\n"
    if special_tags:  # A grammar's free text has no special tokens.
        thought, opening = "Hm.", "<think>\nHm.\n</think>\n\n"
    for body in ({}, {"tools": STRICT}, {"response_format": JSON_OBJECT}):
        assert model.answer(opening + "{}", **body) == (thought, "{}", [], "stop")
        assert model.answer("{}", **body) == said("{}")
    for body in ({"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert model.answer(opening + call, **body) == (thought, None, [HEAT], "tool_calls")
    assert model.answer(f"So.\n{call}", tools=STRICT) == (None, "So.", [HEAT], "tool_calls")
    assert model.answer("<think>abc", max_tokens=3) == ("ab", "", [], "length")

    opened = {"chat_template_kwargs": {"opening": "<think>\n"}, "guided_choice": ["yes"]}
    assert model.answer("Hm.</think>no", **opened) == ("Hm.", "yes", [], "stop")
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert model.answer(opening, guided_choice=["yes"], **off) == said("yes")
        assert model.prompt == "[user]hi[assistant]<think></think>"


@pytest.mark.parametrize("family", ["PHI", "LLAMA"])
def test_thinking_is_split_out_though_the_template_never_mentions_it(models, family):
    model, thought = models(family), "<think>\nHm.\n</think>\n\n"
    assert model.answer(thought + "So.") == ("Hm.", "So.", [], "stop")
    assert model.answer("A <think> tag.") == said("A <think> tag.")
    for tools in (TOOLS, STRICT):
        answer = model.answer(thought + spelled(family, HEAT), tools=tools)
        assert answer == ("Hm.", None, [HEAT], "tool_calls")
    assert model.answer("<think>a", guided_regex="<think>.*") == said("<think>a")
    for begun, answer in {"<think>I": ("a", "b", [], "stop"), "A <think>": None}.items():
        messages = [*HI, {"role": "assistant", "content": begun}]
        found = model.answer("a</think>b", messages=messages, continue_final_message=True)
        assert found == (answer or said("a</think>b"))


@pytest.mark.parametrize(
    ("parser", "thought"),
    [
        pytest.param("qwen3", "<think>Hm.</think>", marks=pytest.mark.slow),
        ("deepseek_r1", "<think>Hm.</think>"),
        ("deepseek_r1", "Hm.</think>"),
        pytest.param("mistral", "[THINK]Hm.[/THINK]", marks=pytest.mark.slow),
    ],
)
def test_a_flag_names_the_format_of_thinking(models, parser, thought):
    model = models("PLAIN", special_tags=True, reasoning_parser=parser)
    for body in ({}, {"response_format": JSON_OBJECT}, {"stop": "m"}):
        assert model.answer(thought + "{}", **body) == ("Hm.", "{}", [], "stop")


@pytest.mark.parametrize(
    ("parser", "written"),
    [
        ("llama3_json", "LLAMA"),
        pytest.param("mistral", "MISTRAL_LIST", marks=pytest.mark.slow),
        pytest.param("granite", "GRANITE", marks=pytest.mark.slow),
        pytest.param("phi4_mini_json", "PHI", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "DEEPSEEK", marks=pytest.mark.slow),
    ],
)
def test_a_flag_names_the_format_of_calls_which_the_prompt_then_teaches(models, parser, written):
    model = models("PLAIN", tool_call_parser=parser, reasoning_parser="none")
    for choice in ("auto", "required"):
        assert model.answer(spelled(written, HEAT), tools=TOOLS, tool_choice=choice) == called(HEAT)
    example = spelled(written, ("the tool's name", """{"an argument's name": "its value"}"""))
    assert example.replace("] [", "][") in model.prompt
    assert model.answer("<think>a</think>") == said("<think>a</think>")


def test_arguments_stream_in_fragments_and_a_cut_call_keeps_them(models):
    model = models("HERMES")
    model.will_say(spelled("HERMES", NOW))
    events = model.server.events(CHAT, messages=HI, tools=TOOLS)
    role, start, more, end = [event["choices"][0]["delta"] for event in events]
    assert (role, end) == ({"role": "assistant"}, {})
    assert start["tool_calls"][0]["function"] == {"name": "now", "arguments": "{"}
    assert more == {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]}
    cut = model.answer(spelled("HERMES", HEAT), tools=TOOLS, max_tokens=36)
    assert cut == (None, None, [("heat", '{"un')], "length")


def test_a_broken_call_is_never_offered_as_one_to_run(models):
    model, call = models("HERMES"), spelled("HERMES", HEAT)
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert model.answer(call, tools=TOOLS, stop="it") == (None, None, [("heat", '{"un')], "stop")
    assert model.answer(call, stop=["it", "\n"], **required) == called(HEAT)
    assert model.answer(call, max_tokens=9, **required) == (None, "", [], "length")


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_are_json_or_the_answer_does_not_finish_with_calls(models, family):
    model, broken = models(family), ("heat", "{'unit': True}")
    raw = spelled(family, ("heat", '{"unit": "a\n\tb"}'))
    assert model.answer(raw, tools=TOOLS) == called(("heat", r'{"unit": "a\n\tb"}'))
    assert model.answer(spelled(family, broken, NOW), tools=TOOLS)[2:] == ([broken, NOW], "stop")


def test_a_tool_without_arguments_gets_none(models):
    tools = [{"function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}]
    invented = spelled("HERMES", ("now", '{"a": 1}'))
    assert models("HERMES").answer(invented, tools=tools, tool_choice="required")[2][0] == NOW


def test_tools_give_the_ids_of_transformers(tmp_path):
    case, folder = from_transformers()["tools"], tiny_model.write(tmp_path)
    (folder / "chat_template.jinja").write_text(case["source"])
    with live.in_thread(folder, FakeExecutor(limits(max_model_len=999))) as server:
        assert (
            server.post("/tokenize", messages=HI, tools=case["tools"])[1]["tokens"] == case["ids"]
        )


class Heat(pydantic.BaseModel):
    unit: Literal["C", "F"]


def test_the_sdk_parses_answers_and_calls_and_sends_them_back(models):
    model, ask = models("HERMES"), {"model": "org/tiny", "messages": HI, "n": 2}
    model.will_say('<think>Hm.</think>{"unit": "F"}')
    reply = model.sdk.parse(response_format=Heat, **ask)
    assert [choice.message.parsed for choice in reply.choices] == [Heat(unit="F")] * 2

    model.will_say("<think>Hm.</think>" + spelled("HERMES", HEAT))
    tools = [openai.pydantic_function_tool(Heat, name="heat")]
    with model.sdk.stream(tools=tools, **ask) as stream:
        streamed = stream.get_final_completion()
    for choice in (*model.sdk.parse(tools=tools, **ask).choices, *streamed.choices):
        (call,) = choice.message.tool_calls
        assert call.function.parsed_arguments == Heat(unit="F")

    model.will_say("")
    result = {"role": "tool", "tool_call_id": call.id, "content": "70"}
    model.sdk.create(model="org/tiny", messages=[*HI, choice.message, result])
    assert model.prompt == (
        '[user]hi[assistant]<think>Hm.</think><tool_call>{"name": "heat", '
        '"arguments": {"unit": "F"}}</tool_call>[tool]70[assistant]'
    )


def test_the_last_message_can_be_continued_or_left_last(models):
    model, begun = models("HERMES"), [*HI, {"role": "assistant", "content": "<think>I "}]
    answer = model.answer("see</think>a", messages=begun, continue_final_message=True)
    assert (answer, model.prompt) == (("see", "a", [], "stop"), "[user]hi[assistant]<think>I ")
    model.answer("", add_generation_prompt=False)
    assert model.prompt == "[user]hi"


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_would_be(models):
    model = models("HERMES")
    tools = [{"function": {"name": "f", "parameters": {"$ref": "#/nowhere"}}}]
    assert model.answer("a", tools=tools, parallel_tool_calls=False) == said("a")
    tools[0]["function"]["strict"] = True
    status, reply = model.server.post(CHAT, messages=HI, tools=tools)
    assert status == 400 and "nowhere" in reply["error"]["message"]


def test_an_earlier_call_reaches_the_template_with_its_keys_in_openais_order():
    call = {"function": {"name": "f", "arguments": "{}"}, "type": "function", "id": "c"}
    body = ChatBody.model_validate({"messages": [{"role": "assistant", "tool_calls": [call]}]})
    assert list(normalize(body.chat().messages[0])["tool_calls"][0]) == ["id", "type", "function"]
