"""The decoder, as one shard computes it inside `shard_map`.

Heads, the MLP's width (or whole experts) and the vocabulary are sharded. The residual stream is
replicated, which takes two all-reduces a layer.
"""

import functools
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from slipstream_engine.kernels.interface import (
    GatedActivation,
    Kernels,
    Matrix,
    Pages,
    RmsNorm,
    Scoring,
    Spans,
    biased,
    rms_norm,
)
from slipstream_engine.models.config import Attention, ModelConfig
from slipstream_engine.models.rope import rotation_at
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.quantization import INPUT_UNITS

# The same trees hold arrays, and descriptions of how to load them.
M = TypeVar("M")
V = TypeVar("V")


class Layer(NamedTuple, Generic[M, V]):
    """A field is None if the model's family lacks that weight."""

    attention_norm: V  # [width]
    # width -> (heads + 2 * kv_heads) * head_size. It is one matrix, unless their recipes differ.
    qkv: tuple[M, ...]
    qkv_bias: V | None
    query_norm: V | None  # [head_size]
    key_norm: V | None  # [head_size]
    attention_out: M  # heads * head_size -> width
    attention_out_bias: V | None
    attention_out_norm: V | None  # [width]
    mlp_norm: V  # [width]
    router: M | None  # width -> experts. With it, `gate_up` and `down` are those of the experts.
    gate_up: M  # width -> 2 * mlp_width
    gate_up_bias: V | None
    down: M  # mlp_width -> width
    down_bias: V | None
    mlp_out_norm: V | None  # [width]


class Weights(NamedTuple, Generic[M, V]):
    embedding: M  # width -> vocab
    layers: tuple[Layer[M, V], ...]
    final_norm: V  # [width]
    head: M | None  # width -> vocab, or None if it is tied to the embedding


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
    cache: tuple[Pages, ...],  # One entry for each layer.
    tokens: jax.Array,  # [tokens]
    spans: Spans,
    is_long: jax.Array | None,  # [tokens] whether each token takes LongRoPE's long factors
) -> tuple[jax.Array, tuple[Pages, ...]]:
    """The residual stream after the last layer, [tokens, width], and the updated cache."""
    ropes = dict.fromkeys(attention.rope for attention in config.attention)
    rotations = {rope: rotation_at(config, rope, spans.positions, is_long) for rope in ropes}
    live, epsilon = spans.starts[-1], config.norm_epsilon

    def add_projection(
        stream: jax.Array,
        x: jax.Array,
        matrix: Matrix,
        bias: jax.Array | None,
        gain: jax.Array | None,
    ) -> jax.Array:
        """Adds to the residual stream a product of which each shard has a part."""
        if jax.lax.axis_size(AXIS) == 1 and gain is None:
            return kernels.linear(x, matrix, live, bias=bias, residual=stream)
        product = _all_reduce(kernels.linear(_align(x, matrix), matrix, live))
        return stream + _normed(biased(product, bias), gain, epsilon)

    # Layers are unrolled, since a scan would copy the cache. The jit traces each kind once.
    @functools.partial(jax.jit, static_argnums=3)
    def run_layer(
        x: jax.Array, layer: Layer[Matrix, jax.Array], pages: Pages, attention: Attention
    ) -> tuple[jax.Array, Pages]:
        norm = RmsNorm(layer.attention_norm, epsilon)
        if len(layer.qkv) == 1:
            qkv = kernels.linear(x, layer.qkv[0], live, norm, bias=layer.qkv_bias)
        else:
            parts = [kernels.linear(x, matrix, live, norm) for matrix in layer.qkv]
            qkv = biased(jnp.concatenate(parts, axis=1), layer.qkv_bias)
        qkv = _normed_heads(config, layer, qkv)
        scoring = Scoring(window=attention.window, soft_cap=config.score_cap)
        attended, pages = kernels.attend(qkv, rotations[attention.rope], pages, spans, scoring)
        x = add_projection(
            x, attended, layer.attention_out, layer.attention_out_bias, layer.attention_out_norm
        )

        norm, gate = RmsNorm(layer.mlp_norm, epsilon), GatedActivation(config.activation)
        if layer.router:
            return _add_experts(config, kernels, layer, x, live, norm, gate), pages
        wide = kernels.linear(x, layer.gate_up, live, norm, bias=layer.gate_up_bias, gate=gate)
        return add_projection(x, wide, layer.down, layer.down_bias, layer.mlp_out_norm), pages

    x = _embed(kernels, weights.embedding, tokens)[:, : config.width] * config.embedding_scale
    updated = []
    for layer, pages, attention in zip(weights.layers, cache, config.attention, strict=True):
        x, pages = run_layer(x, layer, pages, attention)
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
    gain = head.norm if config.logit_scale == 1 else head.norm * config.logit_scale
    norm = RmsNorm(gain, config.norm_epsilon)
    scores = kernels.linear(hidden, head.matrix, live_rows, norm, float32=True)
    if cap := config.logit_cap:
        scores = cap * jnp.tanh(scores / cap)
    if head.matrix.outputs * jax.lax.axis_size(AXIS) == config.vocab_size:
        return scores
    return jnp.where(shard_ids(head.matrix.outputs) < config.vocab_size, scores, -jnp.inf)


