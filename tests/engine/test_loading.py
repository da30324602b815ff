"""Model folders as they really are, and each way in which one can be wrong."""

import dataclasses
import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from slipstream_engine import devices, host
from slipstream_engine.checkpoints.dummy import read_dummy
from slipstream_engine.checkpoints.folder import fetch_weights, find_model
from slipstream_engine.checkpoints.tensors import Safetensors
from slipstream_engine.errors import SetupError
from slipstream_engine.executor import load_executor
from slipstream_engine.loader import load_weights
from slipstream_engine.model import make_model
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.quantization import quantize_int8
from tests.support import tiny_model


def refused(folder, message, **options):
    with pytest.raises(SetupError, match=re.escape(message)):
        load_executor(str(folder), EngineOptions(device="cpu", **options))


def test_a_config_with_a_byte_order_mark_crlf_and_the_newer_rope_spelling(tiny_folder, tmp_path):
    rope = tiny_model.CONFIG["rope_scaling"] | {"rope_theta": 500}
    config = tiny_model.CONFIG | {"rope_parameters": rope, "rope_scaling": None, "rope_theta": None}
    text = "\n" + json.dumps(config, indent=2) + "\n\n"
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_config(tmp_path) == read_config(tiny_folder)


def test_the_index_decides_which_files_are_read(tmp_path):
    save_file({"a": np.ones(2, ml_dtypes.bfloat16)}, tmp_path / "one.safetensors")
    save_file({"b": np.full(2, 2, np.float16)}, tmp_path / "two.safetensors")
    save_file({"a": np.zeros(2, np.float32)}, tmp_path / "stray.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}))
    tensors = Safetensors(fetch_weights(str(tmp_path), tmp_path))
    assert [tensors.read(name, (2,)).tolist() for name in "ab"] == [[1, 1], [2, 2]]
    index.write_text(json.dumps({"weight_map": {"a": "../one.safetensors"}}))
    with pytest.raises(SetupError, match="outside its folder"):
        fetch_weights(str(tmp_path), tmp_path)
    index.write_text(json.dumps({"weight_map": None}))
    with pytest.raises(SetupError, match="needs a weight_map"):
        fetch_weights(str(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"hidden_size": None}, "missing required field `hidden_size`"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"head_dim": 33}, "cannot have 33 elements"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "yarn"}}, "RoPE scaling 'yarn'"),
        ({"intermediate_size": 64}, "has shape [100, 72], but config.json implies [64, 72]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
    ],
)
def test_a_wrong_config_is_named(tmp_path, changes, message):
    refused(tiny_model.write(tmp_path, **changes), message)


def test_missing_and_broken_files_are_named(tmp_path):
    refused(tmp_path / "absent", "there is no folder")
    refused("", "name is empty")
    refused(tmp_path, "has no config.json")
    weights = tiny_model.write(tmp_path) / "model.safetensors"
    refused(weights, "is a file; give the folder")
    weights.write_bytes(weights.read_bytes()[:-100])
    refused(tmp_path, "is not a whole safetensors file")
    weights.unlink()
    refused(tmp_path, "has no model.safetensors")
    (tmp_path / "config.json").write_text("{,}")
    refused(tmp_path, "is not valid JSON")


def test_heads_that_do_not_divide_get_the_sizes_that_work(tmp_path):
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 99}
    refused(tiny_model.write(tmp_path, **shape), "that work are 1, 3, 9", tensor_parallel_size=2)


def test_a_missing_tpu_is_an_error_and_chips_are_never_passed_over(monkeypatch, tmp_path):
    for slot, (vendor, device) in enumerate([("0x1ae0", "0x0063")] * 2 + [("0x1ae0", "0x0042")]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(vendor + "\n")
        (tmp_path / str(slot) / "device").write_text(device + "\n")
    assert host.tpu_chip_count(tmp_path) == 2
    monkeypatch.setattr(host.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(host, "tpu_chip_count", lambda: 0)
    with pytest.raises(SetupError, match="no TPU chip"):
        devices.open_devices("tpu", 1)
    monkeypatch.setattr(host, "tpu_chip_count", lambda: 2)
    with pytest.raises(SetupError, match="libtpu is not installed"):
        devices.open_devices("auto", 1)


def test_chips_that_cannot_be_opened_are_an_error_with_a_remedy(monkeypatch):
    def busy(backend):
        raise RuntimeError(
            f"Unable to initialize backend '{backend}': open(/dev/vfio/0): Device or resource busy "
            "(set JAX_PLATFORMS='' to automatically choose an available backend)"
        )

    settings = {}
    monkeypatch.setattr(host, "tpu_chip_count", lambda: 8)
    monkeypatch.setattr(host.importlib.util, "find_spec", lambda name: name == "libtpu")
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax, "devices", busy)
    with pytest.raises(SetupError, match="resource busy; another process holds the chips"):
        devices.open_devices("auto", 1)
    assert settings == {"jax_platforms": "tpu"}


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_no_device_is_ever_given_a_whole_sharded_array(tiny_folder, monkeypatch, quantization):
    """Watches all that JAX holds at every transfer, since any other would be refused."""
    config = dataclasses.replace(read_config(tiny_folder), mlp_width=104)
    options = EngineOptions(quantization=quantization, cpu_kernels="reference")
    model = make_model(config, devices.mesh_of(jax.devices()), "cpu", options)
    earlier, seen, put = {id(x): x for x in jax.live_arrays()}, set(), jax.device_put

    def watch(*arguments):
        placed = put(*arguments)
        arrays = (x for x in jax.live_arrays() if id(x) not in earlier)
        seen.update(x.sharding.shard_shape(x.shape) for x in arrays)
        return placed

    monkeypatch.setattr(jax, "device_put", watch)
    with jax.transfer_guard("disallow"):
        weights = jax.tree.leaves(load_weights(model, read_dummy))
    assert model.mesh.size == 8 and (128, 72) in seen  # An eighth of the embedding.
    assert seen == {x.sharding.shard_shape(x.shape) for x in weights}
    assert all(x.sharding.shard_shape(x.shape)[0] == len(x) // 8 for x in weights if x.ndim == 2)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    {
        "gemma-2b": 2_506_172_416,
        "gemma-7b": 8_537_680_896,
        "llama-2-7b": 6_738_415_616,
        "llama-2-13b": 13_015_864_320,
        "llama-3-8b": 8_030_261_248,
        "llama-3.1-8b": 8_030_261_248,
        "llama-3.1-70b": 70_553_706_496,
    }.items(),
)
def test_a_preset_has_its_models_number_of_parameters(preset, parameters):
    mesh = devices.mesh_of(jax.devices()[:1])
    model = make_model(read_config(find_model(preset)), mesh, "tpu", EngineOptions())
    assert sum(x.size for x in jax.tree.leaves(model.weight_types())) == parameters


def test_int8_rounds_each_channel_to_its_own_nearest_step():
    weights = np.random.default_rng(0).normal(size=(300, 700)) * np.arange(300)[:, None]
    values, scales = quantize_int8(weights)
    assert not values[0].any() and (np.abs(values[1:]).max(axis=1) == 127).all()
    assert (np.abs(values * scales[:, None] - weights) <= 0.5001 * scales[:, None]).all()
