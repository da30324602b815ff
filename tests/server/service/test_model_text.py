"""Which files give the stop tokens, when flags name parts of a model."""

import json
import shutil

import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server.launch.placement import assign_replicas
from slipstream_server.service.model_text import read_model
from tests.reference import FAMILIES
from tests.support import live, tiny_model
from tests.support.fake_executor import FakeExecutor, limits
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


@pytest.mark.parametrize(
    ("turn", "is_stop"),
    [
        ("{{ m.content }} <eot>\n", True),
        ("<eot>{{ m.content }}", True),  # Only the next turn's start ends an answer.
        ("{{ m.content }}{{ '</s>' if loop.last else '<eot>' }}", False),
        ("<eot>{{ m.content }}</s>", False),
        ("User: {{ m.content }}\n", False),
        ("{{ raise_exception('<eot>') }}", False),
    ],
)
def test_the_token_that_ends_an_answer_in_the_template_is_a_stop(tmp_path, turn, is_stop):
    (tiny_model.write(tmp_path) / "generation_config.json").unlink()
    tokenizer = tiny_model.tokenizer()
    tokenizer.add_tokens(["User"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    source = "{% for m in messages %}" + turn + "{% endfor %}"
    stop_ids = read_model(str(tmp_path), SourceOptions(), source).tokenizer.stop_ids
    assert stop_ids == {tiny_model.EOS, *[tiny_model.END_OF_TURN] * is_stop}


def test_an_answer_stops_at_the_end_of_its_turn(tmp_path):
    (tiny_model.write(tmp_path) / "generation_config.json").unlink()
    source = "{% for m in messages %}{{ m.content }}<eot>{% endfor %}"
    executor = FakeExecutor(limits(), lambda x: 97 if x[-1] > 255 else tiny_model.END_OF_TURN)
    with live.in_thread(tmp_path, executor, chat_template=source) as server:
        messages = [{"role": "user", "content": "hi"}]
        (choice,) = server.post("/v1/chat/completions", messages=messages)[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("a", "stop")


def start_up(model, load_format="auto", **source):
    """What `serve` and `LLM` do before they start any process. Gives the tokenizer."""
    text = read_model(str(model), SourceOptions(**source), None)
    assign_replicas(text.checkpoint, EngineOptions(device="cpu", load_format=load_format))
    return text.tokenizer


@pytest.mark.parametrize("names", [("vocab.json", "merges.txt"), ("tekken.json",), ()])
def test_token_ids_only_must_be_asked_for(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(SetupError, match=r"has no tokenizer.json.*--skip-tokenizer-init.*save_pre"):
        start_up(copy_of("qwen2", tmp_path))
    assert start_up(tmp_path, "dummy").token_bytes(7) == b" 7"
    assert start_up(tmp_path, skip_tokenizer_init=True).token_bytes(7) == b" 7"


def test_a_conversion_that_was_stored_without_a_tokenizer_opens_as_it_is():
    assert start_up("tests/samples/checkpoint-v1-int8").token_bytes(7) == b" 7"


def test_a_tokenizer_that_is_there_can_be_skipped_but_not_one_that_is_named(tiny_folder):
    tokenizer = start_up(tiny_folder, skip_tokenizer_init=True)
    assert tokenizer.token_bytes(97) == b" 97" and tiny_model.END_OF_TURN in tokenizer.stop_ids
    with pytest.raises(SetupError, match="pass only one of them"):
        start_up(tiny_folder, skip_tokenizer_init=True, tokenizer=str(tiny_folder))


def test_only_added_tokens_may_lie_beyond_the_vocabulary(tiny_folder, tmp_path):
    with pytest.raises(SetupError, match="has 261 tokens and the model only 101"):
        start_up(FAMILIES / "qwen2", tokenizer=str(tiny_folder))
    folder, tokenizer = tiny_model.write(tmp_path, vocab_size=261), tiny_model.tokenizer()
    tokenizer.add_special_tokens(["<image_soft_token>"])  # As in Gemma 3's text models.
    tokenizer.save(str(folder / "tokenizer.json"))
    assert start_up(folder).encode("<image_soft_token>", add_special_tokens=False) == [261]
