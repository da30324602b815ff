"""Quantizes weights on the host. No recipe needs calibration data."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.platform import host
from slipstream_engine.sizes import ceil_div, round_up

# How a matrix is stored. A checkpoint in four bits keeps its own groups, under the last four.
Recipe = Literal["none", "int8", "w8a8", "int4", "int4-g32", "int4-g64", "int4-g128", "mxfp4"]


class Groups(NamedTuple):
    size: int  # The inputs that share a scale and a zero point.
    scale_dtype: Any
    has_zeros: bool = True


# float32 holds any checkpoint's scales exactly.
INT4_GROUPS: dict[Recipe, Groups] = {
    "int4": Groups(32, ml_dtypes.bfloat16),
    "int4-g32": Groups(32, np.float32),
    "int4-g64": Groups(64, np.float32),
    "int4-g128": Groups(128, np.float32),
    "mxfp4": Groups(32, np.uint8, has_zeros=False),
}
# In mxfp4, a value from -7 to 7 stands for the magnitude at its index here, with its own sign. A
# scale stands for 2 ** (scale - MXFP4_BIAS).
MXFP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
MXFP4_BIAS = 127
GROUP = INT4_GROUPS["int4"].size
ZERO_STEPS = 16  # A zero point is stored in sixteenths of a level.
# w8a8 rotates each block of 64 inputs by this matrix, in both the weights and the activations. The
# product stays the same, and outliers spread over the block, so one scale can serve a token.
HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6) / np.float32(8)
# A matrix's inputs are padded with zeros to a multiple of this.
INPUT_UNITS: dict[Recipe, int] = {"none": 1, "int8": 1, "w8a8": len(HADAMARD)}
INPUT_UNITS |= {recipe: groups.size for recipe, groups in INT4_GROUPS.items()}

# Where int4 tries to put a group's lowest and highest weights: inside or past the end levels.
_END_LEVELS = tuple(itertools.product((-7.8, -8.4), (6.8, 7.4)))
_SAMPLED_ROWS = 512  # Enough to tell the size of a matrix's columns.
# Small enough that the float32 copies stay in the processor's cache.
_ELEMENTS_AT_ONCE = 1 << 17
_MAX_THREADS = 8  # More threads would only wait for the GIL.

_Rounded = tuple[NDArray[Any], ...]  # Levels, scales, and for int4 zero points.


class Tensor(NamedTuple):
    """A plain tensor on the host. Outside mxfp4, weight = (value - zero / ZERO_STEPS) * scale."""

    recipe: Recipe
    # [outputs, inputs] or [size]. Quantized, they are int8, and in four bits from -8 to 7.
    values: NDArray[Any]
    scales: NDArray[Any] | None = None  # [outputs] in float32, or in four bits [outputs, groups]
    zeros: NDArray[Any] | None = None  # [outputs, groups] in int8, if the groups have them


def quantize(weights: NDArray[Any], recipe: Recipe) -> Tensor:
    """Raises ValueError for weights that are not finite."""
    if recipe == "none":
        return Tensor(recipe, weights)
    rounding = _rounding(weights, recipe)
    outputs, inputs = weights.shape
    values = np.empty((outputs, round_up(inputs, INPUT_UNITS[recipe])), np.int8)
    step = max(1, _ELEMENTS_AT_ONCE // inputs)

    def round_rows(first: int) -> list[NDArray[Any]]:
        given = weights[first : first + step]
        rows = np.zeros((len(given), values.shape[1]), np.float32)
        rows[:, :inputs] = given
        with np.errstate(invalid="ignore"):  # NaN and infinity end up in a scale.
            values[first : first + step], *of_rows = rounding(rows)
        return of_rows

    with ThreadPoolExecutor(min(host.usable_cores(), _MAX_THREADS)) as pool:
        pieces = pool.map(round_rows, range(0, outputs, step))
        scales, *zeros = (np.concatenate(each) for each in zip(*pieces, strict=True))
    if not np.isfinite(scales).all():
        raise ValueError("it holds NaN or infinity")
    return Tensor(recipe, values, scales, *zeros)


def _rounding(weights: NDArray[Any], recipe: Recipe) -> Callable[[NDArray[np.float32]], _Rounded]:
    if recipe == "int4":
        return functools.partial(_int4, importance=_importance(weights))
    return {"int8": _int8, "w8a8": _w8a8}[recipe]


def _int8(rows: NDArray[np.float32]) -> _Rounded:
    scales = np.maximum(rows.max(axis=1), -rows.min(axis=1)) / 127
    rows /= _nonzero(scales)[:, None]
    return np.rint(rows, out=rows), scales


def _w8a8(rows: NDArray[np.float32]) -> _Rounded:
    # Multiply as a stack of small products, because BLAS would start threads for a large one.
    return _int8((rows.reshape(len(rows), -1, len(HADAMARD)) @ HADAMARD).reshape(rows.shape))


def _importance(weights: NDArray[Any]) -> NDArray[np.float32]:
    """Guesses how much an error in each column matters: [GROUP, groups], adding up to 1 in each.

    A few inputs of a trained matrix are far larger than the rest, and training tends to leave
    their columns unusually small. The cap stops a column that is merely unused from ruling its
    group.
    """
    outputs, inputs = weights.shape
    sample = weights[:: ceil_div(outputs, _SAMPLED_ROWS)].astype(np.float32)
    sizes = np.abs(sample, out=sample).mean(axis=0, dtype=np.float64)
    columns = np.zeros(round_up(inputs, GROUP), np.float32)  # Padding does not matter at all.
    with np.errstate(invalid="ignore"):
        columns[:inputs] = (np.median(sizes) / _nonzero(sizes)).clip(1, 4) ** 4
    groups = columns.reshape(-1, GROUP).T
    shares: NDArray[np.float32] = groups / groups.sum(axis=0)
    return shares


def _int4(rows: NDArray[np.float32], importance: NDArray[np.float32]) -> _Rounded:
    """Rounds each group in a few ways, fits a line from levels to weights for each by weighted
    least squares, and keeps the line with the least error."""
    # With a group's weights a row apart, NumPy reduces many groups at once.
    groups = np.ascontiguousarray(rows.reshape(-1, GROUP).T)  # [GROUP, groups]
    importance = np.tile(importance, len(rows))
    # The range includes zero, since a stored zero point cannot lie outside the levels.
    lowest, highest = groups.min(axis=0, initial=0) / 15, groups.max(axis=0, initial=0) / 15
    steps = highest - lowest
    in_steps = groups / _nonzero(steps)  # Now no sum can overflow.
    mean = _dot(importance, in_steps)
    centred, positions = in_steps - mean, in_steps / 15 - lowest / _nonzero(steps)

    fits = []  # [candidates, 3, groups]
    for first, last in _END_LEVELS:
        levels = _nearest_levels(positions * (last - first) + first)
        mean_level = _dot(importance, levels)
        levels -= mean_level
        weighted = importance * levels
        # The small terms give a slope of one step to a group whose levels are all the same.
        fits.append((mean_level, _dot(weighted, centred) + 1e-4, _dot(weighted, levels) + 1e-4))
    best = np.argmax([covariance**2 / variance for _, covariance, variance in fits], axis=0)
    mean_level, covariance, variance = np.take_along_axis(np.array(fits), best[None, None], 0)[0]

    # Each is fitted to those before it as they are stored: zero point, scale, and then levels.
    zeros = np.rint((mean_level - mean * variance / covariance) * ZERO_STEPS).clip(-128, 127)
    offset = mean_level - zeros / ZERO_STEPS
    slopes = (covariance + mean * offset) / (variance + offset**2)
    scales = (slopes * steps).astype(ml_dtypes.bfloat16)
    levels = _nearest_levels(groups / _nonzero(scales.astype(np.float32)) + zeros / ZERO_STEPS)
    return tuple(x.reshape(len(rows), -1) for x in (levels.T, scales, zeros.astype(np.int8)))


def _nearest_levels(exact: NDArray[Any]) -> NDArray[np.float32]:
    return np.clip(np.rint(exact, out=exact), -8, 7, out=exact)


def _dot(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    sums: NDArray[np.float32] = np.einsum("ig,ig->g", a, b)
    return sums


def _nonzero(divisors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Replaces zero divisors by one, so that an all-zero group quantizes to zeros."""
    return np.where(divisors == 0, np.float32(1), divisors)
