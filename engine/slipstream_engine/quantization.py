"""Quantizes weights on the host. No recipe needs calibration data."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.platform import host
from slipstream_engine.sizes import round_up

# How a matrix is stored. A checkpoint in four bits keeps its own groups, under the last three.
Recipe = Literal["none", "int8", "w8a8", "int4", "int4-g32", "int4-g64", "int4-g128"]


class Groups(NamedTuple):
    size: int  # The inputs that share a scale and a zero point.
    scale_dtype: Any


# float32 holds any checkpoint's scales exactly.
INT4_GROUPS: dict[Recipe, Groups] = {
    "int4": Groups(32, ml_dtypes.bfloat16),
    "int4-g32": Groups(32, np.float32),
    "int4-g64": Groups(64, np.float32),
    "int4-g128": Groups(128, np.float32),
}
GROUP = INT4_GROUPS["int4"].size
ZERO_STEPS = 16  # A zero point is stored in sixteenths of a level.
# w8a8 rotates each block of 64 inputs by this matrix, in both the weights and the activations. The
# product stays the same, and outliers spread over the block, so one scale can serve a token.
HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6) / np.float32(8)
# A matrix's inputs are padded with zeros to a multiple of this.
INPUT_UNITS: dict[Recipe, int] = {"none": 1, "int8": 1, "w8a8": len(HADAMARD)}
INPUT_UNITS |= {recipe: groups.size for recipe, groups in INT4_GROUPS.items()}

_PEAK_LEVELS = np.array([-8, -7.5, -7, -8.5], np.float32)  # Tried for a group's largest weight.
# Small enough that the float32 copies stay in the processor's cache.
_ELEMENTS_AT_ONCE = 1 << 17
_MAX_THREADS = 8  # More threads would only wait for the GIL.

_Rounded = tuple[NDArray[Any], ...]  # Levels, scales, and for int4 zero points.


class Tensor(NamedTuple):
    """A plain tensor on the host. A weight is (value - zero / ZERO_STEPS) * scale."""

    recipe: Recipe
    # [outputs, inputs] or [size]. Quantized, they are int8, and in four bits from -8 to 7.
    values: NDArray[Any]
    scales: NDArray[Any] | None = None  # [outputs] in float32, or in four bits [outputs, groups]
    zeros: NDArray[Any] | None = None  # [outputs, groups] in int8, only in four bits


def quantize(weights: NDArray[Any], recipe: Recipe) -> Tensor:
    """Raises ValueError for weights that are not finite."""
    if recipe == "none":
        return Tensor(recipe, weights)
    outputs, inputs = weights.shape
    values = np.empty((outputs, round_up(inputs, INPUT_UNITS[recipe])), np.int8)
    step = max(1, _ELEMENTS_AT_ONCE // inputs)

    def round_rows(first: int) -> list[NDArray[Any]]:
        given = weights[first : first + step]
        rows = np.zeros((len(given), values.shape[1]), np.float32)
        rows[:, :inputs] = given
        with np.errstate(invalid="ignore"):  # NaN and infinity end up in a scale.
            values[first : first + step], *of_rows = _ROUNDINGS[recipe](rows)
        return of_rows

    with ThreadPoolExecutor(min(host.usable_cores(), _MAX_THREADS)) as pool:
        pieces = pool.map(round_rows, range(0, outputs, step))
        scales, *zeros = (np.concatenate(each) for each in zip(*pieces, strict=True))
    if not np.isfinite(scales).all():
        raise ValueError("it holds NaN or infinity")
    return Tensor(recipe, values, scales, *zeros)


def _int8(rows: NDArray[np.float32]) -> _Rounded:
    scales = np.maximum(rows.max(axis=1), -rows.min(axis=1)) / 127
    rows /= _nonzero(scales)[:, None]
    return np.rint(rows, out=rows), scales


def _w8a8(rows: NDArray[np.float32]) -> _Rounded:
    # Multiply as a stack of small products, because BLAS would start threads for a large one.
    return _int8((rows.reshape(len(rows), -1, len(HADAMARD)) @ HADAMARD).reshape(rows.shape))


def _int4(rows: NDArray[np.float32]) -> _Rounded:
    """Levels run from -8 to 7, and a scale's sign puts its group's largest weight near -8.

    Of a few scales, each group takes the one with the least squared error, weighted by magnitude.
    An unweighted error would give up the largest weights, which matter most.
    """
    # With a group's weights a row apart, NumPy reduces many groups at once.
    groups = np.ascontiguousarray(rows.reshape(-1, GROUP).T)  # [GROUP, groups]
    highest, lowest = groups.max(axis=0), groups.min(axis=0)
    peaks = np.where(highest > -lowest, highest, lowest)
    groups /= _nonzero(peaks)
    importance = np.abs(groups)

    def levels_for(peak_level: Any) -> NDArray[np.float32]:
        levels: NDArray[np.float32] = groups * peak_level
        return np.clip(np.rint(levels, out=levels), -8, 7, out=levels)

    scales, gains = [], []  # [candidates, groups]; the error is a constant less the gain
    for peak_level in _PEAK_LEVELS:
        levels = levels_for(peak_level)
        weighted = importance * levels
        overlap = np.einsum("ig,ig->g", weighted, groups)
        scales.append(overlap / _nonzero(np.einsum("ig,ig->g", weighted, levels)))
        gains.append(scales[-1] * overlap)
    best = np.argmax(gains, axis=0)
    chosen = (peaks * np.choose(best, scales)).astype(ml_dtypes.bfloat16)
    chosen = chosen.reshape(len(rows), -1)
    levels = levels_for(_PEAK_LEVELS[best]).T.reshape(rows.shape)
    return levels, chosen, np.zeros(chosen.shape, np.int8)


def _nonzero(divisors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Replaces zero divisors by one, so that an all-zero group quantizes to zeros."""
    return np.where(divisors == 0, np.float32(1), divisors)


_ROUNDINGS: dict[Recipe, Callable[[NDArray[np.float32]], _Rounded]] = {
    "int8": _int8,
    "w8a8": _w8a8,
    "int4": _int4,
}
