"""The formats of Gemma 4, Qwen3.5 and gpt-oss, over real sockets and through the SDK."""

import contextlib
import functools
import json
import re

import pytest

from tests.reference import stored_chats
from tests.server.api.openai.test_tools import CHAT, HI, JSON_OBJECT, STRICT, TOOLS, Model
from tests.server.offline.test_llm import open_over
from tests.support import own_syntax
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.own_syntax import AWKWARD, FAMILIES, HISTORY, called
from tests.support.tiny_model import EOS
from tests.support.tool_templates import PLAIN

THINKS = {"reasoning_effort": "high"}
HEAT, NOW = ("heat", {"unit": "F"}), ("now", {})
ROLE, END = "<|start|>assistant", "<|end|>"
LETTERS = "\ufdd1"  # In a script, this has the rest of a marker written in plain tokens.


class OwnSyntaxModel(Model):
    shape = {"max_model_len": 4096, "page_count": 64, "page_size": 256, "max_step_tokens": 4096}  # noqa: RUF012
    write = staticmethod(own_syntax.write)

    def will_say(self, text):
        super().will_say("")
        encode = self.tokenizer.encode
        self._script = [x for part in text.split(LETTERS) for x in encode(part).ids[1:]]

    def read(self, text, **body):
        """With arguments as values, since each syntax spaces them differently."""
        thinking, content, calls, finish = self.answer(text, **THINKS | body)
        return thinking, content, [(name, json.loads(x)) for name, x in calls], finish

    def prompt_for(self, messages, **body):
        status, reply = self.server.post("/tokenize", messages=messages, **body)
        assert status == 200, reply
        return reply["tokens"]

    def text_for(self, messages, **body):
        return self.tokenizer.decode(self.prompt_for(messages, **body), skip_special_tokens=False)

    def written(self, *calls, thought="Hm.", text=""):
        """An answer as the template writes it in a history, up to the end of the turn."""
        listed = [called(*call, str(index)) for index, call in enumerate(calls)]
        turn = {"role": "assistant", "content": text, "reasoning_content": thought}
        prompt = self.prompt_for(HI, **THINKS)
        both = [*HI, turn | {"tool_calls": listed}]
        ids = self.prompt_for(both, add_generation_prompt=False, **THINKS)
        assert ids[: len(prompt)] == prompt
        pieces = [self.tokenizer.id_to_token(x) for x in ids[len(prompt) :]]
        marked = [f"<{LETTERS}" if x == "<" else x for x in pieces]
        whole = LETTERS.join(self.tokenizer.decoder.decode(x) for x in _split(marked))
        # Harmony's turn ends with a call, so a second is in the same answer only after this.
        return whole.replace(f"<|call|>{ROLE}", END + ROLE).removesuffix("\n")

    def thought_then(self, text):
        return {
            "gemma": f"<|channel>thought\nHm.\n<channel|>{text}<turn|>",
            "qwen": f"Hm.\n</think>\n\n{text}<|im_end|>",
            "harmony": f"<|channel|>analysis<|message|>Hm.{END}{ROLE}"
            f"<|channel|>final<|message|>{text}<|return|>",
        }[self.family]


def _split(pieces):
    parts = [[]]
    for piece in pieces:
        parts[-1].append(piece.removesuffix(LETTERS))
        parts += [[]] * piece.endswith(LETTERS)
    return parts


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        started = {}

        def get(family, all_special=None):
            if (key := (family, all_special)) not in started:
                started[key] = OwnSyntaxModel(stack, tmp_path_factory.mktemp(family), *key)
                started[key].family = family
            return started[key]

        yield get


@pytest.fixture(params=FAMILIES)
def model(models, request):
    return models(request.param)


def test_a_chat_with_tools_and_thinking_has_the_ids_of_transformers(model):
    ours = [model.prompt_for(x, tools=own_syntax.TOOLS, **THINKS) for x in (HISTORY[:4], HISTORY)]
    assert ours == stored_chats("own_syntax")["prompts"][model.family]


