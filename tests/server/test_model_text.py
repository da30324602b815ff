"""Which files give the stop tokens, when flags name parts of a model."""

import json
import shutil

from slipstream_engine.options import SourceOptions
from slipstream_server.model_text import read_model
from tests.support import tiny_model
from tests.support.folders import copy_of


def test_another_config_keeps_the_models_own_generation_config(tmp_path):
    folder = tiny_model.write(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    edited = shutil.copy(folder / "config.json", tmp_path / "edited.json")
    found = read_model(str(folder), SourceOptions(hf_config_path=str(edited)), None)
    assert found.tokenizer.stop_ids >= {7, 9} and found.checkpoint.generation == folder


def test_a_tokenizers_folder_brings_one_to_a_preset(tmp_path):
    folder = tiny_model.write(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 7}))
    found = read_model("llama-3-8b", SourceOptions(tokenizer=str(folder)), None)
    assert found.tokenizer.stop_ids >= {7, 128_009}


def test_having_no_stop_token_is_warned_of(tiny_folder, tmp_path, caplog):
    folder = copy_of("mistral", tmp_path, eos_token_id=None)
    (folder / "generation_config.json").unlink(missing_ok=True)
    shutil.copy(tiny_folder / "tokenizer.json", folder)
    assert not read_model(str(folder), SourceOptions(), None).tokenizer.stop_ids
    assert "answers run to their length limit" in caplog.text
