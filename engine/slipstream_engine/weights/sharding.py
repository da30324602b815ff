"""Which tensors make up each of the decoder's weights, and how they are split over the shards.

This one description gives the programs their shapes, the memory plan its bytes and the loader
its work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, Shape, plain_name
from slipstream_engine.models.decoder import Layer, Weights
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import INPUT_UNITS, Tensor, recipe_for
from slipstream_engine.sampling.sizes import RUN
from slipstream_engine.sizes import ceil_div, round_up

# Each shard's part of the vocabulary is a multiple of this: the lanes of a TPU, and the run of
# ids that the sampler reduces to one number.
VOCAB_UNIT = RUN

# The fields of a layer that hold several roles. Any other is named for its one role.
_STACKED = {
    "qkv": ("query", "key", "value"),
    "qkv_bias": ("query_bias", "key_bias", "value_bias"),
    "gate_up": ("gate", "up"),
    "gate_up_bias": ("gate_bias", "up_bias"),
}


@dataclass(frozen=True)
class Part:
    """A plain tensor, cut along one axis into pieces of `piece`, with zeros past its end.

    A cut across a matrix's inputs may fall inside a quantized group, and then both shards get the
    whole group. So the same quantized tensor serves every number of shards.
    """

    name: str
    shape: Shape
    axis: Literal[0, 1]
    piece: int
    copies: int = 1  # How many neighbouring shards hold the same piece.

    def shard_shape(self, recipe: Quantization) -> Shape:
        unit = INPUT_UNITS[recipe]
        if self.axis == 0:
            return (self.piece, *(round_up(inputs, unit) for inputs in self.shape[1:]))
        latest = max(first % unit for first in range(0, self.shape[1], self.piece))
        return (self.shape[0], round_up(latest + self.piece, unit))

    def cut(self, tensor: Tensor, shard: int) -> Tensor:
        recipe, values, scales = tensor
        first, size = shard // self.copies * self.piece, self.shard_shape(recipe)[self.axis]
        if self.axis == 0:
            scales = None if scales is None else _slice(scales, 0, first, size)
            return Tensor(recipe, _slice(values, 0, first, size), scales)
        unit = INPUT_UNITS[recipe]
        if scales is not None and scales.ndim == 2:
            scales = _slice(scales, 1, first // unit, size // unit)
        return Tensor(recipe, _slice(values, 1, first - first % unit, size), scales)


@dataclass(frozen=True)
class Source:
    """Tensors that are fused into one weight: matrices with the same input, or their biases."""

    parts: tuple[Part, ...]

    def recipe(self, quantization: Quantization) -> Quantization:
        return recipe_for(self.parts[0].name, self.parts[0].shape, quantization)

    def shard_shape(self, quantization: Quantization) -> Shape:
        shapes = [part.shard_shape(self.recipe(quantization)) for part in self.parts]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def cut(self, tensors: Sequence[Tensor], shard: int) -> Tensor:
        pieces = [part.cut(tensor, shard) for part, tensor in zip(self.parts, tensors, strict=True)]
        if len(pieces) == 1:
            return pieces[0]
        scales = [piece.scales for piece in pieces if piece.scales is not None]
        values = np.concatenate([piece.values for piece in pieces])
        return Tensor(pieces[0].recipe, values, np.concatenate(scales) if scales else None)


def _slice(array: NDArray[Any], axis: int, first: int, size: int) -> NDArray[Any]:
    piece = array[:, first : first + size] if axis else array[first : first + size]
    if piece.shape[axis] == size:
        return piece
    return np.pad(piece, [(0, (size - n) * (each == axis)) for each, n in enumerate(piece.shape)])


def shard_counts(config: ModelConfig) -> list[int]:
    """The tensor-parallel sizes that a model allows."""
    return [
        shards
        for shards in range(1, config.heads + 1)
        if config.heads % shards == 0
        and config.mlp_width % shards == 0
        and (config.kv_heads % shards == 0 or shards % config.kv_heads == 0)
    ]


def check_shard_count(config: ModelConfig, shards: int) -> None:
    if shards not in (allowed := shard_counts(config)):
        raise SetupError(
            f"--tensor-parallel-size {shards} does not divide this model's {config.heads} heads, "
            f"{config.kv_heads} KV heads and MLP width of {config.mlp_width}; "
            f"the sizes that work are {', '.join(map(str, allowed))}"
        )


def kv_heads_per_shard(config: ModelConfig, shards: int) -> int:
    """Where shards outnumber KV heads, each head is repeated on several."""
    return ceil_div(config.kv_heads, shards)


def vocab_per_shard(config: ModelConfig, shards: int) -> int:
    return round_up(ceil_div(config.vocab_size, shards), VOCAB_UNIT)


def weight_sources(config: ModelConfig, shards: int) -> Weights[Source, Source]:
    def part(role: str, layer: int) -> Part:
        name, shape = plain_name(role, layer), config.shape_of(role)
        match role:
            case "embedding" | "head":
                return Part(name, shape, 0, vocab_per_shard(config, shards))
            case "query" | "gate" | "up" | "query_bias" | "gate_bias" | "up_bias":
                return Part(name, shape, 0, shape[0] // shards)
            case "key" | "value" | "key_bias" | "value_bias":
                piece = kv_heads_per_shard(config, shards) * config.head_size
                return Part(name, shape, 0, piece, ceil_div(shards, config.kv_heads))
            case "attention_out" | "down":
                return Part(name, shape, 1, shape[1] // shards)
            case _:  # Replicated.
                return Part(name, shape, 0, shape[0], shards)

    def source(field: str, layer: int = 0) -> Any:
        roles = _STACKED.get(field, (field,))
        if roles[0] not in config.tensor_names:
            return None
        return Source(tuple(part(role, layer) for role in roles))

    return Weights(
        embedding=source("embedding"),
        layers=tuple(
            Layer(*(source(field, index) for field in Layer._fields))
            for index in range(config.layers)
        ),
        final_norm=source("final_norm"),
        head=None if config.tied_head else source("head"),
    )
