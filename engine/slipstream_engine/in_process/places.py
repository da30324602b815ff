"""Finds where each plain tensor lies among a model's fused and sharded weights."""

from typing import NamedTuple

import jax

from slipstream_engine.weights.model import Model
from slipstream_engine.weights.sharding import Part, Source


class Place(NamedTuple):
    weight: int  # Its index among the model's matrices and vectors.
    source: Source
    part: Part
    first_row: int  # In each shard.
    expert: int


def places_of(model: Model) -> dict[str, Place]:
    """By plain name."""
    found: dict[str, Place] = {}
    for index, source in enumerate(jax.tree.leaves(model.weight_sources())):
        row = 0
        for part in source.parts:
            found |= {x: Place(index, source, part, row, at) for at, x in enumerate(part.names)}
            row += part.shard_shape(source.recipe)[0]
    return found
