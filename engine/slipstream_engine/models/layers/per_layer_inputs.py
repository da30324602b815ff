"""The small embedding of each token that every layer of the smaller Gemma 4 models adds."""

import math

import jax
import jax.numpy as jnp

from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models.layers.shard import Shard, rounded
from slipstream_engine.models.parameters import LayerInput, PerLayerEmbedding


def per_layer_inputs(
    shard: Shard,
    weights: PerLayerEmbedding[Matrix, jax.Array],
    tokens: jax.Array,  # [tokens]
    embedded: jax.Array,  # [tokens, width] the residual stream before the first layer
) -> jax.Array:
    """[tokens, layers, per_layer_width]"""
    config = shard.config
    shape = (len(tokens), config.layers, config.per_layer_width)
    looked_up = shard.embed(weights.per_layer_embedding, tokens, shape[1] * shape[2])
    projected = shard.kernels.linear(embedded, weights.per_layer_projection, shard.live)
    normed = shard.normed(projected.reshape(shape) * config.width**-0.5, weights.per_layer_norm)
    mixed: jax.Array = (rounded(normed) + looked_up.reshape(shape) * shape[2] ** 0.5) * 0.5**0.5
    return mixed


def add_layer_input(
    shard: Shard,
    weights: LayerInput[Matrix, jax.Array],
    x: jax.Array,  # [tokens, width] the residual stream
    own: jax.Array,  # [tokens, per_layer_width]
) -> jax.Array:
    """These matrices are small, so every shard has them whole and no all-reduce follows."""
    gate = shard.kernels.linear(x, weights.input_gate, shard.live).astype(jnp.float32)
    # This form of GELU is exact in its tail, which the norm below can magnify. With tanh it is not.
    is_silu = shard.config.activation == "silu"
    gate *= jax.nn.sigmoid(gate if is_silu else (8 / math.pi) ** 0.5 * (gate + 0.044715 * gate**3))
    added = shard.kernels.linear((gate * own).astype(x.dtype), weights.input_out, shard.live)
    return x + shard.normed(added, weights.input_out_norm)
