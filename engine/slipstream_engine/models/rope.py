"""Rotary position angles."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.kernels.interface import Rotation
from slipstream_engine.models.config import ModelConfig


def rotation_at(config: ModelConfig, positions: jax.Array) -> Rotation:
    angles = positions[:, None].astype(jnp.float32) * _frequencies(config)  # [tokens, head / 2]
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def _frequencies(config: ModelConfig) -> NDArray[np.float32]:
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    frequencies = config.rope_theta**-exponents  # [head / 2]
    if scaling := config.rope_scaling:
        turns = frequencies * scaling.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)
