"""Each message's text reaches the prompt, or the chat is refused."""

import contextlib
import functools
import itertools
import json
import random
import re
from pathlib import Path

import jinja2
import pytest

from slipstream_server.errors import InvalidRequest
from slipstream_server.text.templates import jinja_dialect
from slipstream_server.text.templates.chat_template import ChatTemplate
from slipstream_server.text.templates.prompt import write_prompt
from slipstream_server.text.templates.tool_prompt import normalize
from slipstream_server.text.tools.types import Tool
from tests.support import live, tiny_model, tool_templates
from tests.support.fake_executor import FakeExecutor, limits

_TOOLS = '{% if tools %}[tools]{{ tools | map(attribute="function.name") | join }}{% endif %}'
_EACH = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
# As Mistral Nemo's, it counts turns without calls and results, shows the system message only in a
# last turn that is the user's, and drops text beside calls.
NEMO = """\
{% set system = messages[0].content if messages[0].role == "system" %}
{% set turns = messages[1:] if messages[0].role == "system" else messages %}
{% for m in turns if m.role != "tool" and not m.tool_calls %}
{% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("take turns") }}{% endif %}
{% endfor %}
{% for m in turns %}[{{ m.role }}]{{ system ~ " " if system and loop.last and m.role == "user" }}
{%- if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}
{%- else %}{{ m.content }}{% endif %}
{% endfor %}"""
# These can show any chat, once it is rearranged.
WILLING = {
    "alternating": tool_templates.PLAIN,
    "nemo": _TOOLS + NEMO,
    # As Mistral Small's, which has a place for a system message, and shows tools only to a user.
    "tools beside a user": NEMO.replace(
        '{{ system ~ " " if system and loop.last and m.role == "user" }}',
        '{{ tools[0].function.name if tools and m.role == "user" }}',
    ).replace("{% for m in turns %}", "{{ system }}{% for m in turns %}"),
    # As Mistral's own, which takes a result only after a call or another result.
    "results after calls": _TOOLS
    + "{% for m in messages %}{{ raise_exception('no call') if m.role == 'tool' and (loop.first "
    "or loop.previtem.role == 'user') }}{% endfor %}" + NEMO,
    "llama": tool_templates.LLAMA.replace("{{ m.content }}", "{{ m.content | tojson }}"),
    "granite": tool_templates.GRANITE,
    "hermes": tool_templates.HERMES,
    "first call only": tool_templates.HERMES.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
    "no arguments": tool_templates.HERMES.replace("c.function | tojson", "c.function.name"),
    "no system": _EACH.replace("messages", "messages if m.role != 'system'"),
    # As SmolLM3's.
    "first system only": _EACH.replace(
        "{{ m.content }}", "{{ m.content if loop.first or m.role != 'system' }}"
    ),
    # As R1's, which drops earlier thinking too.
    "last system only": (
        "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
        "{% for m in messages if m.role != 'system' %}"
        "[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
    ),
    "no empty answer": _EACH.replace(
        "m.content", "m.content if m.content or m.role != 'assistant' else raise_exception('empty')"
    ),
}
LOSSY = {
    "last turns only": _EACH.replace("messages", "messages[-3:]"),
    "starts only": _EACH.replace("m.content", "m.content[:40]"),
    "no answers": _EACH.replace("messages", "messages if m.role != 'assistant'"),
}
TOOLS = [{"type": "function", "function": {"name": "offered"}}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SHOWN_CALL = '[TOOL_CALLS][{"name": "f", "arguments": {}}]'


def written_here(name, messages, tools=(), **options):
    named = [Tool(tool["function"]["name"]) for tool in tools]
    return write_prompt(unsandboxed(name), list(map(normalize, messages)), named, **options)[0]


@functools.cache
def unsandboxed(name):
    """A process for each template would take most of the tests' time."""
    template = ChatTemplate(Path(), {}, (WILLING | LOSSY)[name])
    template._sandbox = jinja_dialect.render
    return template


@pytest.fixture(scope="module", params=["here", pytest.param("served", marks=pytest.mark.slow)])
def prompt(request, tmp_path_factory):
    """Gives the prompt, or raises the reason for a refusal."""
    folder, servers = tiny_model.write(tmp_path_factory.mktemp("model")), {}
    tokenizer = tiny_model.tokenizer()

    def served(name, messages, **body):
        if name not in servers:
            executor, source = FakeExecutor(limits(max_model_len=8192)), (WILLING | LOSSY)[name]
            started = live.in_thread(folder, executor, chat_template=source)
            servers[name] = stack.enter_context(started)
        status, reply = servers[name].post("/tokenize", messages=messages, **body)
        if status == 400:
            raise InvalidRequest(reply["error"]["message"])
        return tokenizer.decode(reply["tokens"])

    with contextlib.ExitStack() as stack:
        yield served if request.param == "served" else written_here


def chat(*turns):
    """Each turn is a role and a text, such as "user:hi". The role "call" has a call too."""
    pairs = (turn.split(":") for turn in turns)
    calling = {"role": "assistant", "tool_calls": [CALL]}
    return [{"content": x} | (calling if role == "call" else {"role": role}) for role, x in pairs]


def test_turns_of_one_role_are_joined_where_they_must_alternate(prompt):
    messages = chat("user:a", "user:b", "assistant:c", "assistant:d", "user:e")
    joined = "[user]a\n\nb[assistant]c\n\nd[user]e"
    assert prompt("alternating", messages, add_generation_prompt=False) == joined
    assert prompt("nemo", messages) == joined
    assert prompt("alternating", messages[:4], continue_final_message=True) + "[user]e" == joined
    assert prompt("alternating", messages[3:]) == "[user][assistant]d[user]e[assistant]"


def test_a_user_may_follow_a_result(prompt):
    assert prompt("nemo", chat("user:a", "call:", "tool:b", "user:c")) == (
        f"[user]a[assistant]{SHOWN_CALL}[tool]b[assistant][user]c"
    )


def test_a_system_message_that_the_template_would_lose_is_moved(prompt):
    assert prompt("nemo", chat("system:a", "user:b", "call:", "tool:c")) == (
        f"[user]a\n\nb[assistant]{SHOWN_CALL}[tool]c"
    )
    two = chat("system:a", "developer:b", "user:c")
    assert prompt("last system only", two) == "a\n\nb[user]c"
    assert prompt("first system only", two) == "[system]a\n\nb[user]c"
    later = chat("system:a", "user:b", "assistant:c", "system:d", "user:e")
    assert prompt("first system only", later) == "[system]a[user]b[assistant]c[user]d\n\ne"
    for name in ("alternating", "no system"):
        folded = prompt(name, later, add_generation_prompt=False)
        assert folded == "[user]a\n\nb[assistant]c[user]d\n\ne"


def test_text_beside_a_call_comes_just_before_it(prompt):
    messages = chat("user:a", "call:b", "tool:c", "assistant:d", "call:e", "tool:f", "assistant:g")
    assert prompt("nemo", messages) == (
        f"[user]a[assistant]b{SHOWN_CALL}[tool]c[assistant]d\n\ne{SHOWN_CALL}[tool]f[assistant]g"
    )
    assert prompt("llama", messages[:3]) == (
        '[user]"a"[assistant]"b"[assistant]{"name": "f", "parameters": {}}[ipython]"c"[assistant]'
    )


def test_tools_that_the_template_would_lose_are_shown(prompt):
    text = prompt("tools beside a user", chat("system:a", "call:", "tool:b"), tools=TOOLS)
    assert "offered" in text and SHOWN_CALL in text


def test_a_result_that_the_template_refuses_goes_to_the_user(prompt):
    messages = chat("user:a", "call:", "tool:b", "user:c", "tool:d")
    assert prompt("results after calls", messages, tools=TOOLS) == (
        f"[tools]offered[user]a[assistant]{SHOWN_CALL}"
        "[user]<tool_response>\nb\n</tool_response>\nc\n<tool_response>\nd\n</tool_response>"
    )


def test_earlier_thinking_may_be_dropped(prompt):
    messages = chat("user:a", "assistant:<think>b</think>c", "assistant:<think>d</think>", "user:e")
    assert prompt("last system only", messages) == "[user]a[assistant]c[assistant][user]e"
    rearranged = prompt("last system only", [*chat("system:x", "system:y"), *messages])
    assert rearranged == "x\n\ny[user]a[assistant]c[assistant][user]e"


def test_a_refusal_names_the_message_even_if_its_text_is_elsewhere_in_the_prompt(prompt):
    with pytest.raises(
        InvalidRequest, match="leaves out text of message 2, whose role is assistant"
    ):
        prompt("no answers", chat("user:a", "assistant:a", "user:a"))


def random_chat(rng):
    """Each text, call and argument has a word of its own, such as w7w."""
    words = (f"w{number}w" for number in itertools.count())
    messages = []
    for role in rng.choices(
        ["system", "user", "assistant", "call"], [1, 3, 2, 2], k=rng.randint(1, 6)
    ):
        filling = rng.choice([" ", '\n"é" <b> ', " and so on" * 5])
        text = "" if rng.random() < 0.15 else f"{next(words)}{filling}{next(words)}"
        messages.append({"role": role.replace("call", "assistant"), "content": text})
        if role == "call":
            functions = [
                {"name": next(words), "arguments": json.dumps({"a": next(words)})}
                for _ in range(rng.choice([1, 1, 2]))
            ]
            calls = [{"id": f"id{at}", "function": x} for at, x in enumerate(functions)]
            messages[-1]["tool_calls"] = calls
            for call in calls[: rng.choice([0, 2, 2, 2])]:
                messages.append(
                    {"role": "tool", "content": next(words), "tool_call_id": call["id"]}
                )
    messages.insert(rng.randint(0, 1) * len(messages), {"role": "user", "content": next(words)})
    messages[-1]["content"] += " " + next(words)
    return messages


def words_in(text):
    return sorted(re.findall(r"w\d+w", text))


@functools.cache
def compiled(source):
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(source)


def plainly(source, messages):
    """Jinja's own rendering, which is empty for a chat that the template refuses."""
    with contextlib.suppress(jinja2.UndefinedError):  # It has no `raise_exception` to call.
        return compiled(source).render(messages=messages, tools=None, add_generation_prompt=True)
    return ""


@pytest.mark.parametrize("name", [*WILLING, *LOSSY])
def test_every_text_is_in_the_prompt_once_or_the_chat_is_refused(prompt, name):
    rng, refusals = random.Random(name), 0
    for _ in range(60):
        messages, tools = random_chat(rng), rng.choice([[], TOOLS])
        words = words_in(json.dumps(messages))
        try:
            text = prompt(name, messages, tools=tools)
        except InvalidRequest as error:
            assert name in LOSSY and "leaves out" in str(error), messages
            refusals += 1
            continue
        assert words_in(text) == words and ("offered" in text) == bool(tools), messages
        if not tools and not any("tool_calls" in each for each in messages):
            plain = plainly((WILLING | LOSSY)[name], messages)
            assert text == plain or words_in(plain) != words or not plain, messages
    assert bool(refusals) == (name in LOSSY)
