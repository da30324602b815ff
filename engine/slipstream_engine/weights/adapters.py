"""The slots of LoRA adapters on the devices: a `Lora` for each plain matrix of a layer.

The factors are sharded as their matrix is. Where its inputs are split, each shard adds its own term
before the all-reduce, so an adapter needs no collective of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from slipstream_engine.contract import AdapterLayer, LoraLimits
from slipstream_engine.kernels.interface import Kernels, Lora, Matrix, is_matrix
from slipstream_engine.kernels.reference import stored_as
from slipstream_engine.models.config import role_of
from slipstream_engine.models.parameters import Weights
from slipstream_engine.quantization import Tensor
from slipstream_engine.sizes import round_up
from slipstream_engine.weights.model import Model
from slipstream_engine.weights.sharding import Source

LayerSlots = tuple[Lora, ...]


def adapted_sources(model: Model) -> list[list[Source]]:
    """By layer, the matrices that an adapter may change, which are all but the experts'.

    The one that projects to all per-layer embeddings counts as the first layer's.
    """
    weights = model.weight_sources()
    sources = [
        [x for x in jax.tree.leaves(layer) if len(x.shard_shape()) == 2 and not x.experts]
        for layer in weights.layers
    ]
    if weights.per_layer:
        sources[0].insert(0, weights.per_layer.per_layer_projection)
    return sources


class Place(NamedTuple):
    """Layers whose matrices have the same shapes share a stack of arrays."""

    stack: int
    first_slot: int


def places(model: Model, limits: LoraLimits | None) -> list[Place]:
    """By layer."""
    if limits is None:
        return []
    shapes = [[(x.shard_shape(), _widths(x)) for x in layer] for layer in adapted_sources(model)]
    kinds = [each for layer, each in enumerate(shapes) if shapes.index(each) == layer]
    return [
        Place(kinds.index(each), limits.slots * shapes[:layer].count(each))
        for layer, each in enumerate(shapes)
    ]


def highest_rank(model: Model, limits: LoraLimits) -> int:
    """On a TPU it fills whole tiles, so that slots merge into one matrix without a copy."""
    return round_up(limits.rank, 16) if model.platform == "tpu" else limits.rank


def slot_types(
    model: Model, limits: LoraLimits | None, *, only_one: bool = False
) -> tuple[LayerSlots, ...]:
    """By stack: all its slots, or one of them."""
    if limits is None:
        return ()
    rank, slots, sources = highest_rank(model, limits), limits.slots, adapted_sources(model)
    dtype = stored_as(model.dtype, int8=False) if model.platform == "cpu" else model.dtype

    def of_matrix(source: Source, count: int) -> Lora:
        (outputs, inputs), parts = source.shard_shape(), len(source.parts)
        b_shape = model.kernels.pack_lora(np.zeros((rank, outputs), dtype)).shape
        return Lora(
            a=model.sharded((count, parts * rank, inputs), dtype),
            b=model.sharded((count, *b_shape), dtype),
            ranks=model.sharded((count, parts), np.int32),
            slots=slots,
            widths=_widths(source),
        )

    last = {x.stack: (x, own) for x, own in zip(places(model, limits), sources, strict=True)}
    return tuple(
        tuple(of_matrix(source, 1 if only_one else place.first_slot + slots) for source in own)
        for place, own in last.values()
    )


def pack_layer(
    kernels: Kernels, sources: Sequence[Source], types: LayerSlots, matrices: AdapterLayer
) -> LayerSlots:
    """One slot's arrays for each shard, on the host. `types` are those of a single slot."""
    packed: Any = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), types)
    for source, lora in zip(sources, packed, strict=True):
        shards, highest = len(lora.a), lora.a.shape[1] // len(lora.widths)
        plain_b = np.zeros((shards, highest, sum(lora.widths)), lora.b.dtype)
        for index, part in enumerate(source.parts):
            if (matrix := matrices.get(role_of(part.names[0]))) is None:
                continue
            rank, first = matrix.rank, sum(lora.widths[:index])
            a, b = (np.frombuffer(x, lora.a.dtype).reshape(rank, -1) for x in (matrix.a, matrix.b))
            lora.ranks[:, index] = rank
            for shard in range(shards):
                own_a = part.cut(Tensor(source.recipe, a), shard).values if part.axis else a
                own_b = b if part.axis else part.cut(Tensor(source.recipe, b.T), shard).values.T
                lora.a[shard, index * highest :][:rank, : own_a.shape[1]] = own_a
                plain_b[shard, :rank, first : first + own_b.shape[1]] = own_b
        for shard in range(shards):
            lora.b[shard] = kernels.pack_lora(plain_b[shard])
    return tuple(packed)


def with_adapters(
    weights: Weights[Matrix, jax.Array],
    stacks: Sequence[LayerSlots],
    layer_places: Sequence[Place],
    row_slots: jax.Array,  # [tokens]
) -> Weights[Matrix, jax.Array]:
    """Gives each matrix its adapters for a step, so that the decoder need not know of them."""
    in_order = ((lora, first) for stack, first in layer_places for lora in stacks[stack])

    def adapted(leaf: Any) -> Any:
        if not isinstance(leaf, Matrix) or leaf.experts:
            return leaf
        lora, first = next(in_order)
        lora = dataclasses.replace(lora, first_slot=jnp.int32(first), row_slots=row_slots)
        return dataclasses.replace(leaf, lora=lora)

    if per_layer := weights.per_layer:
        projection = adapted(per_layer.per_layer_projection)
        weights = weights._replace(per_layer=per_layer._replace(per_layer_projection=projection))
    layers = jax.tree.map(adapted, weights.layers, is_leaf=is_matrix)
    return weights._replace(layers=layers)


def _widths(source: Source) -> tuple[int, ...]:
    return tuple(part.shard_shape(source.recipe)[0] for part in source.parts)