def shard_ids(count: int) -> jax.Array:
    """This shard's indices, [count], along a dimension of which each shard has `count`."""
    return jax.lax.axis_index(AXIS) * count + jnp.arange(count)


def _add_experts(
    config: ModelConfig,
    kernels: Kernels,
    layer: Layer[Matrix, jax.Array],
    x: jax.Array,  # [tokens, width] the residual stream
    live: jax.Array,
    norm: RmsNorm,
    gate: GatedActivation,
) -> jax.Array:
    experts = config.experts
    assert experts and layer.router
    scores = kernels.linear(x, layer.router, live, norm, float32=True)  # [tokens, experts]
    choices, weights = kernels.topk_softmax(  # [tokens, per_token]
        scores, live, experts.per_token, renormalize=experts.renormalize
    )
    # Every shard routes alike, and has either its own experts or a part of each one's width.
    if has_own := layer.down.experts < experts.count:
        choices -= jax.lax.axis_index(AXIS) * layer.down.experts
    wide = kernels.grouped_linear(x, layer.gate_up, choices, norm, gate=gate)
    if jax.lax.axis_size(AXIS) == 1:
        return kernels.grouped_linear(wide, layer.down, choices, weights=weights, residual=x)
    wide = wide if has_own else _align(wide, layer.down)
    return x + _all_reduce(kernels.grouped_linear(wide, layer.down, choices, weights=weights))


def _embed(kernels: Kernels, embedding: Matrix, tokens: jax.Array) -> jax.Array:
    local = tokens - jax.lax.axis_index(AXIS) * embedding.outputs  # [tokens]
    rows = kernels.lookup(embedding, jnp.clip(local, 0, embedding.outputs - 1))  # [tokens, width]
    mine = (local >= 0) & (local < embedding.outputs)
    return _all_reduce(jnp.where(mine[:, None], rows, 0))


def _normed(x: jax.Array, gain: jax.Array | None, epsilon: float) -> jax.Array:
    return x if gain is None else rms_norm(x, gain, epsilon).astype(x.dtype)


def _normed_heads(
    config: ModelConfig, layer: Layer[Matrix, jax.Array], qkv: jax.Array
) -> jax.Array:
    if layer.query_norm is None or layer.key_norm is None:
        return qkv
    heads = qkv.reshape(len(qkv), -1, config.head_size)  # [tokens, heads + 2 * kv_heads, head_size]
    queries = config.heads // jax.lax.axis_size(AXIS)
    index = jnp.arange(heads.shape[1])[:, None]
    gains = jnp.where(index < queries, layer.query_norm, layer.key_norm)
    is_value = index >= (queries + heads.shape[1]) // 2
    return jnp.where(is_value, heads, _normed(heads, gains, config.norm_epsilon)).reshape(qkv.shape)


def _align(x: jax.Array, matrix: Matrix) -> jax.Array:
    """Where a shard's inputs begin inside a quantized group, it holds the whole group (see
    `sharding.Part`). This moves them to their place in it, among zeros."""
    (*rows, inputs), unit = x.shape, INPUT_UNITS[matrix.recipe]
    if inputs % unit == 0 or jax.lax.axis_size(AXIS) == 1:
        return x
    zeros = jnp.zeros((*rows, matrix.inputs), x.dtype)
    start = jax.lax.axis_index(AXIS) * inputs % unit
    return jax.lax.dynamic_update_slice_in_dim(zeros, x, start, axis=len(rows))


def _all_reduce(x: jax.Array) -> jax.Array:
    # XLA on a CPU would keep a sum over one device, as a copy and a rendezvous.
    total: jax.Array = x if jax.lax.axis_size(AXIS) == 1 else jax.lax.psum(x, AXIS)
    return total
