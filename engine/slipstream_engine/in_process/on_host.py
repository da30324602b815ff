"""Writes new weights for the C++ kernels, over the old ones.

A CPU's arrays are the host's memory, so this needs no program. New arrays would not do, because
weights share slabs of huge pages, and an old slab would stay until all of them had been replaced.
"""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.in_process.on_device import replicated
from slipstream_engine.in_process.places import Place, places_of
from slipstream_engine.kernels.cpu.ops import CpuKernels
from slipstream_engine.kernels.cpu.overwrite import overwrite, quantize_int8
from slipstream_engine.kernels.interface import is_matrix
from slipstream_engine.platform import host
from slipstream_engine.quantization import Tensor, quantize, thread_pool
from slipstream_engine.runtime.executor import JaxExecutor


class HostWriter:
    def __init__(self, executors: Sequence[JaxExecutor]) -> None:
        model = executors[0].model
        assert isinstance(model.kernels, CpuKernels)
        self._kernels, self._places = model.kernels, places_of(model)
        self._replicas = [jax.tree.leaves(x.weights, is_leaf=is_matrix) for x in executors]
        # malloc keeps freed memory for each thread, so every update has the same ones.
        self._threads = thread_pool()

    def fetch(self, array: Any) -> NDArray[Any]:
        """JAX's own conversion would leave a sharded array with a copy of itself for good."""
        if isinstance(array, np.ndarray):
            return array
        if array.is_fully_replicated or not array.is_fully_addressable:
            return np.asarray(replicated(array).addressable_data(0))
        whole = np.empty(array.shape, array.dtype)
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                whole[shard.index] = shard.data
        return whole

    def write(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """No program may be running."""
        for name, tensor in tensors:
            self._write(self._places[name], tensor)
            del tensor  # The next is not fetched while this one is held.
        host.trim_heap()

    def _write(self, place: Place, tensor: Tensor) -> None:
        source, first = place.source, place.first_row
        if tensor.recipe != source.recipe:
            if source.recipe == "int8":
                tensor = quantize_int8(self._kernels, tensor.values, self._threads)
            else:
                tensor = quantize(tensor.values, source.recipe)
        expert = place.expert % source.experts if source.experts else ...
        for weights in self._replicas:
            for shard, arrays in enumerate(_memory_by_shard(weights[place.weight])):
                if not source.holds(place.expert, shard):
                    continue
                piece = place.part.cut(tensor, shard)
                packed: Any = [None if x is None else x[expert] for x in arrays]
                if piece.values.ndim == 1:
                    packed[0][first : first + len(piece.values)] = piece.values
                else:
                    overwrite(self._kernels, packed, first, piece, self._threads)


def _memory_by_shard(weight: Any) -> list[list[NDArray[Any] | None]]:
    arrays: Any = (weight.values, weight.scales, weight.zeros) if is_matrix(weight) else (weight,)
    return [
        [None if array is None else _memory_of(array, device) for array in arrays]
        for device in arrays[0].sharding.mesh.devices.flat
    ]


def _memory_of(array: jax.Array, device: Any) -> NDArray[Any]:
    """A writable view of one shard, which is valid while the array lives."""
    shard = next(x.data for x in array.addressable_shards if x.device == device)
    memory = (ctypes.c_char * shard.nbytes).from_address(shard.unsafe_buffer_pointer())
    return np.frombuffer(memory, shard.dtype).reshape(shard.shape)
