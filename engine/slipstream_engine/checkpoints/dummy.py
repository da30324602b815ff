"""Random weights, for benchmarking a model without its checkpoint."""

import zlib
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from slipstream_engine.checkpoints.tensors import NamedArray
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.platform.progress import with_progress
from slipstream_engine.quantization import (
    INT4_GROUPS,
    MXFP4_BIAS,
    MXFP4_MAGNITUDES,
    ZERO_STEPS,
    Recipe,
    Tensor,
    quantize,
)


def read_dummy(config: ModelConfig) -> Iterator[NamedArray]:
    """The weights are deterministic, and small enough to keep activations finite."""
    for name, shape in with_progress(list(config.tensors().items()), "Making up weights"):
        if len(shape) == 1:
            yield name, np.full(shape, not name.endswith("_bias"), np.float32)
            continue
        outputs, inputs = shape
        # Each row is the previous row shifted by one, because drawing 70 billion numbers is slow.
        draws = np.random.default_rng(zlib.crc32(name.encode())).normal(size=outputs + inputs - 1)
        yield name, sliding_window_view((draws * inputs**-0.5).astype(ml_dtypes.bfloat16), inputs)


def dummy_tensor(weights: NDArray[Any], recipe: Recipe) -> Tensor:
    """Like `quantize`, but it also derives from int8 the recipes that only checkpoints have."""
    if recipe == "int4" or recipe not in INT4_GROUPS:
        return quantize(weights, recipe)
    _, values, scales, _ = quantize(weights, "int8")
    assert scales is not None
    size = INT4_GROUPS[recipe].size
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % size)])
    scales = np.repeat(scales[:, None], values.shape[1] // size, axis=1)
    if recipe == "mxfp4":
        step = MXFP4_MAGNITUDES[-1] / 127
        wanted = np.arange(256, dtype=np.uint8).view(np.int8) * step  # For each byte of `values`.
        nearest = np.abs(np.abs(wanted)[:, None] - MXFP4_MAGNITUDES).argmin(axis=1)
        levels = (np.sign(wanted) * nearest).astype(np.int8)[values.view(np.uint8)]
        return Tensor(
            recipe, levels, (np.log2(scales / step).round() + MXFP4_BIAS).astype(np.uint8)
        )
    # The shift rounds down, by half a level on average.
    zeros = np.full(scales.shape, -ZERO_STEPS // 2, np.int8)
    return Tensor(recipe, values >> 4, 16 * scales, zeros)
