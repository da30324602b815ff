"""SentencePiece models, against the library's own ids and text."""

import io
import json
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer, sentencepiece_model_pb2

from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.text.tokenizers.detokenizer import Detokenizer
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits

UNK, BOS, EOS, INST, TURN, SIZE = 0, 1, 2, 3, 4, 320
GEMMA = {"add_dummy_prefix": False, "bos_piece": "<bos>", "eos_piece": "<eos>"}


def train(**changes):
    """With Llama 2's settings."""
    written = io.BytesIO()
    options = {
        "model_type": "bpe",
        "vocab_size": SIZE,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "control_symbols": ["[INST]"],
        "user_defined_symbols": ["<start_of_turn>"],
    }
    SentencePieceTrainer.train(
        sentence_iterator=iter(["Good morning to the    café world", "a Good morning"]),
        model_writer=written,
        minloglevel=2,
        num_threads=1,
        **options | changes,
    )
    return written.getvalue()


LLAMA = train()
library = SentencePieceProcessor(model_proto=LLAMA)


def load(folder, model=LLAMA, **config):
    (folder / "tokenizer.model").write_bytes(model)
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder)


def ids(*pieces):
    return [piece if isinstance(piece, int) else library.piece_to_id(piece) for piece in pieces]


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def streamed(tokenizer, tokens, **options):
    detokenizer = Detokenizer(tokenizer, **{"starts_text": True} | options)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@pytest.fixture(scope="module", params=["t5", "llama", "gemma", "trimming"])
def pair(request, tmp_path_factory):
    """Ours, from a file with none beside it, and the library's."""
    if request.param == "t5":
        raw = Path(
            huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")
        ).read_bytes()
    else:
        changes = {"llama": {}, "gemma": GEMMA, "trimming": {"remove_extra_whitespaces": True}}
        raw = train(**changes[request.param])
    path = tmp_path_factory.mktemp("model") / "any.name"
    path.write_bytes(raw)
    return load_tokenizer(path), SentencePieceProcessor(model_proto=raw)


WORDS = [
    "Good",
    " morning",
    " ",
    "  ",
    "\n",
    "▁",
    "é",
    "日本",
    "😀",
    "<start_of_turn>",
    "<unk>",
    "<",
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=5)).map("".join))
def test_a_text_gives_the_ids_and_the_text_of_the_library(pair, text):
    ours, theirs = pair
    tokens = theirs.encode(text)
    assert plain(ours, text) == tokens
    assert ours.encode(text, add_special_tokens=True) == theirs.encode(
        text, add_bos=theirs.bos_id() >= 0
    )
    assert streamed(ours, tokens) == theirs.decode(tokens)


@settings(max_examples=100)
@given(st.data())
def test_any_ids_stream_to_the_text_of_the_library(pair, data):
    ours, theirs = pair
    awkward = ["▁", "▁▁", "▁Good", *(f"<0x{byte:02X}>" for byte in " 日😀".encode())]
    token = st.sampled_from([*range(5), *theirs.piece_to_id(awkward)])
    tokens = data.draw(st.lists(token | st.integers(0, len(theirs) - 1)))
    assert streamed(ours, tokens) == theirs.decode(tokens)
    prompt = theirs.encode("Good")
    assert "Good" + streamed(ours, tokens, starts_text=False) == theirs.decode(prompt + tokens)


@pytest.mark.parametrize(
    "pieces",
    [
        ["▁", "▁", "▁Good"],
        ["<0x20>", "▁Good"],
        ["<0xE6>", "<0x97>", "▁Good"],
        ["<0xE6>", EOS, "<0x97>", "<0xA5>"],
    ],
)
def test_leading_spaces_and_broken_characters(pair, pieces):
    ours, theirs = pair
    tokens = [piece if piece == EOS else theirs.piece_to_id(piece) for piece in pieces]
    assert streamed(ours, tokens) == theirs.decode(tokens)


def test_an_id_beyond_the_vocabulary_says_nothing(tmp_path):
    assert streamed(load(tmp_path), ids(SIZE, "▁Good", 10**6, "▁morning")) == "Good morning"


def test_a_bare_model_names_and_finds_its_control_pieces(tmp_path):
    gemma = load(tmp_path, train(**GEMMA))
    assert gemma.special_tokens == {
        "bos_token": "<bos>",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
    }
    assert plain(gemma, "<bos><start_of_turn><eos>") == [BOS, TURN, EOS]
    assert (gemma.bos_id, gemma.stop_ids) == (BOS, {EOS})
    llama, tokens = load(tmp_path), ids(BOS, INST, "▁Good", EOS)
    assert llama.encode("<s>[INST]Good</s>", add_special_tokens=True) == tokens
    assert streamed(llama, tokens, keep_special=True) == "<s>[INST]Good</s>"


