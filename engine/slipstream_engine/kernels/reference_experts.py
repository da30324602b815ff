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
from slipstream_engine.kernels.reference_blocking import expert_tiling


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
    linear: Callable[[jax.Array, Matrix, jax.Array | None], jax.Array],  # A tile and one expert.
    x: jax.Array,  # [rows, inputs] or [rows, k, inputs]
    matrix: Matrix,
    bias: jax.Array | None,  # [experts, outputs]
    choices: jax.Array,  # [rows, k]; a row names no expert twice
    weights: jax.Array | None,  # [rows, k]
) -> jax.Array:
    """All that does not depend on the tile is computed before the loop, because on a TPU each
    small operation in it delays the next read of weights."""
    (rows, k), is_shared = choices.shape, x.ndim == 2
    tile, most_tiles = expert_tiling(rows, k, matrix.experts, matrix.recipe)
    x, row_ids = x.reshape(-1, x.shape[-1]), jnp.arange(rows)
    matches = choices == jnp.arange(matrix.experts)[:, None, None]  # [experts, rows, k]
    members, is_held = matches.any(axis=2), matches.any(axis=0)  # [experts, rows], [rows, k]
    # The row of x that each expert would take for each row, [experts, rows].
    sources = row_ids * k + (matches * jnp.arange(k)).sum(axis=2)
    sources = jnp.broadcast_to(row_ids, members.shape) if is_shared else sources

    # Counting puts each expert's rows in order, without a sort. A bucket of one tile needs none.
    ranks = row_ids if tile == rows else jnp.cumsum(members, axis=1, dtype=jnp.int32) - 1
    tiles = (members.sum(axis=1) + tile - 1) // tile  # [experts]
    tile_ends = jnp.cumsum(tiles)
    owners = (tile_ends <= jnp.arange(most_tiles)[:, None]).sum(axis=1)  # [most_tiles] experts
    # Where each expert's result for each row will lie in the tiles, [experts, rows].
    places = jnp.where(members, (tile_ends - tiles)[:, None] * tile + ranks, -1)

    def multiply(index: jax.Array) -> jax.Array:
        def of_expert(array: jax.Array) -> jax.Array:
            own: jax.Array = (
                lax.platform_dependent(array, expert, cpu=_entry_as_bits, default=_entry)
                if array.dtype == jnp.bfloat16
                else _entry(array, expert)
            )
            return own

        expert = _entry(owners, index)
        if tile < rows:
            is_source = of_expert(places) == index * tile + jnp.arange(tile)[:, None]
            inputs = _rows(x, (is_source * of_expert(sources)).sum(axis=1))  # [tile, inputs]
        else:
            inputs = x if is_shared else _rows(x, of_expert(sources))
        own_matrix, own_bias = jax.tree.map(of_expert, (matrix, bias))
        return linear(inputs, dataclasses.replace(own_matrix, experts=0), own_bias)

    def run_tile(index: jax.Array, results: jax.Array) -> jax.Array:
        # Each tile has a block of its own, so no write begins inside one of a TPU's memory tiles.
        return lax.dynamic_update_slice_in_dim(
            results, multiply(index)[None], index, axis=0, allow_negative_indices=False
        )

    product = jax.eval_shape(multiply, jnp.int32(0))  # [tile, outputs]
    # Any filling will do. With a constant one, XLA may make every layer's array at the start.
    unwritten = jnp.full((most_tiles, *product.shape), tile_ends[-1], product.dtype)
    results: jax.Array = lax.fori_loop(0, tile_ends[-1], run_tile, unwritten)
    results = results.reshape(most_tiles * tile, -1)
    chosen = (matches * places[:, :, None]).sum(axis=0)  # [rows, k] places
    if weights is None:
        return _rows(results, chosen)
    # With the choices along the first axis, their sum adds whole rows of a TPU's registers.
    weighted = _rows(results, chosen.T) * weights.T[:, :, None]  # [k, rows, outputs]
    return jnp.where(is_held.T[:, :, None], weighted, 0).sum(axis=0).astype(results.dtype)


def _entry(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, index, 1, allow_negative_indices=False).squeeze(0)


def _entry_as_bits(array: jax.Array, index: jax.Array) -> jax.Array:
    """To slice bfloat16, XLA on a CPU would first widen every expert. The barrier ties the array
    to the index, so that taking its bits cannot leave the loop and become a copy."""
    array, index = lax.optimization_barrier((array, index))
    return _entry(array.view(jnp.uint16), index).view(jnp.bfloat16)


def _rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
