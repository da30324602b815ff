import itertools
import json
import random
import re

import pytest

from slipstream_server.text.tools.formats import syntax_of
from slipstream_server.text.tools.output_parser import OutputParser
from slipstream_server.text.tools.output_spec import OutputSpec, ToolCallFormat
from slipstream_server.text.tools.types import CallArguments, CallStart, Content, Reasoning, Tool
from tests.support.tool_templates import deepseek

HERMES, LLAMA, MISTRAL_LIST, MISTRAL, GRANITE, PHI, FUNCTOOLS, DEEPSEEK, *_ = ToolCallFormat
TOOLS = [Tool("f"), Tool("get.it")]
TRICKY = r'{"a": "}</tool_call>\"\\", "b": [{}]}'
F = '{"name": "f", "arguments": {}}'
CALL_F = f"<tool_call>\n{F}\n</tool_call>"
BEGIN = deepseek("<|tool_calls_begin|>")
FENCED = deepseek("<|tool_call_begin|>function<|tool_sep|>f\n```json\n%s\n```<|tool_call_end|>")


def read(parts, call_format=HERMES, finish="stop", **spec):
    """The reasoning, the content, and each call's name and arguments."""
    parser = OutputParser(OutputSpec(call_format=call_format, **{"tools": TOOLS} | spec))
    pieces = [piece for part in parts for piece in parser.add(part)]
    pieces += parser.add("", finish)
    calls = []
    for piece in pieces:
        if isinstance(piece, CallStart):
            calls.append([piece.name, ""])
        if isinstance(piece, CallArguments):
            calls[-1][1] += piece.text
        assert getattr(piece, "index", len(calls) - 1) == len(calls) - 1
    texts = ("".join(p.text for p in pieces if type(p) is kind) for kind in (Reasoning, Content))
    return *texts, list(map(tuple, calls))


