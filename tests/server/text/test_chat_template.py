import json

import pytest

from slipstream_engine.errors import SetupError
from slipstream_server.errors import InvalidRequest
from slipstream_server.text.chat_template import ChatTemplate
from tests.reference import from_transformers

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
    with pytest.raises(InvalidRequest, match="no chat template"):
        ChatTemplate(tmp_path, {}).render(HELLO)
    with pytest.raises(InvalidRequest, match="System role not supported"):
        template(tmp_path, "{{ raise_exception('System role not supported') }}").render(HELLO)
    with pytest.raises(InvalidRequest, match="unsafe"):
        template(tmp_path, "{{ messages.append(1) }}").render(HELLO)
    with pytest.raises(SetupError, match="not valid, at line 2"):
        template(tmp_path, "\n{% endfor %}")
