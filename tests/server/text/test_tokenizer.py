"""Which tokenizer a path gives, and what the model's configs add to it."""

import json

import pytest

from slipstream_engine.errors import SetupError
from slipstream_server.errors import InvalidRequest
from slipstream_server.text.tokenizer import load_tokenizer
from tests.support import tiny_model
from tests.support.tiny_model import BOS, END_OF_TURN, EOS


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "preset.json"
    path.write_text(json.dumps({"eos_token_id": [7, 8], "text_config": {"bos_token_id": 9}}))
    return path


def test_without_a_tokenizer_only_ids_are_taken(config, caplog):
    for paths in ([config], [config, config], [config.parent]):
        caplog.clear()
        with pytest.raises(InvalidRequest, match="token ids"):
            load_tokenizer(*paths).encode("a", add_special_tokens=True)
        assert "--tokenizer" in caplog.text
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


def test_the_json_file_wins_in_a_folder(tmp_path):
    tiny_model.tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer.model").write_text("IQ== 0\n")
    assert load_tokenizer(tmp_path).encode("a", add_special_tokens=True) == [BOS, ord("a")]
