"""LoRA's term of a matmul, in plain XLA."""

import itertools

import jax
import jax.numpy as jnp

from slipstream_engine.kernels.interface import Lora
from slipstream_engine.kernels.reference_attention import multiply


def lora_term(x: jax.Array, lora: Lora) -> jax.Array:
    """For x of [rows, inputs], [rows, outputs] in float32. All slots are one wide, thin matrix."""
    assert lora.row_slots is not None
    slots, rank, _ = lora.b.shape
    a, b = lora.a.view(x.dtype), lora.b.view(x.dtype)
    is_own = lora.row_slots[:, None] == jnp.arange(slots)  # [rows, slots]
    low = jnp.where(is_own[..., None], multiply("ri,sqi->rsq", x, a), 0).astype(x.dtype)
    edges = itertools.pairwise(itertools.accumulate(lora.widths, initial=0))
    parts = [
        multiply("rsq,sqo->ro", low[..., part * rank : (part + 1) * rank], b[..., first:end])
        for part, (first, end) in enumerate(edges)
    ]
    return jnp.hstack(parts)
