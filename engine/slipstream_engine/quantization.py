"""Weights to int8, on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Small enough that the float32 copy stays in the processor's cache.
_ELEMENTS_AT_ONCE = 1 << 16


def quantize_int8(weights: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """[outputs, inputs] as values in -127..127 and a scale per output channel, [outputs]."""
    values = np.empty(weights.shape, np.int8)
    scales = np.empty(len(weights), np.float32)
    step = max(1, _ELEMENTS_AT_ONCE // weights.shape[1])
    for first in range(0, len(weights), step):
        rows = weights[first : first + step].astype(np.float32)
        scale = np.abs(rows).max(axis=1, keepdims=True) / 127
        rows /= np.where(scale > 0, scale, 1)  # A channel of zeros stays zeros.
        values[first : first + step] = np.rint(rows, out=rows)
        scales[first : first + step] = scale[:, 0]
    return values, scales