def test_an_answer_is_read_as_the_template_writes_it(model):
    calls = [("save", AWKWARD), ("get.it", {"city": "Paris"})]
    text = model.written(*calls, text="One moment.")
    answer = model.read(text, tools=own_syntax.TOOLS, max_tokens=900)
    assert answer == ("Hm.", "One moment.", calls, "tool_calls")


@pytest.mark.slow
def test_a_grammar_allows_arguments_of_every_type(model):
    calls = [("save", AWKWARD | {"map": {"a b": [{}]}}), ("get.it", {})]
    body = {"tools": own_syntax.TOOLS, "tool_choice": "required", "max_tokens": 900}
    assert model.read(model.written(*calls), **body) == ("Hm.", None, calls, "tool_calls")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "all_special"),
    [*((x, None) for x in FAMILIES), ("gemma", False), ("qwen", True), ("harmony", False)],
)
def test_the_grammar_holds_calls_to_the_choice_and_the_schema(models, family, all_special):
    model, both = models(family, all_special), models(family).written(HEAT, NOW)
    required, named = {"tool_choice": "required"}, {"tool_choice": TOOLS[1]}
    for body in ({"tools": STRICT}, {"tools": TOOLS} | required):
        assert model.read(both, **body) == ("Hm.", None, [HEAT, NOW], "tool_calls")
        ((_, arguments),) = model.read(models(family).written(("heat", {"unit": "K"})), **body)[2]
        assert arguments["unit"] in ("C", "F")
    assert model.read(both, tools=TOOLS, parallel_tool_calls=False)[2:] == ([HEAT], "tool_calls")
    assert model.read(both, tools=TOOLS, **named)[2:] == ([NOW], "tool_calls")
    no = model.thought_then("No <b>need</b>.")
    assert model.read(no, tools=STRICT) == ("Hm.", "No <b>need</b>.", [], "stop")
    assert model.read(no, tools=TOOLS, **named)[1:] == (None, [NOW], "tool_calls")
    with_text = models(family).written(HEAT, text="So.")
    assert model.read(with_text, tools=STRICT) == ("Hm.", "So.", [HEAT], "tool_calls")


@pytest.mark.slow
def test_a_response_format_applies_after_the_thinking(model):
    text = '{"a": "<\ufdd1|end|><\ufdd1|tool_call><\ufdd1tool_call>"}'
    for body in ({}, {"tools": TOOLS}):
        answer = model.read(model.thought_then(text), response_format=JSON_OBJECT, **body)
        assert answer == ("Hm.", text.replace(LETTERS, ""), [], "stop")
    assert model.read(model.thought_then("yak"), guided_choice=["yes"])[:2] == ("Hm.", "yes")
    answer = model.read(model.written(HEAT), response_format=JSON_OBJECT, tools=TOOLS)
    assert answer == ("Hm.", None, [HEAT], "tool_calls")


@pytest.mark.slow
def test_the_responses_route_reads_calls_and_takes_them_back(model):
    tools = [{"type": "function", **tool["function"]} for tool in STRICT]
    ask = {"model": "org/tiny", "tools": tools, "reasoning": {"effort": "high"}}
    model.will_say(text := model.written(HEAT, text="So."))
    with model.server.openai.responses.stream(input=HI, **ask) as stream:
        reply = stream.get_final_response()
    thought, message, call = reply.output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "So.")
    assert (call.name, json.loads(call.arguments), call.status) == (*HEAT, "completed")
    assert 3 <= reply.usage.output_tokens_details.reasoning_tokens < 25

    before = model.prompt
    model.will_say("")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "70"}
    model.server.openai.responses.create(input=[*HI, *reply.output, result], **ask)
    assert model.prompt.startswith(before + text.replace(LETTERS, "")) and "70" in model.prompt


def test_the_tokens_that_end_a_turn_stop_though_no_config_names_them(model):
    found = {model.tokenizer.id_to_token(x) for x in model.server.service.tokenizer.stop_ids}
    assert found == {"</s>", "<eot>", *FAMILIES[model.family].ends}
    assert model.read(model.thought_then("a") + "more") == ("Hm.", "a", [], "stop")


