"""Keeps packed weights in huge pages, so that streaming them walks fewer page tables.

Linux as a rule gives huge pages only to memory that asks for them. Most matrices are too small to
fill whole ones, so they share slabs. JAX uses an aligned host array without copying it.
"""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.sizes import round_up

_SLAB_BYTES = 64 << 20
_SMALLEST = 256 << 10  # A tiny model's matrices would leave most of a huge page empty.
_ALIGNMENT = 64


class _Slabs:
    """A slab is freed with the last array in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._newest: Callable[[], NDArray[np.uint8] | None] = lambda: None
        self._used = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > _SLAB_BYTES // 4:
            return _new_slab(size)
        with self._lock:
            slab = self._newest()
            if slab is None or self._used + size > len(slab):
                slab = _new_slab(_SLAB_BYTES)
                self._newest, self._used = weakref.ref(slab), 0
            first, self._used = self._used, self._used + round_up(size, _ALIGNMENT)
            return slab[first : first + size]


_slabs = _Slabs()


def copy_to_huge_pages(array: NDArray[Any]) -> NDArray[Any]:
    """Returns the array's contents in C order."""
    if array.nbytes < _SMALLEST:
        return np.ascontiguousarray(array)
    copy = empty_in_huge_pages(array.shape, array.dtype)
    copy[...] = array
    return copy


def empty_in_huge_pages(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if (size := math.prod(shape) * dtype.itemsize) < _SMALLEST:
        return np.empty(shape, dtype)
    return _slabs.take(size).view(dtype).reshape(shape)


def _new_slab(size: int) -> NDArray[np.uint8]:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # The system may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
