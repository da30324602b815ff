"""Streams a checkpoint onto the devices: read, quantize, cut, pack and place, a tensor at a time.

So the host holds one matrix at most, and no device ever holds more than its own shard.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.model import ArrayType, Model
from slipstream_engine.models.decoder import Weights
from slipstream_engine.progress import with_progress
from slipstream_engine.quantization import quantize_int8
from slipstream_engine.sharding import MatrixSource, VectorSource, weight_sources

# Gives the tensor of a name, after checking that it has the shape.
ReadTensor = Callable[[str, tuple[int, ...]], NDArray[Any]]


def load_weights(model: Model, read: ReadTensor) -> Weights[Matrix, jax.Array]:
    sources, tree = jax.tree.flatten(weight_sources(model.config, model.mesh.size))
    loaded = [
        _load_gain(model, read, source)
        if isinstance(source, VectorSource)
        else _load_matrix(model, read, source)
        for source in with_progress(sources, "Loading weights")
    ]
    weights: Weights[Matrix, jax.Array] = jax.tree.unflatten(tree, loaded)
    return weights


def _place(array_type: ArrayType, make_shard: Callable[[int], NDArray[Any]]) -> jax.Array:
    """Builds an array on the mesh from what `make_shard` gives for each device in turn."""
    devices = array_type.sharding.mesh.devices.flat
    shards = [jax.device_put(make_shard(index), device) for index, device in enumerate(devices)]
    # Without the wait, host copies would pile up ahead of the transfers.
    jax.block_until_ready(shards)
    return jax.make_array_from_single_device_arrays(array_type.shape, array_type.sharding, shards)


def _load_gain(model: Model, read: ReadTensor, source: VectorSource) -> jax.Array:
    vector = read(source.name, (source.size,)).astype(np.float32) + model.config.norm_gain_offset
    return _place(model.whole(vector.shape, vector.dtype), lambda _: vector)


def _load_matrix(model: Model, read: ReadTensor, source: MatrixSource) -> Matrix:
    values: list[NDArray[Any]] = []  # [outputs, inputs] for each part
    scales: list[NDArray[Any]] = []  # [outputs] for each part
    for part in source.parts:
        tensor = read(part.name, part.shape)
        if model.quantization == "int8":
            # Before the cut, so that the model is the same on any number of shards.
            tensor, scale = quantize_int8(tensor)
            scales.append(scale)
        else:
            tensor = tensor.astype(model.dtype, copy=False)
        values.append(tensor)

    def stack(arrays: list[NDArray[Any]], shard: int) -> NDArray[Any]:
        pieces = zip(source.parts, arrays, strict=True)
        return np.concatenate([part.cut(array, shard) for part, array in pieces])

    matrix = model.matrix_type(source)
    return Matrix(
        values=_place(matrix.values, lambda shard: model.kernels.pack(stack(values, shard))),
        scales=_place(matrix.scales, lambda shard: stack(scales, shard)) if scales else None,
        outputs=matrix.outputs,
        inputs=matrix.inputs,
    )