def test_the_config_says_what_surrounds_a_text(tmp_path):
    tokenizer = load(tmp_path, add_bos_token=False, add_eos_token=True)
    assert tokenizer.encode("Good", add_special_tokens=True) == ids("▁Good", EOS)


@pytest.mark.parametrize(
    ("config", "text", "pieces"),
    [
        ({"legacy": True}, "a</s>a", ["▁a", EOS, "▁a"]),
        ({"legacy": False}, "a</s>a</s> a", ["▁a", EOS, "a", EOS, "▁a"]),
        ({"legacy": False}, "<s>a", [BOS, "a"]),
        ({"legacy": False}, " a", ["▁a"]),
        ({"tokenizer_class": "LlamaTokenizer"}, "a</s>a", ["▁a", EOS, "a"]),
        ({"tokenizer_class": "LlamaTokenizer", "legacy": True}, "a</s> a", ["▁a", EOS, "▁a"]),
        ({"add_prefix_space": False}, "a</s>a", ["a", EOS, "a"]),
    ],
)
def test_the_dummy_prefix_is_where_transformers_puts_it(tmp_path, config, text, pieces):
    assert plain(load(tmp_path, **config), text) == ids(*pieces)


def test_a_model_that_trims_keeps_the_space_after_a_special_token(tmp_path):
    raw = train(remove_extra_whitespaces=True)
    expected = SentencePieceProcessor(model_proto=raw).piece_to_id(["</s>", "▁a", "</s>", "a"])
    assert plain(load(tmp_path, raw, legacy=False), "</s> a</s>a") == expected


def test_added_tokens(tmp_path, caplog):
    user, end, word, old = range(SIZE, SIZE + 4)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|user|>": user, "<|user|>2": old}))
    tokenizer = load(
        tmp_path,
        legacy=False,
        eos_token="<|end|>",
        unk_token="<unk>",
        additional_special_tokens=["<start_of_turn>", "<nowhere>"],
        added_tokens_decoder={
            user: {"content": "<|user|>", "special": True, "rstrip": True, "normalized": False},
            end: {"content": "<|end|>", "lstrip": True},
            word: {"content": "t", "single_word": True},
        },
    )
    tokens = ids(user, "a", end, "▁a", old, UNK, TURN, word, "▁to")
    assert plain(tokenizer, "<|user|>\n a \n<|end|> a<|user|>2<unk><start_of_turn>t to") == tokens
    assert streamed(tokenizer, tokens) == "a a<|user|>2t to"
    assert tokenizer.stop_ids == {end}
    assert "plain text: <nowhere>" in caplog.text
    with pytest.raises(SetupError, match=r"tokenizer_config\.json has an added token"):
        load(tmp_path, added_tokens_decoder={"first": {"content": "a"}})


def only_pieces():
    """The start of the file, which the library loads without a complaint."""
    proto = sentencepiece_model_pb2.ModelProto
    return proto(pieces=proto.FromString(LLAMA).pieces[:5]).SerializeToString()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (LLAMA[:-3], "truncated"),
        (only_pieces(), "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"IQ== 0\nIg== 1\n", "tiktoken"),
    ],
    ids=["empty", "cut", "cut between pieces", "pointer", "tiktoken"],
)
def test_a_file_that_is_no_model_is_refused(tmp_path, content, cause):
    with pytest.raises(SetupError, match=rf"\A{tmp_path}/tokenizer\.model is not .*{cause}.*\Z"):
        load(tmp_path, content)


def test_a_completion_keeps_its_space_and_every_route_has_one_bos(tmp_path):
    load(tmp_path, chat_template="{{ bos_token }}{{ messages[0].content }}")
    (morning,), seen = ids("▁morning"), set()
    executor = FakeExecutor(limits(), lambda context: seen.add(tuple(context)) or morning)
    with live.in_thread(tmp_path, executor) as server:
        _, reply = server.post("/v1/completions", prompt="Good", max_tokens=1)
        assert reply["choices"][0]["text"] == " morning"
        (event,) = server.events("/v1/completions", prompt="<s>Good", max_tokens=1)
        assert event["choices"][0]["text"] == " morning"
        messages = [{"role": "user", "content": "Good"}]
        _, reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1)
        assert reply["choices"][0]["message"]["content"] == "morning"
        (reply,) = server.stub.Decode(pb.DecodeRequest(text_content={"text": "Good"}, max_tokens=1))
        assert reply.stream_content.samples[0].text == " morning"
    assert seen == {tuple(library.encode("Good", add_bos=True))}
