"""Placing weights on the devices."""

import dataclasses

import jax
import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.platform import devices
from slipstream_engine.weights.loader import load_weights
from slipstream_engine.weights.model import make_model
from tests.support import scoring, tiny_model


def test_heads_that_do_not_divide_get_the_sizes_that_work(tmp_path):
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 99}
    with pytest.raises(SetupError, match="that work are 1, 3, 9"):
        scoring.load(tiny_model.write(tmp_path, **shape), tensor_parallel_size=2)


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
