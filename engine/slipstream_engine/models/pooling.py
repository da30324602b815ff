"""Pools an embedding model's hidden states: on the device for each span, and on the host across
the spans of an input that takes several steps."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.contract import PoolingMode
from slipstream_engine.kernels.interface import Spans, rms_norm
from slipstream_engine.models.config import ModelConfig

Vector = NDArray[np.float32]  # [width]


def pool_spans(
    config: ModelConfig,
    final_norm: jax.Array,  # [width]
    hidden: jax.Array,  # [tokens, width]
    spans: Spans,
) -> jax.Array:
    """Each span's share of its embedding, [spans, width] in float32."""
    assert config.pooling
    mode, starts, ends = config.pooling.mode, spans.starts[:-1], spans.starts[1:]
    if mode in ("cls", "lasttoken"):
        chosen = hidden[starts if mode == "cls" else ends - 1]
        return rms_norm(chosen, final_norm, config.norm_epsilon)
    normed = rms_norm(hidden, final_norm, config.norm_epsilon)
    if mode == "weightedmean":
        normed *= spans.positions[:, None] + 1
    # Padding gets an index past the last span, and is dropped. A matmul would spread its NaNs.
    owners = (jnp.arange(len(hidden))[:, None] >= ends).sum(1)  # [tokens]
    reduce = jax.ops.segment_max if mode == "max" else jax.ops.segment_sum
    return reduce(normed, owners, len(ends), indices_are_sorted=True)


def joined(mode: PoolingMode, earlier: Vector, later: Vector) -> Vector:
    if mode in ("cls", "lasttoken"):
        return earlier if mode == "cls" else later
    return np.maximum(earlier, later) if mode == "max" else earlier + later


def finished(mode: PoolingMode, shares: Vector, length: int) -> Vector:
    weights = {
        "mean": length,
        "mean_sqrt_len_tokens": length**0.5,
        "weightedmean": length * (length + 1) / 2,
    }
    return shares / np.float32(weights.get(mode, 1))
