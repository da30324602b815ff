"""The decoder, as one shard computes it inside `shard_map`.

Heads, the MLP's width (or whole experts) and the vocabulary are sharded. The residual stream is
replicated, which takes two all-reduces a layer.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from slipstream_engine.kernels.interface import Kernels, Matrix, Pages, RmsNorm, Spans, States
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.models.cache_groups import CachePlace
from slipstream_engine.models.config import Attention, ModelConfig
from slipstream_engine.models.layers.attention import add_attention
from slipstream_engine.models.layers.delta_net import add_delta_net
from slipstream_engine.models.layers.mlp import add_mlp
from slipstream_engine.models.layers.per_layer_inputs import add_layer_input, per_layer_inputs
from slipstream_engine.models.layers.shard import Shard, rounded
from slipstream_engine.models.parameters import Layer, Weights
from slipstream_engine.models.rope import rotation_at
from slipstream_engine.platform.devices import AXIS

Cache = tuple[Pages | States, ...]  # `cache_groups.py` says which layers use each.


class Step(NamedTuple):
    tokens: jax.Array  # [tokens]
    spans: tuple[Spans, ...]  # With the full group's page table, and then each windowed group's.
    states: jax.Array | None  # [spans, 2] the recurrent states that each reads and writes
    is_long: jax.Array | None  # [tokens] whether each token takes LongRoPE's long factors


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
    cache: Cache,
    places: Sequence[CachePlace],  # By layer.
    step: Step,
) -> tuple[jax.Array, Cache]:
    """The residual stream after the last layer, [tokens, width], and the updated cache."""
    shard, positions = Shard(config, kernels, step.spans[0].starts[-1]), step.spans[0].positions
    kinds = dict.fromkeys(config.softmax_attention)
    rotations = {kind: rotation_at(kind, positions, step.is_long) for kind in kinds}

    # Layers are unrolled, since a scan would copy the cache. The jit traces each kind once.
    @functools.partial(jax.jit, static_argnums=0)
    def run_layer(
        attention: Attention | DeltaNet,
        layer: Layer[Matrix, jax.Array],
        x: jax.Array,
        stored: Any,
        spans: Spans,
        shared_kv: jax.Array | None,
        own_input: jax.Array | None,
    ) -> tuple[jax.Array, Any, jax.Array | None]:
        norm, kv = shard.norm(layer.attention_norm), None
        part: Any = layer.attention
        if isinstance(attention, DeltaNet):
            assert step.states is not None
            x, stored = add_delta_net(shard, attention, part, x, norm, stored, spans, step.states)
        else:
            x, stored, kv = add_attention(
                shard, attention, part, x, norm, rotations[attention], stored, spans, shared_kv
            )
        x = add_mlp(shard, layer, x)
        if layer.input and own_input is not None:
            x = add_layer_input(shard, layer.input, x, own_input)
        if layer.layer_scale is not None:
            x = rounded(x * layer.layer_scale).astype(x.dtype)
        return x, stored, kv

    x = shard.embed(weights.embedding, step.tokens, config.width)
    if config.embedding_scale != 1:
        x = rounded(x * config.embedding_scale)
    inputs = weights.per_layer and per_layer_inputs(shard, weights.per_layer, step.tokens, x)
    arrays = list(cache)
    kvs: dict[int, jax.Array | None] = {}
    for index, (attention, (array, group)) in enumerate(zip(config.attention, places, strict=True)):
        source = attention.kv_source if isinstance(attention, Attention) else None
        x, arrays[array], kvs[index] = run_layer(
            attention,
            weights.layers[index],
            x,
            arrays[array],
            step.spans[group],
            None if source is None else kvs[source],
            None if inputs is None else inputs[:, index],
        )
    return x, tuple(arrays)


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
