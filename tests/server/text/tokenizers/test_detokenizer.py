import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from slipstream_server.text.tokenizers.detokenizer import Detokenizer, StopStrings
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer
from tests.support import tiny_model


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return load_tokenizer(tiny_folder)


def pieces(tokenizer, tokens, starts_text=False):
    detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_only_an_unfinished_character_is_held_back(tokenizer):
    assert pieces(tokenizer, "a😀b".encode()) == ["a", "", "", "", "😀", "b", ""]
    assert pieces(tokenizer, "a😀".encode()[:3]) == ["a", "", "", "\ufffd"]


@given(st.lists(st.integers(0, 270) | st.sampled_from("é日😀".encode())))
def test_the_stream_joins_to_what_the_library_decodes(tokenizer, tokens):
    assert "".join(pieces(tokenizer, tokens)) == tiny_model.tokenizer().decode(tokens)


def test_sentencepiece_keeps_the_space_of_a_continuation_and_not_of_an_answer(tmp_path):
    vocab = ["▁", "a", "▁Good", "▁morning", *(f"<0x{byte:02X}>" for byte in "é".encode())]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(vocab)}, [], byte_fallback=True
    )
    built = tokenizers.Tokenizer(model)
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    built.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    built.save(str(tmp_path / "tokenizer.json"))
    tokens = [3, 0, 4, 5, 2]
    assert "".join(pieces(load_tokenizer(tmp_path), tokens)) == " morning é Good"
    assert "".join(pieces(load_tokenizer(tmp_path), tokens, True)) == built.decode(tokens)


def test_truncation_left_in_the_file_does_not_change_a_prompt(tmp_path):
    built = tiny_model.tokenizer()
    built.enable_truncation(16)
    built.enable_padding(length=64)
    built.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("x" * 40, add_special_tokens=False) == [ord("x")] * 40


@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc")))
def test_stop_strings_cut_at_the_same_place_for_any_split(stops, parts):
    filtered, sent, seen = StopStrings(stops), "", ""
    for part in parts:
        sent, seen = sent + filtered.add(part), seen + part
        if filtered.found:
            break
        held = seen.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    text = expected = "".join(parts)
    for end in range(len(text) + 1):
        if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(ending)]
            break
    assert sent + filtered.flush() == expected
