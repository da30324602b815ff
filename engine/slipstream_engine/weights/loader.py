"""Streams plain tensors onto the devices: each is cut, packed and placed as it comes.

So the host holds about one tensor at a time, and each device only its own shard. A layer's experts
are packed one by one into the array that stacks them. With several hosts, each cuts only the shards
of its own devices.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from numpy.typing import NDArray

from slipstream_engine.kernels.cpu.huge_pages import empty_in_huge_pages
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models.parameters import Weights
from slipstream_engine.quantization import Tensor
from slipstream_engine.weights.model import Model
from slipstream_engine.weights.sharding import Source


def load_weights(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> Weights[Matrix, jax.Array]:
    """The tensors may come in any order, so a checkpoint is read from start to end."""
    loads = jax.tree.map(lambda source: _Load(model, source), model.weight_sources())
    place_of = {
        name: (load, expert)
        for load in jax.tree.leaves(loads)
        for part in load.source.parts
        for expert, name in enumerate(part.names)
    }
    incomplete: dict[str, Tensor] = {}  # Tensors that wait for the others that they are fused with.
    for name, tensor in tensors:
        incomplete[name], (load, expert) = tensor, place_of[name]
        fused = [part.names[expert] for part in load.source.parts]
        if all(each in incomplete for each in fused):
            load.add(expert, [incomplete.pop(each) for each in fused])
    weights: Weights[Matrix, jax.Array] = jax.tree.map(_Load.weight, loads)
    return weights


class _Load:
    """One weight, on its way to this host's devices."""

    def __init__(self, model: Model, source: Source) -> None:
        self.source, self._kernels = source, model.kernels
        self._types, self._tree = jax.tree.flatten(model.weight_type(source))
        self._missing = len(source.parts[0].names)
        self._stacks: dict[int, list[NDArray[Any]]] = {}  # By shard, until every expert has come.
        self._shards: list[list[jax.Array]] = []

    def add(self, expert: int, tensors: Sequence[Tensor]) -> None:
        self._missing -= 1
        for shard, device in enumerate(self._types[0].sharding.mesh.devices.flat):
            if device.process_index != jax.process_index():
                continue
            arrays = self._packed(tensors, shard) if self.source.holds(expert, shard) else []
            if arrays and self.source.experts:
                self._stack(shard, expert % self.source.experts, arrays)
            if not self._missing:
                self._shards.append(
                    [jax.device_put(array, device) for array in self._stacks.pop(shard, arrays)]
                )
        # Without the wait, host copies would pile up ahead of the transfers.
        jax.block_until_ready(self._shards)

    def weight(self) -> Any:
        whole = [
            jax.make_array_from_single_device_arrays(array.shape, array.sharding, list(pieces))
            for array, *pieces in zip(self._types, *self._shards, strict=True)
        ]
        return jax.tree.unflatten(self._tree, whole)

    def _packed(self, tensors: Sequence[Tensor], shard: int) -> list[NDArray[Any]]:
        piece = self.source.cut(tensors, shard)
        if piece.values.ndim == 1:
            return [piece.values]
        packed = self._kernels.pack(piece, temporary=self.source.experts > 0)
        return [array for array in packed if array is not None]

    def _stack(self, shard: int, index: int, arrays: Sequence[NDArray[Any]]) -> None:
        if shard not in self._stacks:
            shapes = [((self.source.experts, *x.shape), x.dtype) for x in arrays]
            self._stacks[shard] = [empty_in_huge_pages(*each) for each in shapes]
        for stack, array in zip(self._stacks[shard], arrays, strict=True):
            stack[index] = array
