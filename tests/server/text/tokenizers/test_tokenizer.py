"""Which tokenizer a path gives, and what the model's configs add to it."""

import json

import pytest

from slipstream_engine.errors import SetupError
from slipstream_server.errors import InvalidRequest
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer
from tests.support import tiny_model
from tests.support.tiny_model import BOS, END_OF_TURN, EOS


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "preset.json"
    path.write_text(json.dumps({"eos_token_id": [7, 8], "text_config": {"bos_token_id": 9}}))
    return path


def test_without_a_tokenizer_only_ids_are_taken(config):
    for paths in ([config], [config, config], [config.parent]):
        with pytest.raises(InvalidRequest, match="token ids"):
            load_tokenizer(*paths).encode("a", add_special_tokens=True)
    tokenizer = load_tokenizer(config)
    assert (tokenizer.bos_id, tokenizer.stop_ids) == (9, {7, 8})


def test_an_override_must_hold_a_tokenizer(config, tiny_folder):
    for path in (config, config.parent, config.parent / "missing.model"):
        with pytest.raises(SetupError, match=f"no tokenizer at {path}"):
            load_tokenizer(path, tiny_folder)


def test_stop_ids_come_from_the_tokenizer_and_the_model(config, tiny_folder):
    for path in (tiny_folder, tiny_folder / "tokenizer.json"):
        tokenizer = load_tokenizer(path, config)
        assert (tokenizer.bos_id, tokenizer.stop_ids) == (BOS, {EOS, 7, 8})
        assert load_tokenizer(path).stop_ids == {EOS, END_OF_TURN}


def test_a_lone_json_file_takes_the_roles_from_the_model(tmp_path, tiny_folder):
    tiny_model.tokenizer().save(str(tmp_path / "mine.json"))
    tokenizer = load_tokenizer(tmp_path / "mine.json", tiny_folder)
    assert tokenizer.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_tokens_that_only_the_files_beside_it_add_are_found(tmp_path):
    """transformers 5 gives these ids."""
    tiny_model.tokenizer().save(str(tmp_path / "tokenizer.json"))
    added = {
        "261": {"content": "<call>", "rstrip": True},
        "262": {"content": "<x>", "special": True},
    }
    settings = {"added_tokens_decoder": added, "additional_special_tokens": ["aE"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode("<call> b<x>aE", add_special_tokens=True)
    assert ids == [BOS, 261, ord("b"), 262, 259]
    assert list(filter(tokenizer.is_special, ids)) == [BOS, 262, 259]
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<far>": 300}))
    with pytest.raises(SetupError, match="give '<far>' the id 300"):
        load_tokenizer(tmp_path)


def test_splitting_special_tokens_is_refused(tmp_path):
    tiny_model.tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"split_special_tokens": true}')
    with pytest.raises(SetupError, match="split_special_tokens"):
        load_tokenizer(tmp_path)


def test_the_json_file_wins_in_a_folder(tmp_path):
    tiny_model.tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer.model").write_text("IQ== 0\n")
    assert load_tokenizer(tmp_path).encode("a", add_special_tokens=True) == [BOS, ord("a")]
