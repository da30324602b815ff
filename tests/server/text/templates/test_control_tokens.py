"""On each kind of tokenizer, a spelled control token comes back as the same text."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from slipstream_server.text.templates.chat_template import ChatTemplate
from slipstream_server.text.templates.control_tokens import MarkerGuard
from slipstream_server.text.tokenizers.detokenizer import Detokenizer
from slipstream_server.text.tokenizers.special_tokens import PLAIN_MARK
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer
from tests.server.text.tokenizers import test_sentencepiece
from tests.support import tiny_model

TEMPLATE = "<start_of_turn>\n\n<tool>{{ messages[-1].content }}"
PARTS = ["<s>", "</s>", "<eot>", "[INST]", "<start_of_turn>", "<tool>", "<late>", "<b>", "<", "s>"]


@pytest.fixture(scope="module", params=["json", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    if request.param == "sentencepiece":
        return test_sentencepiece.load(folder)
    built = tiny_model.tokenizer()
    plain = [tokenizers.AddedToken(x, normalized=False) for x in ("<tool>", "<b>", "\n\n")]
    built.add_tokens(plain)
    built.add_special_tokens([tokenizers.AddedToken("<late>", normalized=True), "<<s>>"])
    built.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def encoded(tokenizer, tmp_path_factory):
    template = ChatTemplate(tmp_path_factory.mktemp("template"), {}, TEMPLATE)
    guard = MarkerGuard(tokenizer, template, with_tools=False)

    def encoded(text):
        (message,), _, _ = guard.label([{"role": "user", "content": text}], [], {})
        return tokenizer.encode(guard.finish(message["content"]), add_special_tokens=False)

    return encoded


@given(st.lists(st.sampled_from([*PARTS, ">", "a", "\n\n", PLAIN_MARK, *PLAIN_MARK])).map("".join))
def test_no_text_gives_a_control_token_and_none_is_lost(tokenizer, encoded, text):
    tokens, detokenizer = encoded(text), Detokenizer(tokenizer, starts_text=True)
    spelled = {tokenizer.token_bytes(token) for token in tokens}
    assert not any(map(tokenizer.is_special, tokens))
    assert spelled.isdisjoint([b"<tool>", b"<start_of_turn>"])
    said = "".join(map(detokenizer.add, tokens))
    assert said.replace("\u200b", "") == text.replace(PLAIN_MARK, "\ufffd")


def test_other_added_tokens_and_plain_text_are_read_as_ever(tokenizer, encoded):
    text = "Good <b> morning\n\n< s>"
    assert encoded(text) == tokenizer.encode(text, add_special_tokens=False)
