import json

import pytest

from slipstream_engine.errors import SetupError
from slipstream_server.errors import InvalidRequest
from slipstream_server.text.templates.chat_template import ChatTemplate, find_template_source
from tests.reference import from_transformers
from tests.support.tool_templates import PLAIN

HELLO = [{"role": "system", "content": "hello"}]


def template(folder, source):
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
    return ChatTemplate(folder, {"eos_token": "<|im_end|>"})


def test_the_dialect_is_that_of_transformers(tmp_path):
    case = from_transformers()["template"]
    assert '"z": 1, "a": "é < 3"' in case["rendered"]
    assert template(tmp_path, case["source"]).render(case["messages"]) == case["rendered"]


def test_a_list_of_named_templates_gives_its_default(tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert ChatTemplate(tmp_path, {}).render(HELLO) == "yes"


def test_each_failure_gives_its_reason(tmp_path):
    with pytest.raises(InvalidRequest, match=r"no chat template.*--chat-template"):
        ChatTemplate(tmp_path, {}).render(HELLO)
    with pytest.raises(InvalidRequest, match="System role not supported"):
        template(tmp_path, "{{ raise_exception('System role not supported') }}").render(HELLO)
    with pytest.raises(InvalidRequest, match="unsafe"):
        template(tmp_path, "{{ messages.append(1) }}").render(HELLO)
    with pytest.raises(SetupError, match="not valid, at line 2"):
        template(tmp_path, "\n{% endfor %}")


def test_each_source_wins_over_the_one_before(tmp_path):
    for name in ("tokenizer_config.json", "chat_template.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert find_template_source(tmp_path, None) == name
    assert template(tmp_path, "jinja").render(HELLO) == "jinja"
    assert find_template_source(tmp_path, "{{ 1 }}") == "{{ 1 }}"
    assert find_template_source(tmp_path / "chat_template.json", None) is None


def test_an_override_is_a_file_or_the_template_itself(tmp_path):
    source = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}{# " + "x" * 5000 + " #}"
    (tmp_path / "{{mine}}").write_text(source, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": source}))
    for override in (source, str(tmp_path / "{{mine}}"), str(tmp_path / "mine.json")):
        assert ChatTemplate(tmp_path, {}, override).render(HELLO) == "hello\n"


def test_a_bad_override_is_refused_at_the_start(tmp_path):
    (tmp_path / "empty.jinja").write_text("\n")
    for override, reason in {
        "templates/chatml.jinja": "neither a file nor",
        "": "neither a file nor",
        str(tmp_path): "cannot read",
        str(tmp_path / "empty.jinja"): "holds no chat template",
        "{% endfor %}": "from --chat-template is not valid",
    }.items():
        with pytest.raises(SetupError, match=reason):
            ChatTemplate(tmp_path, {}, override)


def test_a_continued_message_ends_the_prompt_as_the_template_would_write_it(tmp_path):
    messages = [{"role": "user", "content": "a "}, {"role": "assistant", "content": "a "}]
    for source, expected in {
        PLAIN: "[user]a[assistant]a",
        "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}": "a <|im_end|>a ",
    }.items():
        assert template(tmp_path, source).render(messages, continue_final_message=True) == expected
    with pytest.raises(InvalidRequest, match="cannot be continued"):
        template(tmp_path, "no").render(messages, continue_final_message=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% include '/etc/hostname' %}", "no loader"),
        ("{{ 9 ** (9 ** 9) }}", "took more than 1 seconds"),
        ("{{ 'a' * 10 ** 10 }}", "too much memory"),
        ("{{ 'a'.ljust(2 ** 25 + 1) }}", "wrote more than"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
    ],
)
def test_a_template_cannot_escape_or_run_away_and_the_next_chat_is_served(tmp_path, source, cause):
    chat = [{"role": "user", "content": "a"}]
    guarded = "{% if messages[1] %}" + source.replace("9 **", "(messages|length + 7) **")
    template = ChatTemplate(tmp_path, {}, guarded + "{% else %}fine{% endif %}", seconds=1)
    with pytest.raises(InvalidRequest, match=cause):
        template.render(chat * 2)
    assert template.render(chat) == "fine"
