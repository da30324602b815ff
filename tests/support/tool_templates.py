"""Small chat templates with the habits of each family's own, and a tokenizer to go with them."""

from tests.support import tiny_model

HERMES = """\
{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{% endfor %}
{% if add_generation_prompt %}[assistant]
{%- if enable_thinking is false %}<think></think>{% endif %}{{ opening }}{% endif %}"""

LLAMA = """\
{% if tools is not none %}[tools]{{ tools | map(attribute="function.name") | join }}{% endif %}
{% for m in messages %}[{{ "ipython" if m.role == "tool" else m.role }}]
{%- if "tool_calls" not in m %}{{ m.content }}
{%- elif m.tool_calls | length != 1 %}{{ raise_exception("one call in a turn") }}
{%- else %}{% set f = m.tool_calls[0].function -%}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- endif %}
{% endfor %}[assistant]"""

_MISTRAL = """\
{% macro id(x) %}{{ x if x | length == 9 else raise_exception("ids have 9 characters") }}
{%- endmacro %}
{% if tools %}[tools]{{ tools | map(attribute="function.name") | join }}{% endif %}
{% for m in messages %}[{{ m.role }}]{{ id(m.tool_call_id) if m.role == "tool" }}{{ m.content }}
{%- for c in m.tool_calls %}[TOOL_CALLS]CALL_HERE{% endfor %}
{% endfor %}"""
MISTRAL_LIST = _MISTRAL.replace("CALL_HERE", "[{{ dict(c.function, id=id(c.id)) | tojson }}]")
MISTRAL = _MISTRAL.replace(
    "CALL_HERE", "{{ c.function.name }}[CALL_ID]{{ id(c.id) }}[ARGS]{{ c.function.arguments }}"
)

# As Gemma's, it knows no tools and no system role, and insists on taking turns.
PLAIN = """\
{% for m in messages %}
{% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("take turns") }}{% endif %}
[{{ m.role }}]{{ m.content | trim }}
{%- endfor %}{{ "[assistant]" if add_generation_prompt }}"""

# It lists tools and has a role for results, but shows no calls.
GRANITE = """\
{% if tools %}[tools]{{ tools | map(attribute="function.name") | join }}<|tool_call|>{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"""

# As SmolLM3's, it shows results but no calls, and a switch in the system message hides the tools.
SMOLLM3 = """\
{% if tools and "/bare" not in messages[0].content -%}
[tools]{{ tools | map(attribute="function.name") | join }}<tool_call>
{%- endif %}
{% for m in messages %}[{{ "user" if m.role == "tool" else m.role }}]{{ m.content }}
{%- endfor %}[assistant]"""

# It takes the tools from the system message, and knows nothing else of them.
PHI = """\
{% for m in messages %}[{{ m.role }}]{{ m.content }}
{%- if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}
{% endfor %}[assistant]"""


def deepseek(text):
    """Gives its markers their own characters."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# It lists no tools, and shows calls only in a form that no client sends.
DEEPSEEK = """\
{% for m in messages %}[{{ m.role }}]
{%- if m.content is none %}OPENER```json{% else %}{{ m.content.split("</think>")[-1] }}{% endif %}
{% endfor %}[assistant]{{ "</think>" if enable_thinking is false }}"""
DEEPSEEK = DEEPSEEK.replace("OPENER", deepseek("<|tool_calls_begin|>"))

_SPECIAL = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|/tool_call|>"]
_TAGS += [deepseek(f"<|tool_{x}|>") for x in ("calls_begin", "call_begin", "sep", "call_end")]


def write(folder, template, special_tags=False):
    """The tiny model's folder, with this template and a token for each marker."""
    tiny_model.write(folder)
    tokenizer = tiny_model.tokenizer()
    tokenizer.add_special_tokens(_SPECIAL)
    (tokenizer.add_special_tokens if special_tags else tokenizer.add_tokens)(_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer
