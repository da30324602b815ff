"""Hugging Face folders as they really are, and each way in which one can be wrong."""

import json
import logging
import pickle
import shutil

import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from slipstream_engine.checkpoints.huggingface import read_huggingface
from slipstream_engine.models.families import read_config
from tests.reference import FAMILIES
from tests.support import tiny_model
from tests.support.folders import copy_of, refused, tensors_of

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def assert_same(folder, name):
    np.testing.assert_equal(tensors_of(folder), tensors_of(FAMILIES / name))


@pytest.mark.parametrize("left", ["model.safetensors.index.json", "model[.-]*[jf]*"])
def test_a_whole_model_in_one_file_comes_before_a_stale_index(tmp_path, caplog, left):
    """transformers leaves the index when it saves a model over one in shards."""
    copy_of("mistral", tmp_path)
    for file in (FAMILIES / "llama2").glob(left):
        shutil.copy(file, tmp_path)
    assert_same(tmp_path, "mistral")
    assert "and not the files that model.safetensors.index.json names" in caplog.text
    for cut in ("", '{"weight_map": {"model'):
        (tmp_path / "model.safetensors.index.json").write_text(cut)
        assert_same(tmp_path, "mistral")


def test_the_index_decides_which_files_are_read(tmp_path):
    index = copy_of("llama2", tmp_path) / "model.safetensors.index.json"
    for stray in ("consolidated", "model"):
        save_file({NORM: np.zeros(24, np.float32)}, tmp_path / f"{stray}.safetensors")
    assert_same(tmp_path, "llama2")
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    refused(tmp_path, "has no model-00002-of-00002.safetensors")
    index.write_text(json.dumps({"weight_map": {"a": "../one.safetensors"}}))
    refused(tmp_path, "outside its folder")
    index.write_text(json.dumps({"weight_map": None}))
    refused(tmp_path, "needs a weight_map")


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.update({HEAD: x[EMBEDDING].astype(np.float32)}),
        lambda x: x.update({HEAD: x.pop(EMBEDDING)}),
        lambda x: x.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, "f")}),
    ],
    ids=["a tied head too", "only the tied head", "RoPE's frequencies"],
)
def test_what_repeats_something_else_changes_nothing(tmp_path, edit):
    assert_same(copy_of("qwen3", tmp_path, edit), "qwen3")


def test_a_vision_tower_is_left_out_aloud(caplog):
    with caplog.at_level(logging.INFO, "slipstream_engine"):
        assert "layers/2/key_norm" in tensors_of(FAMILIES / "gemma3-vision")
    assert "arrays of the vision model" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"intermediate_size": 64},
            "safetensors: *has shape [24, 40], but the config implies [24, 64]",
        ),
        ({"num_hidden_layers": 3, "layer_types": None}, "no tensor model.layers.2."),
        (
            {"num_hidden_layers": 1, "layer_types": None},
            "safetensors holds model.layers.1.*no place",
        ),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"edit": lambda x: x.pop(NORM)}, "no tensor model.norm.weight"),
        ({"edit": lambda x: x.update({"score.weight": x[NORM]})}, "holds score.weight"),
        ({"edit": lambda x: x.update({HEAD: -x[EMBEDDING]})}, "differs from the embedding"),
        (
            {"edit": lambda x: x.update({NORM: np.ones(24, "i1")})},
            "is stored as int8*quantization_config",
        ),
    ],
)
def test_weights_that_do_not_match_the_config_are_named(tmp_path, changes, message):
    refused(copy_of("qwen3", tmp_path, **changes), message)


@pytest.mark.parametrize("recipe", ["int8", "w8a8", "int4"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_weights_that_are_not_finite_are_not_quantized(tmp_path, recipe, bad):
    copy_of("qwen3", tmp_path, lambda x: x["model.layers.1.mlp.up_proj.weight"].put(50, bad))
    refused(tmp_path, "layers/1/up: it holds NaN or infinity", quantization=recipe)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_nor_are_they_served_unquantized(tmp_path, dtype, bad):
    for stored, name in [(EMBEDDING, "embedding"), (HEAD, "head"), (NORM, "final_norm")]:
        weights = {key: x.astype(dtype) for key, x in tiny_model.tensors().items()}
        weights[stored].put(-1, bad)
        refused(tiny_model.write(tmp_path, weights), f"{name} holds NaN or infinity")


def test_a_value_that_overflows_in_bfloat16_is_refused_there(tmp_path):
    weights = tiny_model.tensors()
    weights[HEAD][5, 5] = -3.4e38
    refused(tiny_model.write(tmp_path, weights), "head holds 3.4e+38*bfloat16", dtype="bfloat16")
    assert tensors_of(tmp_path, dtype="float32")
    weights[HEAD][5, 5] = -3.3e38
    assert tensors_of(tiny_model.write(tmp_path, weights), dtype="bfloat16")


def test_an_adapter_is_not_left_out_in_silence(tmp_path):
    (copy_of("qwen3", tmp_path) / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(tmp_path, "has an adapter_config.json*Merge it*take that file away")
    (tmp_path / "config.json").unlink()
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    refused(tmp_path, "no base model*slipstream serve org/base --enable-lora --lora-modules")


def test_missing_and_broken_files_are_named(tmp_path):
    refused(tmp_path / "absent", "there is no folder")
    refused("", "name is empty")
    refused(tmp_path, "has no config.json")
    weights = copy_of("qwen3", tmp_path) / "model.safetensors"
    refused(weights, "is a file; give the folder")
    refused(tmp_path / "config.json", "is only a config")
    refused(tmp_path, "--revision is for a model on the hub", {"revision": "v2"})
    refused(tmp_path, "--rope-order is for MaxText", {"rope_order": "halves"})
    refused(tmp_path, "is no tokenizer", {"tokenizer": str(tmp_path / "config.json")})
    weights.write_bytes(weights.read_bytes()[:-100])
    refused(tmp_path, "model.safetensors is not a whole safetensors file")
    (tmp_path / "config.json").write_text("{,}")
    refused(tmp_path, "is not valid JSON")


def test_a_folders_code_and_pickles_are_never_run(tmp_path):
    marker = tmp_path / "ran"

    class Marking:
        def __reduce__(self):
            return marker.touch, ()

    copy_of("phi3", tmp_path, auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    (tmp_path / "modeling_phi3.py").write_text(f"open({str(marker)!r}, 'w')")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Marking()))
    assert_same(tmp_path, "phi3")
    (tmp_path / "model.safetensors").unlink()
    refused(tmp_path, "has no model.safetensors*never pickles")
    assert not marker.exists()


def test_a_file_is_read_from_start_to_end_in_one_call_a_tensor(tmp_path):
    """As a mounted bucket needs. The kernel counts the calls; a mapped file would show none."""
    weights = tiny_model.tensors(mlp_width=8000)
    weights[HEAD] = weights[HEAD].astype(np.float16)  # Which puts it last, out of the names' order.
    content = (
        tiny_model.write(tmp_path, weights, intermediate_size=8000) / "model.safetensors"
    ).read_bytes()
    tensors, us = read_huggingface(tmp_path, read_config(tmp_path)), psutil.Process()
    arrays, before = [next(tensors)[1]], us.io_counters()
    arrays += [array for _, array in tensors]
    after = us.io_counters()
    assert after.read_chars - before.read_chars > 0.9 * len(content)
    assert after.read_count - before.read_count < 2 * len(weights)
    places = [content.index(array[-1].tobytes()) for array in arrays if array.ndim == 2]
    assert places == sorted(places)
