"""The arrays in which each library stores a quantized matrix, and how to unpack them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.quantized.levels import Levels
from slipstream_engine.checkpoints.quantized.mxfp4 import Blocks, unpack_blocks
from slipstream_engine.checkpoints.quantized.scheme import Scheme
from slipstream_engine.checkpoints.tensors import FLOATS
from slipstream_engine.models.config import Shape
from slipstream_engine.sizes import ceil_div

_FP8 = "float8_e4m3fn"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's eight outputs.


class Leaf(NamedTuple):
    forms: list[tuple[str, Shape]]  # Each dtype and shape that the array may have.
    required: bool = True


def leaves_of(scheme: Scheme, shape: Shape) -> dict[str, Leaf]:
    """A module's arrays by the last part of their names, with the largest first."""
    *stack, outputs, inputs = shape
    rows, groups = _grid(scheme, shape)

    def words(count: int) -> int:
        return ceil_div(count * scheme.bits, 32)

    if scheme.layout == "mxfp4":
        return {
            "weight_blocks": Leaf([("uint8", (*stack, outputs, groups, scheme.group // 2))]),
            "weight_scales": Leaf([("uint8", (*stack, outputs, groups))]),
        }
    order = Leaf([("int32", (inputs,)), ("int64", (inputs,))], scheme.act_order and groups > 1)
    if scheme.layout in ("awq", "gptq", "gptq_v2"):
        packed = (inputs, words(outputs)) if scheme.layout == "awq" else (words(inputs), outputs)
        return {
            "qweight": Leaf([("int32", packed)]),
            "qzeros": Leaf([("int32", (groups, words(outputs)))]),
            "scales": Leaf([(dtype, (groups, outputs)) for dtype in FLOATS]),
            "g_idx": order,
        }
    grids = [(*stack, rows, groups)]
    grids += [(*stack, 1), (*stack,)] * (rows == groups == 1)
    stored_as = _FP8 if scheme.is_float else "int8"
    zeros = [(stored_as, grid) for grid in grids]
    leaves = {"weight": Leaf([(stored_as, shape)])}
    if scheme.layout == "packed":
        zeros.insert(0, ("int32", (words(outputs), groups)))
        leaves = {
            "weight_packed": Leaf([("int32", (outputs, words(inputs)))]),
            "weight_shape": Leaf([("int64", (2,)), ("int32", (2,))]),
        }
    return leaves | {
        "weight_scale": Leaf([(dtype, grid) for grid in grids for dtype in FLOATS]),
        "weight_zero_point": Leaf(zeros, not scheme.symmetric),
        "weight_g_idx": order,
    }


def unpack(scheme: Scheme, shape: Shape, arrays: Mapping[str, NDArray[Any]]) -> Levels | Blocks:
    """Raises ValueError for arrays whose content contradicts the scheme."""
    if scheme.layout == "mxfp4":
        return unpack_blocks(arrays["weight_blocks"], arrays["weight_scales"])
    *stack, outputs, inputs = shape
    grid = (*stack, *_grid(scheme, shape))
    read = _outputs_last if "qweight" in arrays else _outputs_first
    values, scales, zeros = read(scheme, shape, arrays)
    zeros = np.zeros(grid, np.int8) if zeros is None else zeros
    if scheme.recipe(inputs) == "int8" and zeros.any():
        raise ValueError("it has zero points, but the config calls it symmetric")
    # Some asymmetric checkpoints are called symmetric, and they work. Zero points that are all one
    # level off would shift every weight.
    if scheme.symmetric and zeros.min() == zeros.max() != 0:
        raise ValueError(
            "its zero points are all off the middle level, as when the config's "
            "checkpoint_format confuses gptq with gptq_v2"
        )
    if scheme.bits == 4 and any(x.min() < -8 or x.max() > 7 for x in (values, zeros)):
        raise ValueError("it has values that do not fit in 4 bits")
    in_order = np.arange(inputs) // (scheme.group or inputs)
    groups = arrays.get("g_idx", arrays.get("weight_g_idx", in_order))
    if not scheme.act_order and not np.array_equal(groups, in_order):
        raise ValueError("its g_idx reorders the inputs, but the config has no act-order")
    if groups.min() < 0 or groups.max() >= grid[-1]:
        raise ValueError("its g_idx names a group that it does not have")
    of_rows = np.arange(outputs) // (scheme.rows or outputs)
    scales, zeros = (x.reshape(grid).take(of_rows, axis=-2) for x in (scales, zeros))
    return Levels(scheme, values, scales.astype(np.float32), zeros.astype(np.int8), groups)


_Unpacked = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]  # Values, scales and zeros.


def _outputs_first(scheme: Scheme, shape: Shape, arrays: Mapping[str, NDArray[Any]]) -> _Unpacked:
    zeros = arrays.get("weight_zero_point")
    if scheme.layout == "plain":
        return arrays["weight"], arrays["weight_scale"], zeros
    if (claimed := arrays["weight_shape"].tolist()) != list(shape):
        raise ValueError(f"its weight_shape is {claimed}, but the config implies {list(shape)}")
    if zeros is not None and zeros.dtype == np.int32:
        zeros = _fields(zeros.T, scheme.bits)[:, : shape[0]].T
    values = _fields(arrays["weight_packed"], scheme.bits)[:, : shape[1]]
    return values, arrays["weight_scale"], zeros


def _outputs_last(scheme: Scheme, shape: Shape, arrays: Mapping[str, NDArray[Any]]) -> _Unpacked:
    (outputs, inputs), bits, words, zeros = shape, scheme.bits, arrays["qweight"], arrays["qzeros"]
    if scheme.layout == "gptq":
        # One was subtracted from every field of a word at once, so a zero of 0 borrowed.
        zeros = zeros.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1))
    if scheme.layout == "awq":
        values, zeros = (
            _fields(x, bits).reshape(len(x), -1, 8).take(_AWQ_PLACES, axis=2).reshape(len(x), -1).T
            for x in (words, zeros)
        )
    else:
        values, zeros = _fields(words.T, bits), _fields(zeros, bits).T
    return values[:outputs, :inputs], arrays["scales"].T, zeros[:outputs]


def _fields(words: NDArray[Any], bits: int) -> NDArray[np.int8]:
    """Splits each word of a row into its fields, from the lowest, and centres them on zero."""
    fields = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        fields = np.stack([fields & 15, fields >> 4], axis=-1).reshape(len(words), -1)
    return (fields - np.uint8(2 ** (bits - 1))).view(np.int8)


def _grid(scheme: Scheme, shape: Shape) -> tuple[int, int]:
    """How many scales a matrix has along each axis."""
    outputs, inputs = shape[-2:]
    return ceil_div(outputs, scheme.rows or outputs), ceil_div(inputs, scheme.group or inputs)