@pytest.mark.slow
def test_a_stop_string_applies_only_to_the_answer(model):
    text = model.thought_then("So <b> m")
    assert model.read(text, stop=["m", "final", "thought"]) == ("Hm.", "So <b> ", [], "stop")
    assert model.read(text, stop="<b>") == ("Hm.", "So ", [], "stop")


def test_markers_in_a_clients_text_stay_text(model):
    family = FAMILIES[model.family]
    markers = " ".join([*family.special, *family.ordinary, "</function>"])

    def ids(text):
        call = called("save", {"text": text.replace("think", "")}, "a")
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        return model.prompt_for(messages, tools=[{"function": {"name": "f", "description": text}}])

    assert [x for x in ids(markers) if x > 255] == [x for x in ids("a") if x > 255]
    assert model.tokenizer.decode(ids(markers)).count(markers) >= 2


@pytest.mark.parametrize("family", ["gemma", "harmony"])
def test_a_model_can_quote_a_marker_that_is_a_token(models, family):
    model = models(family)
    quoted = model.written(HEAT).replace(LETTERS, "").replace("<", f"<{LETTERS}")
    answer = model.read(model.thought_then(quoted), tools=TOOLS)
    assert answer == ("Hm.", quoted.replace(LETTERS, ""), [], "stop")


def scripted(start, script):
    """An executor for another process, which says the script after a prompt of `start` tokens."""
    tokens = [*script, EOS, EOS]
    return FakeExecutor(limits(**OwnSyntaxModel.shape), lambda x: tokens[len(x) - start])


@pytest.mark.slow
def test_the_llm_class_reads_the_same_answer(model, tmp_path):
    model.will_say(model.written(HEAT, text="So."))
    start = len(model.prompt_for(HI, tools=STRICT, **THINKS))
    executor = functools.partial(scripted, start, model._script)
    own_syntax.write(tmp_path, model.family)
    with open_over(tmp_path, executor) as llm:
        (result,) = llm.chat(HI, tools=STRICT, **THINKS)
        with pytest.raises(ValueError, match="served for text only"):
            llm.chat([{"role": "user", "content": [{"type": "image"}]}])
    (call,) = result.tool_calls
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "So.", "tool_calls")
    assert (call.name, json.loads(call.arguments)) == HEAT


@pytest.mark.slow
@pytest.mark.parametrize(("family", "parser"), [("gemma", "gemma4"), ("qwen", "qwen3_coder")])
def test_a_flag_names_the_syntax_which_the_prompt_then_teaches(models, tmp_path, family, parser):
    call = re.split(r"<channel\|>|/think>", models(family).written(HEAT))[1]
    with contextlib.ExitStack() as stack:
        options = {"tool_call_parser": parser, "chat_template": PLAIN}
        model = OwnSyntaxModel(stack, tmp_path, family, None, **options)
        assert model.read(call, tools=STRICT)[2:] == ([HEAT], "tool_calls")
        assert ("call:the tool's" if family == "gemma" else "<function=the tool's") in model.prompt


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url", "file", "input_image"])
def test_a_part_that_is_not_text_is_refused(models, kind):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": kind}]}]
    for path, key in ((CHAT, "messages"), ("/tokenize", "messages"), ("/v1/responses", "input")):
        status, reply = models("gemma").server.post(path, **{key: messages})
        assert status == 400
        assert f"'{kind}' is not supported: models are served for text only" in str(reply)


