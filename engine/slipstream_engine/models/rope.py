"""Rotary position angles."""

import jax
import jax.numpy as jnp
import numpy as np

from slipstream_engine.kernels.interface import Rotation
from slipstream_engine.models.config import ModelConfig, Rope


def rotation_at(config: ModelConfig, rope: Rope, context: int, positions: jax.Array) -> Rotation:
    turning = len(rope.frequencies)
    frequencies = np.zeros(config.head_size // 2, np.float32)
    frequencies[:turning] = rope.long_frequencies if rope.is_long(context) else rope.frequencies
    # Queries and keys both get this, so it scales the scores at no cost to any kernel.
    amplitudes = np.full_like(frequencies, config.score_scale**0.5)
    amplitudes[:turning] *= rope.amplitude
    angles = positions[:, None].astype(jnp.float32) * frequencies  # [tokens, head_size / 2]
    return Rotation(jnp.cos(angles) * amplitudes, jnp.sin(angles) * amplitudes)
