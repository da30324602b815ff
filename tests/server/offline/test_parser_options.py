"""`LLM` takes the flags that name a model's formats."""

import pytest

from tests.server.offline.test_llm import CALLS, TOOLS, fake, open_over


@pytest.mark.slow
def test_the_named_formats_overrule_the_template(tiny_folder):
    options = {"reasoning_parser": "none", "tool_call_parser": "mistral"}
    with open_over(tiny_folder, fake(), **options) as llm:
        (result,) = llm.chat([{"role": "user", "content": "!"}], tools=TOOLS)
    assert (result.text, result.reasoning, result.tool_calls) == (CALLS, "", [])


def test_an_unknown_format_is_refused_with_those_that_there_are(tiny_folder):
    with pytest.raises(ValueError, match=r"tool_call_parser: 'xml' is not one of .*'hermes'"):
        open_over(tiny_folder, fake(), tool_call_parser="xml")
