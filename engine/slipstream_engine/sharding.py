"""Which tensors make up each of the decoder's weights, and how they are split over the shards.

This one description gives the programs their shapes, the memory plan its bytes and the loader
its work.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.decoder import Layer, Weights
from slipstream_engine.sizes import ceil_div, round_up

# Each shard's part of the vocabulary is a multiple of this: the lanes of a TPU, and the run of
# ids that the sampler reduces to one number.
VOCAB_UNIT = 128


@dataclass(frozen=True)
class VectorSource:
    """A tensor that every shard holds whole."""

    name: str
    size: int


@dataclass(frozen=True)
class Part:
    """A checkpoint's matrix, cut along one axis into pieces of `piece`, with zeros past its end."""

    name: str
    shape: tuple[int, int]  # (outputs, inputs)
    axis: Literal[0, 1]
    piece: int
    copies: int = 1  # How many neighbouring shards hold the same piece.

    def cut(self, array: NDArray[Any], shard: int) -> NDArray[Any]:
        """A shard's piece of the matrix [outputs, inputs], or of its scales [outputs]."""
        first = shard // self.copies * self.piece
        if self.axis == 1:
            return array[:, first : first + self.piece] if array.ndim == 2 else array
        piece = array[first : first + self.piece]
        if missing := self.piece - len(piece):
            return np.concatenate([piece, np.zeros((missing, *array.shape[1:]), array.dtype)])
        return piece


@dataclass(frozen=True)
class MatrixSource:
    """Matrices with the same input, whose pieces a shard stacks and multiplies as one."""

    parts: tuple[Part, ...]

    @property
    def shard_shape(self) -> tuple[int, int]:
        outputs = sum(part.piece if part.axis == 0 else part.shape[0] for part in self.parts)
        first = self.parts[0]
        return outputs, first.piece if first.axis == 1 else first.shape[1]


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


def weight_sources(config: ModelConfig, shards: int) -> Weights[MatrixSource, VectorSource]:
    width, mlp_width = config.width, config.mlp_width
    query_width = config.heads * config.head_size

    def name(tensor: str, layer: int = 0) -> str:
        return config.tensor_names[tensor].format(layer=layer)

    def vocabulary(tensor: str) -> MatrixSource:
        piece = vocab_per_shard(config, shards)
        return MatrixSource((Part(name(tensor), (config.vocab_size, width), 0, piece),))

    def layer(index: int) -> Layer[MatrixSource, VectorSource]:
        def outward(tensor: str, outputs: int) -> Part:
            return Part(name(tensor, index), (outputs, width), 0, outputs // shards)

        def inward(tensor: str, inputs: int) -> MatrixSource:
            return MatrixSource((Part(name(tensor, index), (width, inputs), 1, inputs // shards),))

        def kv(tensor: str) -> Part:
            shape = (config.kv_heads * config.head_size, width)
            piece = kv_heads_per_shard(config, shards) * config.head_size
            return Part(name(tensor, index), shape, 0, piece, ceil_div(shards, config.kv_heads))

        return Layer(
            attention_norm=VectorSource(name("attention_norm", index), width),
            qkv=MatrixSource((outward("query", query_width), kv("key"), kv("value"))),
            attention_out=inward("attention_out", query_width),
            mlp_norm=VectorSource(name("mlp_norm", index), width),
            gate_up=MatrixSource((outward("gate", mlp_width), outward("up", mlp_width))),
            down=inward("down", mlp_width),
        )

    return Weights(
        embedding=vocabulary("embedding"),
        layers=tuple(layer(index) for index in range(config.layers)),
        final_norm=VectorSource(name("final_norm"), width),
        head=None if config.tied_head else vocabulary("head"),
    )
