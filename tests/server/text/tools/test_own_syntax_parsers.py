"""Reading Gemma 4's, Qwen3.5's and gpt-oss's answers, whole and in parts, sound and damaged."""

import itertools
import json
import random

import pytest

from slipstream_server.text.tools.output_spec import GEMMA_TAGS, HARMONY_TAGS, ToolCallFormat
from slipstream_server.text.tools.types import Tool
from tests.server.text.tools.test_output_parser import read

SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
        "mode": {"enum": ["None", "1", 2, None]},
        "a>b": {"type": "boolean"},
        "loop": {"$ref": "#/properties/loop"},
        "junk": {"type": "int", "enum": 3, "anyOf": {}},
    },
    "$defs": {"text": {"type": "string"}},
}
TOOLS = {"tools": [Tool("f", parameters=SCHEMA), Tool("get.it")], "reasoning": "optional"}
GEMMA = {"call_format": ToolCallFormat.GEMMA, "reasoning_tags": GEMMA_TAGS} | TOOLS
QWEN = {"call_format": ToolCallFormat.QWEN_XML} | TOOLS
HARMONY = {"call_format": ToolCallFormat.HARMONY, "reasoning_tags": HARMONY_TAGS} | TOOLS


def gemma(arguments):
    return "<|tool_call>call:f" + arguments.replace("`", '<|"|>') + "<tool_call|>"


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def qwen(**values):
    return xml("".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in values.items()))


def harmony(text):
    marks = {"S": "start", "C": "channel", "K": "constrain", "M": "message", "E": "end"}
    return text.format(**{key: f"<|{word}|>" for key, word in marks.items()}, A='{"a": "<|end|>"}')


ARGUMENTS = [
    (GEMMA, gemma("{}"), {}),
    (
        GEMMA,
        gemma("{a:` <tool_call|>\\ `,b:[[],{c:None}]}"),
        {"a": " <tool_call|>\\ ", "b": [[], {"c": None}]},
    ),
    (GEMMA, gemma("{ `a` : -1e+20 , b, c : [true,] , }"), {"a": -1e20, "b, c": [True]}),
    (GEMMA, gemma(r'{"a": "b \"c\"\n", unit:deg C}'), {"a": 'b "c"\n', "unit": "deg C"}),
    (GEMMA, gemma("{xml:lang:`é`,a:b:1}"), {"xml:lang": "é", "a:b": 1}),
    (GEMMA, "<|tool_call>:f{a:1}", {"a": 1}),
    (QWEN, qwen(), {}),
    (
        QWEN,
        qwen(s="12", n=" 12 ", maybe="None", mode="None"),
        {"s": "12", "n": 12, "maybe": None, "mode": "None"},
    ),
    (
        QWEN,
        qwen(s="\n a \n", n="many", maybe="no", mode="2"),
        {"s": "\n a \n", "n": "many", "maybe": "no", "mode": 2},
    ),
    (
        QWEN,
        qwen(**{"a>b": True, "loop": "[1]", "junk": "x", "new": '"q"'}),
        {"a>b": True, "loop": [1], "junk": "x", "new": '"q"'},
    ),
    (
        QWEN,
        qwen(s="<parameter=n>\n<parameter=s>\n</function>"),
        {"s": "<parameter=n>\n<parameter=s>\n</function>"},
    ),
    (QWEN, xml("<parameter=s>a</parameter><parameter=n>1</parameter>"), {"s": "a", "n": 1}),
    (QWEN, xml("<parameter=s>\na\n<parameter=n>\n1\n"), {"s": "a", "n": 1}),
    (QWEN, qwen(n=1).removeprefix("<tool_call>\n"), {"n": 1}),
    (QWEN, qwen(n=1).replace("</function>\n", ""), {"n": 1}),
    *(
        (HARMONY, harmony(header + "{M}{A}"), {"a": "<|end|>"})
        for header in (
            " to=functions.f{C}commentary json",
            "{C}commentary to=functions.f {K}json",
            "{S}assistant{C}analysis to=functions.f code",
            "{C}commentary to=functions.f{C}commentary",
            "{C}commentary to=f{K}json",
        )
    ),
]
BROKEN = [
    (GEMMA, gemma("{a:1,b='x',c:2}"), "{\"a\": 1, b='x',c:2}"),
    (GEMMA, gemma("{a:`x` b:2}"), '{"a": "x" b:2}'),
    (GEMMA, gemma("{a:[1}"), '{"a": [1}'),
    (GEMMA, '<|tool_call>call:f{a:<|"|>x\n', '{"a": "x\\n'),
    (QWEN, xml("oops\n"), "{\noops\n</function>"),
    (QWEN, "<tool_call>\n<function=f>\n<parameter=n>\n12", '{"n": 12'),
    (QWEN, "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n", '{"s": "a"\n'),
    (HARMONY, harmony(" to=functions.f{M}{A} oops{E}"), '{"a": "<|end|>"} oops'),
    (HARMONY, harmony(" to=functions.f{M}print(1)"), "print(1)"),
]
TEXTS = [
    (GEMMA, "<|channel>thought\na\n<channel|>b", "a", "b"),
    (GEMMA, "<|channel>thou", "", ""),
    (GEMMA, "<|tool_call>call:g{a:1}<tool_call|>", "", "<|tool_call>call:g{a:1}<tool_call|>"),
    (QWEN, f"<think>\nSo {qwen(n=1)}?\n</think>\n\nNo.", f"So {qwen(n=1)}?", "No."),
    (QWEN, "<tool_call>\n<function=g>\n</function>", "", "<tool_call>\n<function=g>\n</function>"),
    (
        HARMONY,
        harmony("{C}analysis{M}a{E}{S}assistant{C}analysis{M}b{E}{C}final{M} c"),
        "a\n\nb",
        " c",
    ),
    (HARMONY, harmony("{C}commentary{M}a{E}{S}{S}assistant{C}finalx{M}b{E}"), "", "a\n\nb"),
    (HARMONY, harmony("{C}analysis{M}a{C}final The answer"), "a", " The answer"),
    (HARMONY, harmony("{C}analysis to=python code{M}print(1)"), "", "to=python print(1)"),
    (HARMONY, harmony("{C}analysis{M}a{E}{S}assistant{C}fin"), "a", ""),
    (HARMONY, "No header at all.", "", "No header at all."),
]


