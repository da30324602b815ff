"""A tokenizer.json in Llama 2's first layout. transformers 5.27 gives these pieces."""

import json

import pytest
import tokenizers
from tokenizers import decoders, normalizers

from slipstream_server.text.tokenizers.detokenizer import Detokenizer
from slipstream_server.text.tokenizers.special_tokens import PLAIN_MARK
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer

PIECES = ["<unk>", "<s>", "</s>", "▁", "▁b", *"ab[INST]</s>", "▁a", "<a>", "<b>"]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
A = str(PIECES.index("<a>"))


def write(folder, settings, family="llama", **others):
    vocabulary = {piece: token for token, piece in enumerate(PIECES[:-2])}
    merges = [("▁", "a"), ("▁", "b")]
    built = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    built.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    built.add_special_tokens([tokenizers.AddedToken(x, normalized=True) for x in PIECES[:3]])
    built.save(str(folder / "tokenizer.json"))
    config = {"model_type": family, "vocab_size": len(PIECES)}
    for name, content in {"config": config, "tokenizer_config": settings, **others}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def pieces_of(tokenizer, text):
    return " ".join(PIECES[token] for token in tokenizer.encode(text, add_special_tokens=False))


def listing(**tokens):
    return {"added_tokens_decoder": tokens}


END = {"2": {"content": "</s>", "special": True, "normalized": False}}
CASES = [
    ("llama", LLAMA, "b</s><s>[INST]", "▁b </s> <s> [ I N S T ]"),
    ("llama", LLAMA, " b</s> b", "▁b </s> ▁b"),
    ("llama", LLAMA | {"legacy": True}, "b</s><s>[I", "▁b </s> <s> ▁ [ I"),
    ("llama", LLAMA | {"add_prefix_space": False}, "b</s>b", "b </s> b"),
    ("llama", PLAIN, "b</s>", "▁b < / s >"),
    ("mistral", LLAMA | listing(**END), "b</s>b", "▁b </s> ▁b"),
    ("llama", PLAIN | listing(**{A: {"content": "<a>", "special": True}}), "b<a>", "▁b <a>"),
    ("llama", PLAIN | listing(**{A: {"content": "<a>"}}), "b <a>", "▁b <a>"),
    ("llama", PLAIN | {"additional_special_tokens": ["<b>"], "pad_token": "<a>"}, "<b>", "<b>"),
    ("llama", PLAIN | {"pad_token": "<a>"}, "b<a>", "▁b <a>"),
]


@pytest.mark.parametrize(("family", "settings", "text", "pieces"), CASES)
def test_a_text_gives_the_ids_of_transformers(tmp_path, family, settings, text, pieces):
    assert pieces_of(load_tokenizer(write(tmp_path, settings, family)), text) == pieces


def test_llamas_markers_decode_as_they_were_and_a_marked_one_stays_text(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path, LLAMA))
    detokenizer = Detokenizer(tokenizer, starts_text=True, keep_special=True)
    ids = tokenizer.encode(text := "b</s><s>[INST] b", add_special_tokens=False)
    assert "".join(map(detokenizer.add, ids)) == text
    assert pieces_of(tokenizer, f"b<{PLAIN_MARK}/s>") == "▁b < / s >"


def test_the_older_map_names_the_end_unless_the_config_lists_ids(tmp_path):
    settings, older = PLAIN | {"eos_token": "</s>"}, {"eos_token": "<unk>"}
    assert load_tokenizer(write(tmp_path, settings, special_tokens_map=older)).stop_ids == {0}
    assert load_tokenizer(write(tmp_path, settings | listing(**END))).stop_ids == {2}


def test_a_named_token_that_the_model_has_no_row_for_stays_text(tmp_path):
    settings = PLAIN | {"additional_special_tokens": ["<a>", "<b>", "[S]"]}
    assert pieces_of(load_tokenizer(write(tmp_path, settings)), "[S]") == "▁ [ S ]"
