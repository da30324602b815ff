"""Gated DeltaNet, a linear attention whose cache is one recurrent state for a sequence."""

import jax

from slipstream_engine.kernels.interface import DeltaNetWeights, Matrix, RmsNorm, Spans, States
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.models.layers.shard import Shard, shard_count
from slipstream_engine.models.parameters import LinearAttention


def add_delta_net(
    shard: Shard,
    sizes: DeltaNet,
    weights: LinearAttention[Matrix, jax.Array],
    x: jax.Array,  # [tokens, width] the residual stream
    norm: RmsNorm,
    states: States,
    spans: Spans,
    indices: jax.Array,  # [spans, 2] the state that each span reads, and the one that it writes
) -> tuple[jax.Array, States]:
    mixed, states = shard.kernels.gated_delta_net(
        shard.project(x, weights.qkvz, norm),
        shard.kernels.linear(x, weights.ba, shard.live, norm, float32=True),
        DeltaNetWeights(
            weights.conv, weights.delta_a_log, weights.delta_dt_bias, weights.delta_gain
        ),
        states,
        spans,
        indices,
        sizes.per_shard(shard_count()),
        shard.config.norm_epsilon,
    )
    return shard.add_projection(x, mixed, weights.delta_out), states
