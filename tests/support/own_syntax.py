"""Small templates with the habits of Gemma 4's, Qwen3.5's and gpt-oss's, and their tokens."""

import json
from typing import NamedTuple

import tokenizers

from tests.support import tiny_model

# It leaves out parameters with some names, and shows the text beside calls after their results.
GEMMA = """\
{% macro value(x) %}
{% if x is string %}<|"|>{{ x }}<|"|>
{%- elif x is mapping %}{{ "{" }}
{%- for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ "," if not loop.last }}{% endfor %}}
{%- elif x is sequence %}[{% for v in x %}{{ value(v) }}{{ "," if not loop.last }}{% endfor %}]
{%- else %}{{ x | lower if x is boolean else x }}{% endif %}
{% endmacro %}
{% if tools or enable_thinking %}<|turn>system
{{ "<|think|>" if enable_thinking }}
{%- for t in tools or [] %}<|tool>{{ t.function.name }}
{%- for k, v in t.function.parameters.get("properties", {}) | dictsort if k != "type" %}
 {{ k }}:{{ value(v.description or "") }}
{%- endfor %}<tool|>{% endfor %}<turn|>
{% endif %}
{% for m in messages if m.role != "tool" %}
{% if not (loop.previtem and loop.previtem.tool_calls and m.role == "assistant") %}
<|turn>{{ m.role | replace("assistant", "model") }}
{% endif %}
{% if m.tool_calls and m.reasoning_content %}<|channel>thought
{{ m.reasoning_content }}
<channel|>{% endif %}
{% for c in m.tool_calls %}
<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>
{%- endfor %}
{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}
<|tool_response>{{ value(r.content) }}<tool_response|>
{%- endfor %}{% endfor %}
{% if m.content or not m.tool_calls %}{{ m.content }}<turn|>
{% endif %}
{% endfor %}
{% if add_generation_prompt and messages[-1].role != "tool" %}<|turn>model
{{ "<|channel>thought\\n<channel|>" if not enable_thinking }}{% endif %}"""

# Its prompt opens the thinking, and it prints a constant as Python does.
QWEN = """\
{% if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools><|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role | replace("tool", "user") }}
{% if m.role == "tool" %}<tool_response>{{ m.content }}</tool_response>
{%- else %}{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}{% endif %}
{% for c in m.tool_calls %}{{ "\\n" if m.content or not loop.first }}<tool_call>
<function={{ c.function.name }}>
{% for k, v in c.function.arguments | items %}<parameter={{ k }}>
{{ v | tojson if v is iterable and v is not string else v }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
<think>
{{ "\\n</think>\\n\\n" if enable_thinking is false }}{% endif %}"""

# It shows one call of a message, has its own key for reasoning, and refuses text beside both.
HARMONY = """\
{% set last = namespace() %}
<|start|>system<|message|>Reasoning: {{ reasoning_effort or "medium" }}
{{- " " + tools | map(attribute="function") | list | tojson if tools }}<|end|>
{%- for m in messages %}
{% if m.tool_calls %}{% set last.call = m.tool_calls[0].function %}
{{ raise_exception("text and thinking") if m.content and m.thinking }}
{%- if m.content or m.thinking %}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{%- endif %}
<|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>
{{- last.call.arguments | tojson }}<|call|>
{%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{{- "<|return|>" if loop.last and not add_generation_prompt else "<|end|>" }}
{%- elif m.role == "tool" %}<|start|>functions.{{ last.call.name }}<|message|>{{ m.content }}<|end|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{% endfor %}{{ "<|start|>assistant" if add_generation_prompt }}"""


class Family(NamedTuple):
    template: str
    special: list[str]
    ordinary: list[str]  # The added tokens that the published tokenizer does not call special.
    ends: list[str]  # Those that generation_config.json names, and config.json does not.


def _pairs(*words):
    return [tag for word in words for tag in (f"<|{word}>", f"<{word}|>")]


def _barred(*words):
    return [f"<|{word}|>" for word in words]


FAMILIES = {
    "gemma": Family(
        GEMMA,
        [*_pairs("turn", "channel", "tool", "tool_call", "tool_response"), *_barred('"', "think")],
        [],
        ["<turn|>", "<|tool_response>"],
    ),
    "qwen": Family(
        QWEN,
        _barred("im_start", "im_end"),
        [f"<{end}{x}>" for x in ("think", "tool_call", "tool_response") for end in ("", "/")],
        ["<|im_end|>"],
    ),
    "harmony": Family(
        HARMONY,
        _barred("start", "channel", "constrain", "message", "end", "call", "return"),
        [],
        ["<|call|>", "<|return|>"],
    ),
}


def tokenizer(name, all_special=None):
    """`all_special` turns the flag of every marker on or off."""
    built, family = tiny_model.tokenizer(), FAMILIES[name]
    for text in (*family.special, *family.ordinary):
        special = text in family.special if all_special is None else all_special
        built.add_tokens([tokenizers.AddedToken(text, special=special, normalized=False)])
    return built


def write(folder, name, all_special=None):
    """The tiny model's folder with this family's markers, none of which a config names."""
    tiny_model.write(folder)
    built = tokenizer(name, all_special)
    built.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(FAMILIES[name].template)
    return built


def called(name, arguments, identifier):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": identifier, "type": "function", "function": function}


AWKWARD = {
    "text": ' a "b" \\n {c:[1,2]}\n\té 日本 😀 <b> </parameter> <|end|> </tool_call> <|"|>\n\n',
    "digits": "12",
    "empty": "",
    "count": -3,
    "ratio": 1e-07,
    "sure": False,
    "nothing": None,
    "list": [1, "two", [True, None], {}, []],
    "map": {"a b": {"xml:lang": "é", "x:y": 1.5}, "it's": ["</parameter></function>"]},
}
_TYPES = {"count": "integer", "ratio": "number", "sure": "boolean", "list": "array"}
_TYPES |= {"map": "object", "nothing": ["string", "null"]}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": _TYPES.get(key, "string")} for key in keys},
            },
        },
    }
    for name, keys in (("save", AWKWARD), ("get.it", ["city"]))
]
_PLAIN = AWKWARD | {"text": 'a "b" <c>\n'}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Save it, and look up Paris."},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Two calls.",
        "tool_calls": [called("save", _PLAIN, "a"), called("get.it", {"city": "Paris"}, "b")],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Saved."},
    {"role": "tool", "tool_call_id": "b", "content": '{"celsius": 17}'},
]
