"""Mixtures of experts, as they are sharded, loaded and run."""

import dataclasses
import mmap
import tracemalloc

import jax
import numpy as np
import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.platform import devices
from slipstream_engine.weights.loader import load_weights
from slipstream_engine.weights.model import abstract_model, device_bytes, make_model
from tests.reference import FAMILIES
from tests.support.folders import copy_of, refused
from tests.support.scoring import load, score


def resized(name, **experts):
    config = read_config(FAMILIES / name)
    return dataclasses.replace(config, experts=dataclasses.replace(config.experts, **experts))


@pytest.mark.parametrize(
    ("count", "width", "held", "inputs"),
    [(8, 1024, 8, 256), (8, 768, 2, 768), (6, 768, 6, 192)],
    ids=["wide", "narrow", "narrow, but too few to share out"],
)
def test_narrow_experts_are_shared_out_whole(count, width, held, inputs):
    config = resized("mixtral", count=count, width=width)
    down = (
        abstract_model(config, 4, "tpu", EngineOptions())
        .weight_types()
        .layers[0]
        .experts.expert_down
    )
    assert (down.experts, down.inputs) == (held, inputs)
    assert 4 * device_bytes(down) == 2 * count * width * config.width


def test_experts_that_cannot_be_split_get_the_sizes_that_work(tmp_path):
    folder = copy_of("mixtral", tmp_path, intermediate_size=18)
    with pytest.raises(SetupError, match=r"5 experts or their width of 18; .* are 1, 2$"):
        load(folder, tensor_parallel_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])  # They are split by width, and whole.
@pytest.mark.parametrize(
    ("recipe", "kernels"), [("int8", "portable"), ("w8a8", "portable"), ("int4", "reference")]
)
def test_quantized_experts_are_the_same_on_any_number_of_shards(name, recipe, kernels):
    """These kernels do not round activations."""
    folder, options = FAMILIES / name, {"quantization": recipe, "cpu_kernels": kernels}
    whole, split = (score(folder, tensor_parallel_size=size, **options) for size in (1, 4))
    np.testing.assert_allclose(split, whole, atol=1e-4)
    assert 1e-4 < np.median(np.abs(whole - score(folder))) < (0.6 if recipe == "int4" else 0.06)


def test_a_missing_or_misshapen_expert_is_named(tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.4.w3.weight"
    refused(copy_of("mixtral", tmp_path, lambda tensors: tensors.pop(name)), f"no tensor {name}")
    refused(copy_of("granitemoe", tmp_path, num_local_experts=6), "config implies [6, 26, 24]")


def test_loading_holds_a_few_experts_beyond_the_model(monkeypatch):
    config = dataclasses.replace(resized("mixtral", count=64, width=512), width=256)
    options = EngineOptions(load_format="dummy")
    model = make_model(config, devices.mesh_of(jax.devices()[:1]), "cpu", options)
    by_name = sorted(read_checkpoint(find_model(str(FAMILIES / "mixtral")), config, options))
    # The weights are mapped, which tracemalloc does not see. It sees all else that NumPy holds.
    mapped, new_map = {}, mmap.mmap

    def recorded(*arguments, **flags):
        memory = new_map(*arguments, **flags)
        mapped[np.frombuffer(memory, np.uint8).ctypes.data] = len(memory)
        return memory

    monkeypatch.setattr(mmap, "mmap", recorded)
    tracemalloc.start()
    try:
        weights = load_weights(model, ((x, y._replace(values=y.values.copy())) for x, y in by_name))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * 2 * 512 * 256 < device_bytes(weights) / 20
    assert weights.layers[1].experts.expert_gate_up.values.unsafe_buffer_pointer() in mapped
    assert sum(mapped.values()) < device_bytes(weights) + 64 * 2**20  # One slab is partly used.
