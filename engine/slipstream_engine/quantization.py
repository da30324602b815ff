"""Quantizes weights. No recipe needs calibration data.

Each way of rounding takes NumPy's arrays as a model loads, and JAX's in a program on a device.
"""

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
        if recipe == "mxfp4" and not np.isfinite(rows).all():  # Its scales could not show it.
            raise ValueError("it holds NaN or infinity")
        with np.errstate(invalid="ignore"):  # NaN and infinity end up in a scale.
            values[first : first + step], *of_rows = rounding(rows)
        return of_rows

    with thread_pool() as pool:
        pieces = pool.map(round_rows, range(0, outputs, step))
        scales, *zeros = (np.concatenate(each) for each in zip(*pieces, strict=True))
    if not np.isfinite(scales).all():
        raise ValueError("it holds NaN or infinity")
    return Tensor(recipe, values, scales, *zeros)


def thread_pool() -> ThreadPoolExecutor:
    """Threads for rounding and packing a matrix, some rows at a time."""
    return ThreadPoolExecutor(min(host.usable_cores(), _MAX_THREADS))


def traced_rounding(weights: Any, recipe: Recipe) -> Callable[[Any], tuple[Any, ...]]:
    """For a JAX array that is known to be finite. Its function rounds any of the array's rows as
    `quantize` would, to the arrays of a `Tensor`."""
    rounding, padding = _rounding(weights, recipe), -weights.shape[1] % INPUT_UNITS[recipe]

    def round_rows(given: Any) -> tuple[Any, ...]:
        rows = namespace_of(given).pad(given.astype(np.float32), [(0, 0), (0, padding)])
        levels, *of_rows = rounding(rows)
        return levels.astype(np.int8), *of_rows

    return round_rows


def namespace_of(array: Any) -> Any:
    """numpy or jax.numpy."""
    return array.__array_namespace__()


def _rounding(weights: NDArray[Any], recipe: Recipe) -> Callable[[NDArray[np.float32]], _Rounded]:
    if (groups := INT4_GROUPS.get(recipe)) and groups.has_zeros:
        importance = _importance(weights, groups.size)
        return functools.partial(_int4, importance=importance, scale_dtype=groups.scale_dtype)
    return {"int8": _int8, "w8a8": _w8a8, "mxfp4": _mxfp4}[recipe]


def _int8(rows: NDArray[np.float32]) -> _Rounded:
    xp = namespace_of(rows)
    scales = _divided(abs(xp.maximum(rows.max(axis=1), -rows.min(axis=1))), np.float32(127))
    return xp.rint(_divided(rows, _nonzero(scales)[:, None])), scales


def _divided(array: NDArray[np.float32], divisor: Any) -> NDArray[np.float32]:
    """XLA would multiply by the inverse of a divisor that is broadcast, and so round otherwise."""
    array /= divisor if (xp := namespace_of(array)) is np else xp.where(array == 0, 1, divisor)
    return array


def _w8a8(rows: NDArray[np.float32]) -> _Rounded:
    # Multiply as a stack of small products, because BLAS would start threads for a large one.
    return _int8((rows.reshape(len(rows), -1, len(HADAMARD)) @ HADAMARD).reshape(rows.shape))


def _mxfp4(rows: NDArray[np.float32]) -> _Rounded:
    """A group gets the least scale that clips nothing, so weights that were MXFP4 stay exact."""
    xp, groups = namespace_of(rows), rows.reshape(len(rows), -1, INT4_GROUPS["mxfp4"].size)
    fractions, exponents = xp.frexp(abs(groups).max(axis=2))
    # The largest magnitude, 6, is 0.75 * 2 ** 3.
    exponents = xp.maximum(exponents - 3 + (fractions > 0.75), 1 - MXFP4_BIAS)
    sizes = abs(groups) * xp.ldexp(np.float32(1), -exponents)[..., None]
    # MXFP4_MAGNITUDES rises in steps of a half, then of one, and then of two.
    levels = xp.rint(xp.minimum(xp.minimum(2 * sizes, sizes + 2), sizes / 2 + 4))
    scales = (exponents + MXFP4_BIAS).astype(np.uint8)
    return xp.copysign(levels, groups).reshape(rows.shape), scales


def _importance(weights: NDArray[Any], group: int) -> NDArray[np.float32]:
    """Guesses how much an error in each column matters: [group, groups], adding up to 1 in each.

    A few inputs of a trained matrix are far larger than the rest, and training tends to leave
    their columns unusually small. The cap stops a column that is merely unused from ruling its
    group.
    """
    xp, (outputs, inputs) = namespace_of(weights), weights.shape
    sample = weights[:: ceil_div(outputs, _SAMPLED_ROWS)].astype(np.float32)
    sizes = abs(sample).mean(axis=0, dtype=float)
    with np.errstate(invalid="ignore"):
        columns = (xp.median(sizes) / _nonzero(sizes)).clip(1, 4) ** 4
    # Padding does not matter at all.
    groups = xp.pad(columns.astype(np.float32), (0, -inputs % group)).reshape(-1, group).T
    shares: NDArray[np.float32] = groups / groups.sum(axis=0)
    return shares


def _int4(rows: NDArray[np.float32], importance: NDArray[np.float32], scale_dtype: Any) -> _Rounded:
    """Rounds each group in a few ways, fits a line from levels to weights for each by weighted
    least squares, and keeps the line with the least error."""
    xp = namespace_of(rows)
    # With a group's weights a row apart, NumPy reduces many groups at once.
    groups = rows.reshape(-1, len(importance)).T.copy()  # [group, groups]
    importance = xp.tile(importance, len(rows))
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
    table = xp.asarray(fits)
    best = xp.argmax(table[:, 1] ** 2 / table[:, 2], axis=0)
    mean_level, covariance, variance = xp.take_along_axis(table, best[None, None], 0)[0]

    # Each is fitted to those before it as they are stored: zero point, scale, and then levels.
    zeros = xp.rint((mean_level - mean * variance / covariance) * ZERO_STEPS).clip(-128, 127)
    offset = mean_level - zeros / ZERO_STEPS
    slopes = (covariance + mean * offset) / (variance + offset**2)
    scales = (slopes * steps).astype(scale_dtype)
    levels = _nearest_levels(groups / _nonzero(scales.astype(np.float32)) + zeros / ZERO_STEPS)
    return tuple(x.reshape(len(rows), -1) for x in (levels.T, scales, zeros.astype(np.int8)))


def _nearest_levels(exact: NDArray[Any]) -> NDArray[np.float32]:
    levels: NDArray[np.float32] = exact.round().clip(-8, 7)
    return levels


def _dot(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    sums: NDArray[np.float32] = namespace_of(a).einsum("ig,ig->g", a, b)
    return sums


def _nonzero(divisors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Replaces zero divisors by one, so that an all-zero group quantizes to zeros."""
    safe: NDArray[np.float32] = namespace_of(divisors).where(divisors == 0, np.float32(1), divisors)
    return safe
