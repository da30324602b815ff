"""Replaces some rows of a matrix that is packed for the C++ kernels, where it lies."""

import ctypes
import itertools
from concurrent.futures import Executor
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.kernels.cpu.ops import CpuKernels, library_of
from slipstream_engine.kernels.interface import Packed
from slipstream_engine.quantization import INT4_GROUPS, Tensor
from slipstream_engine.sizes import round_up

_ELEMENTS_AT_ONCE = 1 << 19  # So that the copies stay in the processor's cache.


def quantize_int8(kernels: CpuKernels, weights: NDArray[Any], threads: Executor) -> Tensor:
    """As `quantize`, for weights that are known to be finite."""
    round_rows = library_of(kernels.name).slipstream_round_rows
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    round_rows.argtypes = (pointer, ctypes.c_bool, count, count, pointer, pointer)
    outputs, inputs = weights.shape
    levels, scales = np.empty(weights.shape, np.int8), np.empty(outputs, np.float32)
    step = max(1, _ELEMENTS_AT_ONCE // inputs)
    dtype: Any = weights.dtype if weights.dtype == ml_dtypes.bfloat16 else np.float32

    def round_from(first: int) -> None:
        rows = np.ascontiguousarray(weights[first : first + step], dtype)
        results = (levels[first:].ctypes.data, scales[first:].ctypes.data)
        round_rows(rows.ctypes.data, dtype == np.float32, len(rows), inputs, *results)

    list(threads.map(round_from, range(0, outputs, step)))
    return Tensor("int8", levels, scales)


def overwrite(
    kernels: CpuKernels, packed: Packed, first: int, tensor: Tensor, threads: Executor
) -> None:
    """`tensor` takes the place of the rows from `first` on."""
    channels, (count, inputs) = kernels.layout.block_channels, tensor.values.shape
    # Runs start and end at the edges of blocks, so no two threads write one block.
    step = round_up(max(1, _ELEMENTS_AT_ONCE // inputs), channels)
    whole = range(round_up(first, channels), (first + count) // channels * channels + 1, channels)
    edges = sorted({first, *whole[:: step // channels], *whole[-1:], first + count})

    def write(run: tuple[int, int]) -> None:
        rows = slice(run[0] - first, run[1] - first)
        arrays: list[Any] = [None if x is None else x[rows] for x in tensor[1:]]
        _write_run(kernels, packed, run[0], Tensor(tensor.recipe, *arrays))

    list(threads.map(write, itertools.pairwise(edges)))


def _write_run(kernels: CpuKernels, packed: Packed, first: int, tensor: Tensor) -> None:
    """The rows fill whole blocks, or lie within one."""
    channels, count = kernels.layout.block_channels, len(tensor.values)
    block, before = divmod(first, channels)
    is_int4 = tensor.recipe in INT4_GROUPS
    if not is_int4 and packed[1] is not None:  # These scales are not kept in blocks.
        packed[1][first : first + count] = tensor.scales
    if before:
        arrays: list[Any] = [
            None if x is None else np.concatenate([np.zeros((before, *x.shape[1:]), x.dtype), x])
            for x in tensor[1:]
        ]
        tensor = Tensor(tensor.recipe, *arrays)
    is_new = np.zeros(channels, bool)
    is_new[before : before + count] = True
    pairs = zip(packed, kernels.pack(tensor, temporary=True), strict=True)
    for index, (old, new) in enumerate(itertools.islice(pairs, 3 if is_int4 else 1)):
        if old is None or new is None:
            continue
        old = old[block : block + len(new)]
        if count >= channels:
            old[...] = new
        elif index:  # [1, groups, channels]
            np.copyto(old, new, where=is_new)
        elif is_int4:  # A byte holds two channels, half a block apart.
            low, high = np.split(is_new[:, None], 2)
            bits = (low * 0x0F | high * 0xF0).astype(np.uint8)
            old[...] = old & ~bits | new & bits
        else:  # [1, inputs / depth, channels, depth]
            np.copyto(old, new, where=is_new[:, None])