CALLS = [
    (HERMES, f"Let me see.\n\n{CALL_F}\n{CALL_F}\n", "Let me see.", [("f", "{}")] * 2),
    (HERMES, f"One{CALL_F} two", "One two", [("f", "{}")]),
    (HERMES, f'<tool_call>{{"name":"f","arguments":{TRICKY}}}</tool_call>', "", [("f", TRICKY)]),
    (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": null}', "", [("f", "{}")]),
    (HERMES, '<tool_call>{"arguments": {"é":1}, "name": "f"}', "", [("f", '{"é": 1}')]),
    (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}', "", [("f", '{"a": 1}')]),
    (HERMES, '<tool_call>{"arguments": {"a": "\n"}, "name": "f"}', "", [("f", r'{"a": "\n"}')]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {\n"\t": 1}', "", [("f", '{\n"\\t": 1}')]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "b', "", [("f", '{"a": "b')]),
    (
        HERMES,
        f'<tool_call>{{"name": "f", "arguments": {{"a": 1</tool_call>{CALL_F}',
        "",
        [("f", '{"a": 1'), ("f", "{}")],
    ),
    (HERMES, f"<tool_call>{F}}}\n</tool_call>", "", [("f", "{}")]),
    (HERMES, f"<tool_call>{F}\n</tool", "", [("f", "{}")]),
    (HERMES, f"<tool_call>{F} </b>", " </b>", [("f", "{}")]),
    (HERMES, f"<tool_call>oops {CALL_F}", "<tool_call>oops", [("f", "{}")]),
    (LLAMA, f' {{"name": "get.it", "parameters": {TRICKY}}}', "", [("get.it", TRICKY)]),
    (LLAMA, f'{F}; {{"type": "function", "name": "f", "parameters": {{}}}}', "", [("f", "{}")] * 2),
    (
        MISTRAL_LIST,
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {TRICKY}, "id": "abcDEF123"}}, {F}]',
        "",
        [("f", TRICKY), ("f", "{}")],
    ),
    (
        MISTRAL,
        f"Yes.[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]get.it[CALL_ID]abcDEF123[ARGS]{{}}",
        "Yes.",
        [("f", TRICKY), ("get.it", "{}")],
    ),
    (GRANITE, f"<tool_call>[{F}, {F}]", "", [("f", "{}")] * 2),
    (PHI, f"So <|tool_call|>{F}<|/tool_call|><|tool_call|>[{F}]", "So", [("f", "{}")] * 2),
    (FUNCTOOLS, f"functools[0] functools[{F}]", "functools[0]", [("f", "{}")]),
    (DEEPSEEK, f"So{BEGIN}{FENCED % TRICKY}\n{FENCED % '{}'}", "So", [("f", TRICKY), ("f", "{}")]),
]
NO_CALLS = [
    (DEEPSEEK, BEGIN + FENCED % "[1]"),
    (DEEPSEEK, BEGIN + " no"),
    (PHI, "<|tool_call|>[]<|/tool_call|> functools"),
    (HERMES, " a < b <tool_cal \n"),
    (HERMES, 'So: <tool_call>\n{"name": "f", "argum'),
    (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
    (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
    (HERMES, '<tool_call>{"type": "\\ud800", "name": ["f"]}</tool_call>'),
    (HERMES, '<tool_call>{"arguments": {"a": "\\ud800"}, "name": "f"}</tool_call>'),
    (HERMES, '<tool_call>{"arguments": {"a": NaN}, "name": "f"}</tool_call>'),
    (HERMES, "<tool_call>{'name': 'f'}</tool_call>"),
    (HERMES, '<tool_call>{"id": ' + "[" * 5000 + "}"),
    (LLAMA, '{"name": "Ada", "age": 36}'),
    (LLAMA, '{"name": "f", "age": 36}'),
    (LLAMA, f"You could write {F}"),
    (MISTRAL, "[TOOL_CALLS]unknown[ARGS]{}"),
    (MISTRAL_LIST, "[TOOL_CALLS][]"),
]


@pytest.mark.parametrize(("call_format", "text", "content", "calls"), CALLS)
def test_calls_are_read(call_format, text, content, calls):
    assert read([text], call_format) == read(text, call_format) == ("", content, calls)


@pytest.mark.parametrize(("call_format", "text"), NO_CALLS, ids=range(len(NO_CALLS)))
def test_what_is_no_call_is_content_to_the_letter(call_format, text):
    assert read([text], call_format) == read(text, call_format) == ("", text, [])


@pytest.mark.parametrize(
    "call_format", [x for x in ToolCallFormat if x.name != "BARE_XML"], ids=lambda x: x.name
)
def test_calls_that_the_limit_cuts_anywhere_leave_no_markup_in_the_content(call_format):
    if call_format is ToolCallFormat.HARMONY:
        call = "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
        text = f'<|channel|>commentary<|message|>So.<|end|>{call}{{"a": "b"}}<|end|>{call}{{}}'
        start = text.index("<|end|>")
    else:
        functions = [{"name": name, "arguments": {"a": "b"}} for name in ("get.it", "f")]
        text = syntax_of(call_format).spell(call_format, functions)
        text, start = (text, text.index(",")) if call_format is LLAMA else (f"So.{text}", 3)
    for end in range(start, len(text) + 1):
        cut = text[:end]
        found = read([cut], call_format, "length")
        assert found == read(cut, call_format, "length")
        # A marker's first letters might be prose.
        assert re.fullmatch(r"(So\.)?\s*(.?.?|[a-z]*)", found[1]), cut
    assert len(found[2]) == 2


def test_the_limit_takes_nothing_from_text_that_is_no_call():
    for call_format, text in [
        (HERMES, "a <"),
        (HERMES, "<tool_call>oops, no"),
        (HERMES, '<tool_call>{"name": "unknown", "argu'),
        (FUNCTOOLS, "a func"),
        (LLAMA, '{"id": 3, "essay": "Once'),
        (LLAMA, '{"name": "Ad'),
    ]:
        assert read(text, call_format, "length") == ("", text, [])


def test_a_marker_is_content_without_tools_and_inside_an_answer_of_a_set_format():
    assert read([CALL_F], tools=()) == ("", CALL_F, [])
    assert read([f"'{CALL_F}'"], constraint="/.*/") == ("", f"'{CALL_F}'", [])
    assert read('{"name": "f"}', LLAMA, constraint="/.*/") == ("", '{"name": "f"}', [])


def test_thinking():
    assert read(f"<think>\n{CALL_F}\n</think>\n\n a", reasoning="optional") == (CALL_F, " a", [])
    assert read(f"so\n</think>\n\n{CALL_F}", reasoning="open") == ("so", "", [("f", "{}")])
    assert read("<think>cut </thi", reasoning="optional") == ("cut </thi", "", [])
    assert read(" a <think>b", reasoning="optional") == ("", " a <think>b", [])
    assert read("<think>a</think>") == ("", "<think>a</think>", [])


def test_text_is_held_only_while_it_may_be_markup():
    parser = OutputParser(OutputSpec(reasoning="optional", tools=TOOLS))
    parts = ["<th", "ink>a ", "b</think>c <", "d <tool_call>", '{"name": "f", "arguments": {"', "x"]
    said = [[getattr(p, "text", "f") for p in parser.add(part)] for part in parts]
    assert said == [[], ["a"], [" b", "c"], [" <d"], ["f", '{"'], ["x"]]
    llama = OutputParser(OutputSpec(call_format=LLAMA, tools=TOOLS))
    assert llama.add('{"age') == [Content('{"age')]


def test_any_split_of_any_damaged_answer_reads_the_same_and_keeps_its_text():
    rng, with_calls = random.Random(0), 0
    for _ in range(1500):
        call_format, text, *_ = rng.choice(CALLS)
        text = rng.choice(["", "<think>\nhm\n</think>\n\n", "hm </think>"]) + text
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(text) + 1)
            added = rng.choice(["", "§", " ", '"', "}", "\\", "<tool_call>", "[TOOL_CALLS]"])
            text = text[:at] + added + text[at + rng.choice([0, 0, 1, 5, 1000]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(20))), len(text)]
        spec = {"reasoning": rng.choice(["never", "optional", "optional", "open"])}
        whole = read([text], call_format, **spec)
        parts = [text[start:end] for start, end in itertools.pairwise(cuts)]
        assert read(parts, call_format, **spec) == whole == read(text, call_format, **spec), text
        assert read(parts, call_format, "length", **spec) == read(
            text, call_format, "length", **spec
        )
        if '"type"' not in text:  # The value of that key is markup.
            assert repr(whole).count("§") == text.count("§"), text
        with_calls += bool(whole[2])
    assert with_calls > 400


def test_an_answer_finishes_with_calls_only_if_all_their_arguments_are_json():
    rng, finishes = random.Random(0), []
    parts = ["a", "a", "\n", "\t", "\x01", "\\", "\\n", '"', "}", '", "b": NaN, "c": "', '",}']
    for _ in range(500):
        written = [f'{{"a": "{"".join(rng.choices(parts, k=2))}"}}' for _ in range(2)]
        text = "".join(f'<tool_call>{{"name": "f", "arguments": {x}}}</tool_call>' for x in written)
        parser = OutputParser(OutputSpec(tools=TOOLS))
        parser.add(text, "stop")
        finishes.append(parser.finish_reason("stop"))
        if finishes[-1] == "tool_calls":
            parsed = [json.loads(x, parse_constant=pytest.fail) for _, x in read(text)[2]]
            if '"}"' not in text:  # That ends the arguments early.
                assert parsed == [json.loads(x, strict=False) for x in written], text
    assert finishes.count("tool_calls") > 50 < finishes.count("stop")
