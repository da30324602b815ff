"""Writes new weights on a TPU or a GPU, without the host.

Each tensor is copied whole to a replica's devices, since a row's scale depends on all of the row.
A program then quantizes it, cuts each device's piece, and writes that into the donated weight.
There is one for each shape and place, which layers share, and the first update compiles them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from slipstream_engine.in_process.places import Place, places_of
from slipstream_engine.kernels.interface import is_matrix
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.quantization import INT4_GROUPS, Recipe, Tensor, quantize, traced_rounding
from slipstream_engine.runtime import programs
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.sizes import ceil_div, round_up
from slipstream_engine.weights.model import ArrayType, Model

_ELEMENTS_AT_ONCE = 1 << 20
_TILE_ROWS = 32  # A TPU keeps int8 in tiles of so many rows.


class DeviceWriter:
    def __init__(self, executors: Sequence[JaxExecutor]) -> None:
        self._executors, self._places = executors, places_of(executors[0].model)
        self._programs: dict[Any, Compiled] = {}

    def fetch(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array
        first = self._executors[0].model.mesh.devices.flat[0]
        own = array.sharding.addressable_devices
        # A trainer may have offloaded the array to the host's memory, where no program reads it.
        if array.sharding.memory_kind != (kind := next(iter(own)).default_memory().kind):
            array = jax.device_put(array, array.sharding.with_memory_kind(kind))
        if array.dtype == np.float64:  # The engine's programs are compiled without 64-bit types.
            with jax.enable_x64(True):
                array = array.astype(np.float32)
        return jax.device_put(_copy_near(replicated(array), first), first)

    def write(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """No program may be running."""
        replicas = [jax.tree.flatten(x.weights, is_leaf=is_matrix) for x in self._executors]
        try:
            for name, tensor in tensors:
                place = self._places[name]
                if isinstance(tensor.values, np.ndarray) and tensor.recipe == "none":
                    tensor = quantize(tensor.values, place.source.recipe)  # Less to transfer.
                for executor, (weights, _) in zip(self._executors, replicas, strict=True):
                    old = weights[place.weight]
                    weights[place.weight] = self._written(executor.model, old, place, tensor)
                # Without the wait, whole tensors would pile up ahead of the programs.
                jax.block_until_ready([weights[place.weight] for weights, _ in replicas])
                del tensor
        finally:  # The old arrays have been donated.
            for executor, (weights, tree) in zip(self._executors, replicas, strict=True):
                executor.weights = jax.tree.unflatten(tree, weights)

    def _written(self, model: Model, weight: Any, place: Place, tensor: Tensor) -> Any:
        everywhere = NamedSharding(model.mesh, PartitionSpec())
        arrays = jax.device_put(tuple(tensor[1:]), everywhere)
        types = model.replicated_like(arrays)
        source, part = place.source, place.part
        key = (
            *(model.mesh, tensor.recipe, types, model.weight_type(source), place.first_row),
            *(len(part.names), part.shape, part.axis, part.piece, part.copies),
        )
        if key not in self._programs:
            self._programs[key] = lower_write(model, place, tensor.recipe, types).compile()
        return self._programs[key](weight, np.int32(place.expert), arrays)


def lower_write(model: Model, place: Place, recipe: Recipe, types: Sequence[ArrayType]) -> Lowered:
    """`types` are those of the arrays of a whole `Tensor` in `recipe`."""
    source, part = place.source, place.part

    def write(weight: Any, expert: jax.Array, arrays: Any) -> Any:
        tensor, shard = Tensor(recipe, *arrays), lax.axis_index(AXIS)
        if recipe != source.recipe:
            with jax.default_matmul_precision("highest"):
                tensor = quantize_traced(tensor.values, source.recipe)
        cuts = [lambda at=at: part.cut(tensor, at)[1:] for at in range(model.mesh.size)]
        piece = Tensor(source.recipe, *lax.switch(shard, cuts))
        packed = model.kernels.pack(piece) if piece.values.ndim == 2 else (piece.values,)

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            start: list[Any] = [0] * new.ndim
            start[-1 if source.recipe in INT4_GROUPS else 0] = place.first_row
            if source.experts:
                new, start = new[None], [expert % source.experts, *start]
                kept = lax.dynamic_slice(old, start, new.shape)
                new = jnp.where(source.holds(expert, shard), new, kept)  # type: ignore[arg-type]
            return lax.dynamic_update_slice(old, new.astype(old.dtype), start)

        olds, tree = jax.tree.flatten(weight)
        return jax.tree.unflatten(tree, map(put, olds, jax.tree.leaves(packed)))

    arguments = (model.weight_type(source), model.replicated((), np.int32), tuple(types))
    return programs.lower(model, write, arguments, PartitionSpec(AXIS), donate=(0,))


def quantize_traced(weights: Any, recipe: Recipe) -> Tensor:
    """It rounds some rows at a time, since int4 works on about nine float32 copies of them."""
    round_rows, (outputs, inputs) = traced_rounding(weights, recipe), weights.shape
    step = min(outputs, round_up(ceil_div(_ELEMENTS_AT_ONCE, inputs), _TILE_ROWS))

    def round_run(index: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        first = jnp.minimum(index * step, outputs - step)  # The last run overlaps the one before.
        rounded = round_rows(lax.dynamic_slice_in_dim(weights, first, step))
        pairs = zip(arrays, rounded, strict=True)
        return [lax.dynamic_update_slice_in_dim(whole, run, first, 0) for whole, run in pairs]

    empty = [jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(round_rows, weights)]
    return Tensor(recipe, *lax.fori_loop(0, ceil_div(outputs, step), round_run, empty))


def replicated(array: jax.Array) -> jax.Array:
    """Gathers an array on its own devices. `device_put` would take its shards through the host."""
    if array.is_fully_replicated:
        return array
    # A program's result has no mesh if the compiler split it in a way that no spec can name.
    own = np.array(list(array.sharding.devices_indices_map(array.shape)))
    everywhere = NamedSharding(getattr(array.sharding, "mesh", Mesh(own, (AXIS,))), PartitionSpec())
    gathered: jax.Array = jax.jit(_same, out_shardings=everywhere)(array)
    return gathered


def _same(array: jax.Array) -> jax.Array:
    return array


def _copy_near(array: jax.Array, device: Any) -> Any:
    """The copy of a replicated array that is on this device, or else any."""
    shards = array.addressable_shards
    return next((x for x in shards if x.device == device), shards[0]).data
