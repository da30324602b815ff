"""Opening devices, and placing weights on them."""

import dataclasses

import jax
import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.platform import devices, host
from slipstream_engine.weights.loader import load_weights
from slipstream_engine.weights.model import make_model
from tests.support import scoring, tiny_model


def test_heads_that_do_not_divide_get_the_sizes_that_work(tmp_path):
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 99}
    with pytest.raises(SetupError, match="that work are 1, 3, 9"):
        scoring.load(tiny_model.write(tmp_path, **shape), tensor_parallel_size=2)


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
    options = EngineOptions(quantization=quantization, cpu_kernels="reference", load_format="dummy")
    model = make_model(config, devices.mesh_of(jax.devices()), "cpu", options)
    earlier, seen, put = {id(x): x for x in jax.live_arrays()}, set(), jax.device_put

    def watch(*arguments):
        placed = put(*arguments)
        arrays = (x for x in jax.live_arrays() if id(x) not in earlier)
        seen.update(x.sharding.shard_shape(x.shape) for x in arrays)
        return placed

    monkeypatch.setattr(jax, "device_put", watch)
    tensors = read_checkpoint(find_model(str(tiny_folder)), config, options)
    with jax.transfer_guard("disallow"):
        weights = jax.tree.leaves(load_weights(model, tensors))
    assert model.mesh.size == 8 and (128, 72) in seen  # An eighth of the embedding.
    assert seen == {x.sharding.shard_shape(x.shape) for x in weights}
    assert all(x.sharding.shard_shape(x.shape)[0] == len(x) // 8 for x in weights if x.ndim == 2)


def test_each_tensor_is_placed_before_the_next_but_two_is_read(tiny_folder):
    """Three, since a query, a key and a value are stacked."""
    config, options = read_config(tiny_folder), EngineOptions(load_format="dummy")
    model = make_model(config, devices.mesh_of(jax.devices()[:1]), "cpu", options)
    earlier, placed = {id(x): x for x in jax.live_arrays()}, []

    def watched():
        for tensor in read_checkpoint(find_model(str(tiny_folder)), config, options):
            placed.append(sum(id(x) not in earlier for x in jax.live_arrays()))
            yield tensor

    load_weights(model, watched())
    assert len(placed) == 21 and all(a < b for a, b in zip(placed, placed[3:], strict=False))