def read_in_any_parts(text, spec):
    whole = read([text], **spec)
    assert whole == read(text, **spec)
    return whole


@pytest.mark.parametrize(("spec", "text", "arguments"), ARGUMENTS, ids=range(len(ARGUMENTS)))
def test_arguments_become_json(spec, text, arguments):
    thinking, content, ((name, found),) = read_in_any_parts(text, spec)
    assert (thinking, content, name) == ("", "", "f")
    assert json.dumps(json.loads(found)) == json.dumps(arguments)  # This tells 1 from true.


@pytest.mark.parametrize(("spec", "text", "arguments"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_call_keeps_its_text_in_arguments_that_are_not_json(spec, text, arguments):
    assert read_in_any_parts(text, spec) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(("spec", "text", "thinking", "content"), TEXTS, ids=range(len(TEXTS)))
def test_reasoning_and_content(spec, text, thinking, content):
    assert read_in_any_parts(text, spec) == (thinking, content, [])


def test_a_model_may_call_without_ending_its_thinking():
    found = read_in_any_parts(f"So.\n\n{qwen(n=1)}\n{qwen()}", QWEN | {"reasoning": "open"})
    assert found == ("So.", "", [("f", '{"n": 1}'), ("f", "{}")])
    found = read_in_any_parts(f"<|channel>thought\nSo.{gemma('{}')}", GEMMA)
    assert found == ("So.", "", [("f", "{}")])


def test_deep_nesting_needs_no_deep_stack():
    ((_, arguments),) = read([gemma("{a:" + "[" * 3000)], **GEMMA)[2]
    assert arguments == '{"a": ' + "[" * 3000


def test_any_split_of_any_damaged_answer_reads_the_same_and_keeps_its_text():
    rng, with_calls = random.Random(0), 0
    for _ in range(500):
        spec = rng.choice([GEMMA, QWEN, HARMONY])
        texts = [text for own, text, *_ in ARGUMENTS + BROKEN + TEXTS if own is spec]
        text = "".join(rng.choices(texts, k=2))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            added = rng.choice(["", " § § ", " ", "\n", *'"}\\:,', *spec["call_format"].markers])
            text = text[:at] + added + text[at + rng.choice([0, 0, 1, 5, 1000]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30))), len(text)]
        whole = read([text], **spec)
        assert read([text[a:b] for a, b in itertools.pairwise(cuts)], **spec) == whole, text
        assert repr(whole).count("§") == text.count("§"), text
        with_calls += bool(whole[2])
    assert with_calls > 250
