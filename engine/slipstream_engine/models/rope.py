"""Rotary position angles."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.kernels.interface import Rotation
from slipstream_engine.models.config import Attention


def rotation_at(
    attention: Attention,
    positions: jax.Array,  # [tokens]
    is_long: jax.Array | None,  # [tokens] whether each token takes LongRoPE's long factors
) -> Rotation:
    rope = attention.rope
    pairs, rotated = attention.head_size // 2, len(rope.frequencies)

    def padded(frequencies: tuple[float, ...]) -> NDArray[np.float32]:
        return np.pad(np.array(frequencies, np.float32), (0, pairs - rotated))  # [pairs]

    frequencies: NDArray[np.float32] | jax.Array = padded(rope.frequencies)
    if rope.long_frequencies:
        assert is_long is not None
        frequencies = jnp.where(is_long[:, None], padded(rope.long_frequencies), frequencies)
    # Both queries and keys are multiplied by this, which scales the scores at no extra cost.
    amplitudes = np.full(pairs, attention.score_scale**0.5, np.float32)
    amplitudes[:rotated] *= rope.amplitude
    angles = positions[:, None].astype(jnp.float32) * frequencies  # [tokens, pairs]
    return Rotation(jnp.cos(angles) * amplitudes, jnp.sin(angles) * amplitudes)
