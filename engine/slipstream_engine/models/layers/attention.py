"""Softmax attention over the paged cache."""

import jax
import jax.numpy as jnp

from slipstream_engine.kernels.interface import Matrix, Pages, RmsNorm, Rotation, Scoring, Spans
from slipstream_engine.models.config import Attention
from slipstream_engine.models.layers.shard import Shard, shard_count
from slipstream_engine.models.parameters import SelfAttention


def add_attention(
    shard: Shard,
    attention: Attention,
    weights: SelfAttention[Matrix, jax.Array],
    x: jax.Array,  # [tokens, width] the residual stream
    norm: RmsNorm,
    rotation: Rotation,
    pages: Pages,
    spans: Spans,
    shared_kv: jax.Array | None,  # The third result of the layer that is `attention.kv_source`.
) -> tuple[jax.Array, Pages, jax.Array]:
    """Returns the stream, the pages, and the step's keys and values before RoPE."""
    config = shard.config
    query_width = config.heads // shard_count() * attention.head_size
    qkv = shard.project(x, weights.qkv, norm, weights.qkv_bias)
    gates = None
    if "output_gate" in config.tensor_names:
        qkv, gates = qkv[:, :-query_width], qkv[:, -query_width:]
    if attention.keys_are_values:
        qkv = jnp.hstack([qkv, qkv[:, query_width:]])
    qkv = _normed_heads(shard, attention, weights, qkv)
    if shared_kv is not None:
        # The kernels write what they attend to. This writes the same again, to the same pages.
        qkv = jnp.hstack([qkv, shared_kv])
    scoring = Scoring(window=attention.window, soft_cap=config.score_cap)
    attended, pages = shard.kernels.attend(qkv, rotation, pages, spans, scoring, weights.sinks)
    if gates is not None:
        attended = (attended * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(attended.dtype)
    x = shard.add_projection(
        x, attended, weights.attention_out, weights.attention_out_bias, weights.attention_out_norm
    )
    return x, pages, qkv[:, query_width:]


def _normed_heads(
    shard: Shard, attention: Attention, weights: SelfAttention[Matrix, jax.Array], qkv: jax.Array
) -> jax.Array:
    if weights.query_norm is None:
        return qkv
    heads = qkv.reshape(len(qkv), -1, attention.head_size)  # [tokens, heads + 2 * kv_heads, size]
    if weights.key_norm is None:  # A layer that shares a cache has only queries.
        return shard.normed(heads, weights.query_norm).reshape(qkv.shape)
    queries = shard.config.heads // shard_count()
    index = jnp.arange(heads.shape[1])[:, None]
    gains = jnp.where(index < queries, weights.query_norm, weights.key_norm)
    is_value = index >= (queries + heads.shape[1]) // 2
    if shard.config.normed_values:
        return shard.normed(heads, jnp.where(is_value, 1, gains)).reshape(qkv.shape)
    return jnp.where(is_value, heads, shard.normed(heads, gains)).reshape(qkv.shape)
