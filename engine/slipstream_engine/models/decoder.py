"""The decoder, as one shard computes it inside `shard_map`.

Heads, the MLP's width and the vocabulary are split over the shards. The residual stream is whole
on each, which takes two all-reduces a layer.
"""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from slipstream_engine.devices import AXIS
from slipstream_engine.kernels.interface import (
    Gate,
    Kernels,
    Matrix,
    Pages,
    RmsNorm,
    Scoring,
    Spans,
)
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.rope import rotation_at

# The same trees hold arrays, and descriptions of how to load them.
M = TypeVar("M")
V = TypeVar("V")


class Layer(NamedTuple, Generic[M, V]):
    attention_norm: V  # [width]
    qkv: M  # width -> (heads + 2 * kv_heads) * head_size
    attention_out: M  # heads * head_size -> width
    mlp_norm: V  # [width]
    gate_up: M  # width -> 2 * mlp_width
    down: M  # mlp_width -> width


class Weights(NamedTuple, Generic[M, V]):
    embedding: M  # width -> vocab
    layers: tuple[Layer[M, V], ...]
    final_norm: V  # [width]
    head: M | None  # width -> vocab, or None where the embedding serves


class Head(NamedTuple):
    """The few weights that turn hidden states into logits."""

    norm: jax.Array
    matrix: Matrix


def head_of(weights: Weights[Matrix, jax.Array]) -> Head:
    return Head(weights.final_norm, weights.embedding if weights.head is None else weights.head)


def hidden_states(
    config: ModelConfig,
    kernels: Kernels,
    weights: Weights[Matrix, jax.Array],
    cache: tuple[Pages, ...],  # By layer
    tokens: jax.Array,  # [tokens]
    spans: Spans,
) -> tuple[jax.Array, tuple[Pages, ...]]:
    """The residual stream after the last layer, [tokens, width], and the updated cache."""
    rotation = rotation_at(config, spans.positions)
    live = spans.starts[-1]

    # Layers are unrolled, since a scan would copy the cache. The jit traces their body once.
    @jax.jit
    def run_layer(
        x: jax.Array, layer: Layer[Matrix, jax.Array], pages: Pages
    ) -> tuple[jax.Array, Pages]:
        qkv = kernels.linear(x, layer.qkv, live, RmsNorm(layer.attention_norm, config.norm_epsilon))
        mixed, pages = kernels.attend(qkv, rotation, pages, spans, Scoring())
        x += _all_reduce(kernels.linear(mixed, layer.attention_out, live))
        wide = kernels.linear(x, layer.gate_up, live, RmsNorm(layer.mlp_norm, config.norm_epsilon))
        x += _all_reduce(kernels.linear(wide, layer.down, live, Gate(config.activation)))
        return x, pages

    x = _embed(kernels, weights.embedding, tokens) * config.embedding_scale  # [tokens, width]
    updated = []
    for layer, pages in zip(weights.layers, cache, strict=True):
        x, pages = run_layer(x, layer, pages)
        updated.append(pages)
    return x, tuple(updated)


def logits(
    config: ModelConfig,
    kernels: Kernels,
    head: Head,
    hidden: jax.Array,  # [rows, width]
    live_rows: jax.Array,  # []
) -> jax.Array:
    """This shard's part of the logits, [rows, vocab / shards], with -inf for padding ids."""
    norm = RmsNorm(head.norm, config.norm_epsilon)
    scores = kernels.linear(hidden, head.matrix, live_rows, norm, float32=True)
    if head.matrix.outputs * jax.lax.axis_size(AXIS) == config.vocab_size:
        return scores
    return jnp.where(shard_ids(head.matrix.outputs) < config.vocab_size, scores, -jnp.inf)


def shard_ids(count: int) -> jax.Array:
    """This shard's indices, [count], along a dimension of which each shard has `count`."""
    return jax.lax.axis_index(AXIS) * count + jnp.arange(count)


def _embed(kernels: Kernels, embedding: Matrix, tokens: jax.Array) -> jax.Array:
    local = tokens - jax.lax.axis_index(AXIS) * embedding.outputs  # [tokens]
    rows = kernels.lookup(embedding, jnp.clip(local, 0, embedding.outputs - 1))  # [tokens, width]
    mine = (local >= 0) & (local < embedding.outputs)
    return _all_reduce(jnp.where(mine[:, None], rows, 0))


def _all_reduce(x: jax.Array) -> jax.Array:
    total: jax.Array = jax.lax.psum(x, AXIS)
    return total
