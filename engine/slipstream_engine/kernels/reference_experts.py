"""Routing and the grouped matmul in plain XLA.

The grouped matmul is a loop over tiles, each of which holds rows of one expert. The loop's length
is data, so an expert that nobody chose is never read. `lax.ragged_dot` would compute every expert
on a CPU or a GPU, and takes neither groups of scales nor zero points.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.kernels.reference_blocking import expert_tile


def topk_softmax(
    logits: jax.Array, live_rows: jax.Array, k: int, *, renormalize: bool
) -> tuple[jax.Array, jax.Array]:
    left, best, peaks = logits, [], []
    for _ in range(k):  # On a TPU, `lax.top_k` would sort every row.
        best.append(left.argmax(axis=1).astype(jnp.int32))
        peaks.append(left.max(axis=1))
        left = jnp.where(jnp.arange(left.shape[1]) == best[-1][:, None], -jnp.inf, left)
    choices, chosen = jnp.stack(best, axis=1), jnp.stack(peaks, axis=1)  # [rows, k]
    total = jax.nn.logsumexp(chosen if renormalize else logits, axis=1, keepdims=True)
    is_live = jnp.arange(len(logits))[:, None] < live_rows
    return jnp.where(is_live, choices, -1), jnp.exp(chosen - total)


def grouped(
    linear: Callable[[jax.Array, Matrix], jax.Array],  # Of a tile and one expert.
    x: jax.Array,  # [rows, inputs] or [rows, k, inputs]
    matrix: Matrix,
    choices: jax.Array,  # [rows, k]
    weights: jax.Array | None,  # [rows, k]
) -> jax.Array:
    rows, k = choices.shape
    tile, pairs_per_input = expert_tile(rows, k, matrix.experts), k if x.ndim == 2 else 1
    x = x.reshape(-1, x.shape[-1])
    # A pair is a row and one of its choices. Counting gives each its place in the experts' order.
    members = choices.reshape(-1, 1) == jnp.arange(matrix.experts)  # [pairs, experts]
    ranks = jnp.cumsum(members, axis=0, dtype=jnp.int32)
    counts, is_held = ranks[-1], members.any(axis=1)
    starts = jnp.cumsum(counts) - counts  # [experts]
    places = jnp.where(members, starts + ranks, 0).sum(axis=1) - 1  # [pairs]; -1 if not held
    tiles = (counts + tile - 1) // tile  # [experts]
    tile_ends = jnp.cumsum(tiles)
    offsets = starts - (tile_ends - tiles) * tile  # [experts]

    def multiply(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A tile's first place, and its results."""
        expert = (tile_ends <= index).sum()
        first = offsets[expert] + index * tile
        pairs = (first + jnp.arange(tile)[:, None] == places).argmax(axis=1)  # [tile]
        own = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, expert, keepdims=False), matrix)
        return first, linear(x[pairs // pairs_per_input], dataclasses.replace(own, experts=0))

    def run_tile(index: jax.Array, results: jax.Array) -> jax.Array:
        # An expert's last tile runs past its rows, and the next expert's tiles overwrite those.
        first, product = multiply(index)
        return lax.dynamic_update_slice_in_dim(results, product, first, axis=0)

    _, product = jax.eval_shape(multiply, jnp.int32(0))
    unwritten = jnp.zeros((rows * k + tile, product.shape[1]), product.dtype)
    results: jax.Array = lax.fori_loop(0, tile_ends[-1], run_tile, unwritten)
    results = results[jnp.maximum(places, 0)].reshape(rows, k, -1)
    if weights is None:
        return results
    weighted = jnp.where(is_held.reshape(rows, k, 1), results * weights[:, :, None], 0)
    return weighted.sum(axis=1).astype(results.dtype)
