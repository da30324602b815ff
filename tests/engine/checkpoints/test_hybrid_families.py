"""Checkpoints of Gemma 4, Qwen3.5 and gpt-oss: what is skipped, converted and quantized."""

import logging

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.engine.checkpoints.test_converted import convert
from tests.reference import FAMILIES
from tests.support.folders import copy_of, refused, tensors_of
from tests.support.scoring import score

NAMES = ["gemma4", "gemma4-moe", "gpt-oss-odd", "qwen3.5", "qwen3.5-moe"]


def with_tensors(name, folder, *names):
    path = copy_of(name, folder) / "model.safetensors"
    save_file(load_file(path) | dict.fromkeys(names, np.ones((2, 2), np.float32)), path)
    return folder


@pytest.mark.parametrize(
    ("name", "extra", "notices"),
    [
        ("qwen3.5", "mtp.layers.0.fc.weight", ["the vision model", "multi-token prediction"]),
        ("gemma4-unified", "model.audio_tower.a", ["the vision model", "2 arrays of the audio"]),
        ("gemma4", "model.layers.4.self_attn.k_proj.weight", ["share another's keys"]),
    ],
)
def test_what_plays_no_part_in_text_is_skipped_aloud(tmp_path, caplog, name, extra, notices):
    with caplog.at_level(logging.INFO, "slipstream_engine"):
        found = tensors_of(with_tensors(name, tmp_path, extra))
    assert all(notice in caplog.text for notice in notices)
    np.testing.assert_equal(found, tensors_of(FAMILIES / name))


def test_values_for_a_layer_whose_keys_are_its_values_are_refused(tmp_path):
    extra = "model.language_model.layers.2.self_attn.v_proj.weight"
    refused(with_tensors("gemma4-moe", tmp_path, extra), "for which the config has no place")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_conversion_holds_what_quantizing_at_load_gives(tmp_path, name):
    out = convert(FAMILIES / name, tmp_path / "out", "int4")
    np.testing.assert_equal(tensors_of(out), tensors_of(FAMILIES / name, quantization="int4"))


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.02), ("w8a8", 0.02), ("int4", 0.6)])
@pytest.mark.parametrize("name", NAMES)
def test_quantized_on_two_devices_is_near_floats(name, quantization, bound):
    """Tokens that barely choose an expert may change their choice, so the median counts."""
    exact = score(FAMILIES / name)
    rounded = score(
        FAMILIES / name, quantization=quantization, kv_cache_dtype="int8", tensor_parallel_size=2
    )
    assert 0 < np.median((np.exp(exact) * (exact - rounded)).sum(axis=1)) < bound
