"""Samples a step's live rows one after another, so that one program serves any number of rows.

The sampler takes a CPU seconds to compile for each shape. A row's token does not depend on the
other rows, so the loop changes no answer, and it pays nothing for padding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.sampling import logprobs
from slipstream_engine.sampling.records import Sampled


def row_by_row(
    sample: Callable[..., Sampled], live_rows: jax.Array, width: int, *by_row: Any
) -> Sampled:
    """`sample(*by_row)`, for trees of arrays whose first axis is the row. Padding gets zeros."""

    def one_row(row: jax.Array, out: Sampled) -> Sampled:
        found = sample(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, row, 1), by_row))
        pairs = zip(out, found, strict=True)
        return Sampled(*(lax.dynamic_update_slice_in_dim(*pair, row, 0) for pair in pairs))

    nothing = logprobs.none(jnp.zeros(len(jax.tree.leaves(by_row)[0]), jnp.int32), width)
    sampled: Sampled = lax.fori_loop(0, live_rows, one_row, nothing)
    return sampled
