"""Which tensors make up each of the decoder's weights, and how they are split over the shards.

This one description gives the programs their shapes, the memory plan its bytes and the loader
its work.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.tpu.blocking import LANES
from slipstream_engine.models.config import Experts, ModelConfig, Shape, plain_name
from slipstream_engine.models.decoder import Layer, Weights
from slipstream_engine.models.recipes import recipe_for
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import INPUT_UNITS, Recipe, Tensor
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

    names: tuple[str, ...]  # The tensor's plain name, or one for each expert.
    shape: Shape
    axis: Literal[0, 1]
    piece: int
    copies: int = 1  # How many neighbouring shards hold the same piece.

    def shard_shape(self, recipe: Recipe) -> Shape:
        unit = INPUT_UNITS[recipe]
        if self.axis == 0:
            return (self.piece, *(round_up(inputs, unit) for inputs in self.shape[1:]))
        latest = max(first % unit for first in range(0, self.shape[1], self.piece))
        return (self.shape[0], round_up(latest + self.piece, unit))

    def cut(self, tensor: Tensor, shard: int) -> Tensor:
        recipe, values, *of_groups = tensor
        first, size = shard // self.copies * self.piece, self.shard_shape(recipe)[self.axis]
        unit = INPUT_UNITS[recipe] if self.axis else 1

        def cut_groups(array: NDArray[Any] | None) -> NDArray[Any] | None:
            if array is None or array.ndim <= self.axis:
                return array
            return _slice(array, self.axis, first // unit, size // unit)

        values = _slice(values, self.axis, first - first % unit, size)
        return Tensor(recipe, values, *map(cut_groups, of_groups))


@dataclass(frozen=True, eq=False)
class Source:
    """Tensors that are fused into one weight: matrices with the same input, or their biases."""

    parts: tuple[Part, ...]
    recipe: Recipe
    experts: int = 0  # On each shard. Zero for a plain weight.

    def shard_shape(self) -> Shape:
        """For experts, that of each one."""
        shapes = [part.shard_shape(self.recipe) for part in self.parts]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def holds(self, expert: int, shard: int) -> bool:
        return self.experts in (0, len(self.parts[0].names)) or expert // self.experts == shard

    def cut(self, tensors: Sequence[Tensor], shard: int) -> Tensor:
        pieces = [part.cut(tensor, shard) for part, tensor in zip(self.parts, tensors, strict=True)]
        if len(pieces) == 1:
            return pieces[0]
        fields = zip(*(piece[1:] for piece in pieces), strict=True)
        return Tensor(self.recipe, *(np.concatenate(x) for x in fields if x[0] is not None))


def _slice(array: NDArray[Any], axis: int, first: int, size: int) -> NDArray[Any]:
    piece = array[:, first : first + size] if axis else array[first : first + size]
    if piece.shape[axis] == size:
        return piece
    return np.pad(piece, [(0, (size - n) * (each == axis)) for each, n in enumerate(piece.shape)])


def shard_counts(config: ModelConfig) -> list[int]:
    """The tensor-parallel sizes that a model allows."""
    experts = config.experts
    return [
        shards
        for shards in range(1, config.heads + 1)
        if config.heads % shards == 0
        and (config.kv_heads % shards == 0 or shards % config.kv_heads == 0)
        and (config.mlp_width % shards == 0 or not config.has_dense_mlp)
        and (not experts or experts.count % shards == 0 or experts.width % shards == 0)
    ]


def check_shard_count(config: ModelConfig, shards: int) -> None:
    if shards not in (allowed := shard_counts(config)):
        mlps = [f"MLP width of {config.mlp_width}"] * config.has_dense_mlp
        if experts := config.experts:
            mlps.append(f"{experts.count} experts or their width of {experts.width}")
        raise SetupError(
            f"--tensor-parallel-size {shards} does not divide this model's {config.heads} heads, "
            f"{config.kv_heads} KV heads and {' and '.join(mlps)}; "
            f"the sizes that work are {', '.join(map(str, allowed))}"
        )


def experts_per_shard(experts: Experts, shards: int) -> int:
    """Splitting each expert's width gives every shard the same work, whichever are chosen. Experts
    whose parts would not fill a TPU's lanes are shared out whole."""
    is_narrow = experts.width % (shards * LANES) != 0
    return experts.count // shards if is_narrow and experts.count % shards == 0 else experts.count


def kv_heads_per_shard(config: ModelConfig, shards: int) -> int:
    """Where shards outnumber KV heads, each head is repeated on several."""
    return ceil_div(config.kv_heads, shards)


def vocab_per_shard(config: ModelConfig, shards: int) -> int:
    return round_up(ceil_div(config.vocab_size, shards), VOCAB_UNIT)


def weight_sources(
    config: ModelConfig, shards: int, quantization: Quantization
) -> Weights[Source, Source]:
    held = experts_per_shard(config.experts, shards) if config.experts else 0
    splits_experts = bool(config.experts and held == config.experts.count)

    def part(role: str, layer: int) -> Part:
        names, shape = tuple(config.plain_names(role, layer)), config.shape_of(role)
        match role.removeprefix("expert_") if splits_experts else role:
            case "embedding" | "head":
                return Part(names, shape, 0, vocab_per_shard(config, shards))
            case "query" | "gate" | "up" | "query_bias" | "gate_bias" | "up_bias":
                return Part(names, shape, 0, shape[0] // shards)
            case "key" | "value" | "key_bias" | "value_bias":
                piece = kv_heads_per_shard(config, shards) * config.head_size
                return Part(names, shape, 0, piece, ceil_div(shards, config.kv_heads))
            case "attention_out" | "down":
                return Part(names, shape, 1, shape[1] // shards)
            case _:  # A shard that holds it holds all of it.
                return Part(names, shape, 0, shape[0], shards)

    def source(field: str, layer: int = 0) -> Any:
        roles = _STACKED.get(field, (field,))
        if grouped := bool(field in ("gate_up", "down") and config.experts_of(layer)):
            roles = tuple(f"expert_{role}" for role in roles)
        if roles[0] not in config.roles(layer):
            return None
        runs = itertools.groupby(
            roles, lambda role: recipe_for(config, plain_name(role, layer), quantization)
        )
        sources = tuple(
            Source(tuple(part(role, layer) for role in run), recipe, held * grouped)
            for recipe, run in runs
        )
        if field != "qkv" and len(sources) > 1:
            raise SetupError(f"layer {layer} has gate and up matrices that are quantized unalike")
        return sources if field == "qkv" else sources[0]

    return Weights(
        embedding=source("embedding"),
        layers=tuple(
            Layer(*(source(field, index) for field in Layer._fields))
            for index in range(config.layers)
        ),
        final_norm=source("final_norm"),
        head=source("head"),
    )
