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
from slipstream_engine.quantization import INT4_GROUPS, ZERO_STEPS, Recipe, Tensor, quantize


def read_dummy(config: ModelConfig) -> Iterator[NamedArray]:
    """The weights are deterministic, and small enough to keep activations finite."""
    for name, shape in with_progress(list(config.tensors().items()), "Making up weights"):
        if len(shape) == 1:
            yield name, np.full(shape, name.endswith("_norm"), np.float32)
            continue
        outputs, inputs = shape
        # Each row is the previous row shifted by one, because drawing 70 billion numbers is slow.
        draws = np.random.default_rng(zlib.crc32(name.encode())).normal(size=outputs + inputs - 1)
        yield name, sliding_window_view((draws * inputs**-0.5).astype(ml_dtypes.bfloat16), inputs)


def dummy_tensor(weights: NDArray[Any], recipe: Recipe) -> Tensor:
    """Like `quantize`, but it also makes the `int4-g*` recipes, from the high 4 bits of int8."""
    if recipe == "int4" or recipe not in INT4_GROUPS:
        return quantize(weights, recipe)
    _, values, scales, _ = quantize(weights, "int8")
    assert scales is not None
    size = INT4_GROUPS[recipe].size
    values = np.pad(values >> 4, [(0, 0), (0, -values.shape[1] % size)])
    scales = np.repeat(16 * scales[:, None], values.shape[1] // size, axis=1)
    # The shift rounds down, by half a level on average.
    return Tensor(recipe, values, scales, np.full(scales.shape, -ZERO_STEPS // 2, np.int8))
