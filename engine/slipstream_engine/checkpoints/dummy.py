"""Random weights, for measuring a model that one does not have."""

import zlib
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def read_dummy(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """The same for a name every time, and of a size that keeps activations finite."""
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    outputs, inputs = shape
    # Each row is the one above moved along by one, since drawing 70 billion numbers takes long.
    draws = np.random.default_rng(zlib.crc32(name.encode())).normal(size=outputs + inputs - 1)
    return sliding_window_view((draws * inputs**-0.5).astype(ml_dtypes.bfloat16), inputs)