def test_gemma_sees_every_parameter_and_is_left_in_its_turn(models, caplog):
    schema = {"properties": {"z": {"exclusiveMinimum": 1}, "type": {}}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    turn = {"role": "assistant", "content": "So.", "tool_calls": [called("f", {}, "a")]}
    result = {"role": "tool", "tool_call_id": "a", "content": "70"}
    text = models("gemma").text_for([*HI, turn, result], tools=tools)
    assert '<|tool>f type:<|"|><|"|> z:<|"|><|"|><tool|>' in text
    assert "list of tools the keyword exclusiveMinimum" in caplog.text
    assert text.endswith(
        '\nSo.<|tool_call>call:f{}<tool_call|><|tool_response><|"|>70<|"|><tool_response|>'
    )


@pytest.mark.slow
def test_gemmas_thinking_never_reaches_the_content(models):
    text = "<|channel>thought\n<channel|>a <|channel>thought\nHm.<channel|>b<channel|>"
    assert models("gemma").answer(text) == ("Hm.", "a b", [], "stop")


def test_harmony_gets_one_of_its_three_efforts(models):
    model = models("harmony")
    for given, shown in {"minimal": "low", "medium": "medium", "xhigh": "high"}.items():
        assert f"Reasoning: {shown}<" in model.text_for(HI, reasoning_effort=given)
    text = model.text_for(HI, reasoning_effort="none")
    assert text.endswith(f"hi{END}{ROLE}<|channel|>analysis<|message|>{END}{ROLE}")
    status, reply = model.server.post(CHAT, messages=HI, reasoning_effort="hard")
    assert (status, reply["error"]["param"]) == (400, "reasoning_effort")


def test_an_anthropic_client_gets_thinking_only_if_it_asks(model):
    def count(**keys):
        _, reply = model.server.post("/v1/messages/count_tokens", messages=HI, **keys)
        return reply["input_tokens"]

    off = len(model.prompt_for(HI, chat_template_kwargs={"enable_thinking": False}))
    assert count() == off != count(thinking={"type": "adaptive"})


def test_harmonys_template_gets_the_default_of_an_enum_as_text(models):
    schema = {"properties": {"a": {"enum": [1, 2], "default": 1}, "b": {"default": 2}}}
    text = models("harmony").text_for(HI, tools=[{"function": {"name": "f", "parameters": schema}}])
    assert '"default": "1"}, "b": {"default": 2}' in text


@pytest.mark.slow
def test_harmony_continues_a_final_message(models):
    model, begun = models("harmony"), [*HI, {"role": "assistant", "content": "It"}]
    body = {"messages": begun, "continue_final_message": True}
    assert model.answer(" is.<|return|>", **body) == (None, " is.", [], "stop")
    assert model.prompt.endswith("<|channel|>final<|message|>It")
    assert model.answer("x", guided_choice=["yes"], **body)[1] == "yes"
    status, reply = model.server.post(CHAT, tools=TOOLS, tool_choice="required", **body)
    assert (status, reply["error"]["param"]) == (400, "tool_choice")


@pytest.mark.slow
def test_a_broken_call_and_a_lone_result_still_reach_the_prompt(model):
    call = {"id": "a", "function": {"name": "heat", "arguments": '{"unit": "Kelv'}}
    result = {"role": "tool", "tool_call_id": "a", "content": "too cold"}
    text = model.text_for([*HI, {"role": "assistant", "tool_calls": [call]}, result], tools=TOOLS)
    assert "Kelv" in text and "too cold" in text
    assert "too cold" in model.text_for([*HI, result], tools=TOOLS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma", "qwen"])
def test_a_keyword_that_only_json_can_be_held_to_is_refused_if_strict(models, family):
    model, schema = models(family), {"properties": {"a": {"type": "integer"}}, "minProperties": 1}
    schema["required"] = ["a"]
    tools = [{"function": {"name": "f", "parameters": schema}}]
    answer = model.read(model.written(("f", {"a": 1})), tools=tools, tool_choice="required")
    assert answer[2] == [("f", {"a": 1})]
    tools[0]["function"]["strict"] = True
    status, reply = model.server.post(CHAT, messages=HI, tools=tools)
    assert status == 400 and "strict tool 'f'" in str(reply) and "minProperties" in str(reply)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma", "harmony"])
def test_a_model_told_not_to_think_goes_straight_to_a_format_or_a_forced_call(models, family):
    model, off = models(family), {"reasoning_effort": "none"}
    wants_to_think = model.thought_then("yes")
    assert model.read(wants_to_think, guided_choice=["yes"], **off)[:2] == (None, "yes")
    forced = model.read(wants_to_think, tools=TOOLS, tool_choice=TOOLS[1], **off)
    assert forced == (None, None, [NOW], "tool_calls")
