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
from slipstream_engine.models.config import (
    Attention,
    Experts,
    ModelConfig,
    Shape,
    is_per_expert,
    plain_name,
)
from slipstream_engine.models.parameters import (
    Layer,
    LayerInput,
    LinearAttention,
    MixtureOfExperts,
    Mlp,
    PerLayerEmbedding,
    SelfAttention,
    Weights,
)
from slipstream_engine.models.recipes import recipe_for
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import INPUT_UNITS, Recipe, Tensor, namespace_of
from slipstream_engine.sampling.sizes import RUN
from slipstream_engine.sizes import ceil_div, round_up

# Each shard's part of the vocabulary is a multiple of this: the lanes of a TPU, and the run of
# ids that the sampler reduces to one number.
VOCAB_UNIT = RUN

# The fields of a layer that may hold several roles. Any other is named for its one role.
_STACKED = {
    "qkv": ("query", "key", "value", "output_gate"),
    "qkvz": ("delta_query", "delta_key", "delta_value", "delta_z"),
    "ba": ("delta_b", "delta_a"),
    "conv": ("delta_query_conv", "delta_key_conv", "delta_value_conv"),
    "gate_up": ("gate", "up"),
    "expert_gate_up": ("expert_gate", "expert_up"),
    "router": ("router", "shared_gate"),
}
_STACKED |= {f"{x}_bias": tuple(f"{role}_bias" for role in roles) for x, roles in _STACKED.items()}
_TUPLES = ("qkv", "qkvz")  # These are several matrices if their roles' recipes differ.
# Each shard has some heads, or a part of the MLP's width. A bias is split like the outputs.
_SPLIT_OUTPUTS = (
    *("query", "output_gate", "sinks", "gate", "up", "delta_a_log", "delta_dt"),
    *(_STACKED["qkvz"] + _STACKED["ba"] + _STACKED["conv"]),
)
_SPLIT_INPUTS = ("attention_out", "delta_out", "down")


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
    widths = [(0, (size - n) * (each == axis)) for each, n in enumerate(piece.shape)]
    padded: NDArray[Any] = namespace_of(piece).pad(piece, widths)
    return padded


def shard_counts(config: ModelConfig) -> list[int]:
    """The tensor-parallel sizes that a model allows."""
    experts = config.experts
    return [
        shards
        for shards in range(1, config.heads + 1)
        if config.heads % shards == 0
        and all(count % shards == 0 or shards % count == 0 for count in _kv_head_counts(config))
        and (not config.delta_net or config.delta_net.key_heads % shards == 0)
        and (config.mlp_width % shards == 0 or not config.has_dense_mlp)
        and (not experts or experts.count % shards == 0 or experts.width % shards == 0)
    ]


def check_shard_count(config: ModelConfig, shards: int) -> None:
    if shards not in (allowed := shard_counts(config)):
        mlps = [f"MLP width of {config.mlp_width}"] * config.has_dense_mlp
        if experts := config.experts:
            mlps.append(f"{experts.count} experts or their width of {experts.width}")
        if delta_net := config.delta_net:
            mlps.append(f"{delta_net.key_heads} key heads of linear attention")
        kv_heads = " or ".join(map(str, _kv_head_counts(config)))
        raise SetupError(
            f"--tensor-parallel-size {shards} does not divide this model's {config.heads} heads, "
            f"{kv_heads} KV heads and {' and '.join(mlps)}; "
            f"the sizes that work are {', '.join(map(str, allowed))}"
        )


def _kv_head_counts(config: ModelConfig) -> list[int]:
    return sorted({layer.kv_heads for layer in config.softmax_attention})


def experts_per_shard(experts: Experts, shards: int) -> int:
    """Splitting each expert's width gives every shard the same work, whichever are chosen. Experts
    whose parts would not fill a TPU's lanes are shared out whole."""
    is_narrow = experts.width % (shards * LANES) != 0
    return experts.count // shards if is_narrow and experts.count % shards == 0 else experts.count


def kv_heads_per_shard(attention: Attention, shards: int) -> int:
    """Where shards outnumber KV heads, each head is repeated on several."""
    return ceil_div(attention.kv_heads, shards)


def vocab_per_shard(config: ModelConfig, shards: int) -> int:
    return round_up(ceil_div(config.vocab_size, shards), VOCAB_UNIT)


def weight_sources(
    config: ModelConfig, shards: int, quantization: Quantization
) -> Weights[Source, Source]:
    held = experts_per_shard(config.experts, shards) if config.experts else 0
    splits_experts = bool(config.experts and held == config.experts.count)
    roles_by_layer = [set(config.roles(layer)) for layer in range(config.layers)]

    def part(role: str, layer: int) -> Part:
        names, shape = tuple(config.plain_names(role, layer)), config.shape_of(role, layer)
        role = role.removeprefix("expert_") if splits_experts else role
        matrix, attention = role.removesuffix("_bias"), config.attention[layer]
        if role in ("embedding", "per_layer_embedding", "head"):
            return Part(names, shape, 0, vocab_per_shard(config, shards))
        if matrix in _SPLIT_OUTPUTS:
            return Part(names, shape, 0, shape[0] // shards)
        if matrix in ("key", "value") and isinstance(attention, Attention):
            piece = kv_heads_per_shard(attention, shards) * attention.head_size
            return Part(names, shape, 0, piece, ceil_div(shards, attention.kv_heads))
        if role in _SPLIT_INPUTS:
            return Part(names, shape, 1, shape[1] // shards)
        return Part(names, shape, 0, shape[0], shards)  # A shard that holds it holds all of it.

    def source(field: str, layer: int = 0) -> Any:
        if not (roles := [x for x in _STACKED.get(field, (field,)) if x in roles_by_layer[layer]]):
            return None
        runs = itertools.groupby(
            roles, lambda role: recipe_for(config, plain_name(role, layer), quantization)
        )
        sources = tuple(
            Source(tuple(part(role, layer) for role in run), recipe, held * is_per_expert(roles[0]))
            for recipe, run in runs
        )
        if field not in _TUPLES and len(sources) > 1:
            raise SetupError(
                f"layer {layer} has {' and '.join(roles)} matrices that are quantized unalike"
            )
        return sources if field in _TUPLES else sources[0]

    def tree(kind: Any, layer: int = 0) -> Any:
        """A layer has a part if it has the part's first field."""
        first, *others = (source(field, layer) for field in kind._fields)
        return first and kind(first, *others)

    return Weights(
        embedding=source("embedding"),
        per_layer=tree(PerLayerEmbedding),
        layers=tuple(
            Layer(
                attention_norm=source("attention_norm", index),
                attention=tree(SelfAttention, index) or tree(LinearAttention, index),
                mlp_norm=source("mlp_norm", index),
                mlp=tree(Mlp, index),
                experts=tree(MixtureOfExperts, index),
                mlp_out_norm=source("mlp_out_norm", index),
                input=tree(LayerInput, index),
                layer_scale=source("layer_scale", index),
            )
            for index in range(config.layers)
        ),
        final_norm=source("final_norm"),
        head=source("head"),
    )
