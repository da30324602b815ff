"""What the recipes mean, spelled out in float64, and a tensor as the kernels take it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import scipy.linalg

from slipstream_engine.kernels.interface import Matrix


def packed(kernels, tensor):
    arrays, (outputs, inputs) = kernels.pack(tensor), tensor.values.shape
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    assert types == kernels.packed_types(outputs, inputs, tensor.recipe)
    arrays = zip(("values", "scales", "zeros"), jax.tree.map(jnp.asarray, arrays), strict=True)
    return Matrix(**dict(arrays), recipe=tensor.recipe, outputs=outputs, inputs=inputs)


def rotated(rows):
    return rows @ np.kron(np.eye(rows.shape[1] // 64), scipy.linalg.hadamard(64) / 8)


def as_floats(tensor):
    """For w8a8, still rotated."""
    outputs, inputs = tensor.values.shape

    def by_weight(array):
        array = array.astype(np.float64).reshape(outputs, -1)
        return np.repeat(array, inputs // array.shape[1], axis=1)

    if tensor.recipe == "mxfp4":
        # The three low bits of an E2M1 number count its magnitudes in order.
        magnitudes = np.abs(tensor.values).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
        scales = by_weight(tensor.scales.view(ml_dtypes.float8_e8m0fnu))
        return np.sign(tensor.values) * magnitudes * scales
    zeros = 0 if tensor.zeros is None else by_weight(tensor.zeros) / 16
    return (tensor.values - zeros) * by_weight(tensor.scales)
