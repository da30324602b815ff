"""The slots of LoRA adapters on the devices: one `Lora` for each plain matrix of each layer.

The factors are sharded as their matrix is. Where its inputs are split, each shard adds its own term
before the all-reduce, so an adapter needs no collective of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from slipstream_engine.contract import AdapterLayer, LoraLimits
from slipstream_engine.kernels.interface import Lora, Matrix
from slipstream_engine.kernels.reference import stored_as
from slipstream_engine.models.config import role_of
from slipstream_engine.models.parameters import Weights
from slipstream_engine.quantization import Tensor
from slipstream_engine.weights.model import Model
from slipstream_engine.weights.sharding import Source

LayerSlots = tuple[Lora, ...]


def adapted_sources(model: Model) -> list[list[Source]]:
    """By layer, the matrices that an adapter may change, which are all but the experts'."""
    return [
        [x for x in jax.tree.leaves(layer) if len(x.shard_shape()) == 2 and not x.experts]
        for layer in model.weight_sources().layers
    ]


def slot_types(model: Model, limits: LoraLimits | None) -> tuple[LayerSlots, ...]:
    if limits is None:
        return ()
    slots, rank, dtype = limits.slots, limits.rank, stored_as(model.dtype, int8=False)

    def of_matrix(source: Source) -> Lora:
        (outputs, inputs), parts = source.shard_shape(), len(source.parts)
        return Lora(
            a=model.sharded((slots, parts * rank, inputs), dtype),
            b=model.sharded((slots, rank, outputs), dtype),
            ranks=model.sharded((slots, parts), np.int32),
            widths=tuple(part.shard_shape(source.recipe)[0] for part in source.parts),
        )

    return tuple(tuple(map(of_matrix, sources)) for sources in adapted_sources(model))


def pack_layer(sources: Sequence[Source], types: LayerSlots, matrices: AdapterLayer) -> LayerSlots:
    """One slot's arrays for each shard, on the host. `types` are those of a single slot."""
    packed: Any = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), types)
    for source, lora in zip(sources, packed, strict=True):
        highest = lora.b.shape[1]
        for index, part in enumerate(source.parts):
            if (matrix := matrices.get(role_of(part.names[0]))) is None:
                continue
            rank, first = matrix.rank, sum(lora.widths[:index])
            a, b = (np.frombuffer(x, lora.a.dtype).reshape(rank, -1) for x in (matrix.a, matrix.b))
            lora.ranks[:, index] = rank
            for shard in range(len(lora.a)):
                own_a = part.cut(Tensor(source.recipe, a), shard).values if part.axis else a
                own_b = b if part.axis else part.cut(Tensor(source.recipe, b.T), shard).values.T
                lora.a[shard, index * highest :][:rank, : own_a.shape[1]] = own_a
                lora.b[shard, :rank, first : first + own_b.shape[1]] = own_b
    return tuple(packed)


def with_adapters(
    weights: Weights[Matrix, jax.Array],
    slots: Sequence[LayerSlots],
    row_slots: jax.Array,  # [tokens]
) -> Weights[Matrix, jax.Array]:
    """Gives each matrix its adapters for a step, so that the decoder need not know of them."""
    in_order = (lora for layer in slots for lora in layer)

    def adapted(leaf: Any) -> Any:
        if not isinstance(leaf, Matrix) or leaf.experts:
            return leaf
        lora = dataclasses.replace(next(in_order), row_slots=row_slots)
        return dataclasses.replace(leaf, lora=lora)

    layers = jax.tree.map(adapted, weights.layers, is_leaf=lambda x: isinstance(x, Matrix))
    return weights._replace(layers=layers)
