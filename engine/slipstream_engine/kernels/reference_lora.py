"""LoRA's term of a matmul, in plain XLA.

Neighbouring slots form a block whose ranks together fill a TPU's lanes, since one adapter alone
would take the matrix unit as long. A loop visits each tile of rows once for each block that it
uses. The loop's length is data, so a step with no adapter reads no factor. A span's rows lie
together, so no row is gathered.
"""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from slipstream_engine.kernels.interface import Lora
from slipstream_engine.kernels.reference_attention import multiply
from slipstream_engine.kernels.reference_blocking import lora_tiling


def add_lora(product: jax.Array, x: jax.Array, lora: Lora) -> jax.Array:
    """Adds to product [rows, outputs] the term of x [rows, inputs]. The factors must be finite."""
    row_slots, start, slots, rank = lora.row_slots, lora.first_slot, lora.slots, lora.b.shape[1]
    assert row_slots is not None and start is not None
    rows = len(x)
    tile, block = lora_tiling(rows, slots, rank)
    blocks, edges = -(-slots // block), list(itertools.accumulate(lora.widths, initial=0))

    # A pair is a tile and a block. These arrays are the same for every matrix, so XLA shares them.
    row_pairs = jnp.where(row_slots < 0, -1, jnp.arange(rows) // tile * blocks + row_slots // block)
    pairs = jnp.arange(-(-rows // tile) * blocks)
    used_so_far = jnp.cumsum((row_pairs == pairs[:, None]).any(axis=1))
    used_pairs = (used_so_far <= pairs[:, None]).sum(axis=1)

    def add_pair(index: jax.Array, product: jax.Array) -> jax.Array:
        pair = _slice(used_pairs, index, 1)[0]
        # A last tile or block that is not whole overlaps the one before it.
        first_row = jnp.minimum(pair // blocks * tile, rows - tile)
        first_slot = jnp.minimum(pair % blocks * block, slots - block)
        own_x, old, own_slots, own_pairs = (
            _slice(array, first_row, tile) for array in (x, product, row_slots, row_pairs)
        )
        a, b = (_slice(both, start + first_slot, block).view(x.dtype) for both in (lora.a, lora.b))
        is_own = own_slots[:, None] == first_slot + jnp.arange(block * rank) // rank
        terms = []
        # Only whole rows of a factor are sliced and merged, so nothing moves between lanes.
        for part, (first, end) in enumerate(itertools.pairwise(edges)):
            own_a = a[:, part * rank : (part + 1) * rank].reshape(block * rank, -1)
            shrunk = jnp.where(is_own, multiply("ri,qi->rq", own_x, own_a), 0).astype(x.dtype)
            terms.append(multiply("rq,qo->ro", shrunk, b[..., first:end].reshape(block * rank, -1)))
        new = jnp.where(own_pairs[:, None] == pair, old + jnp.hstack(terms), old).astype(old.dtype)
        return lax.dynamic_update_slice_in_dim(
            product, new, first_row, axis=0, allow_negative_indices=False
        )

    # Many adapters leave the MLP alone.
    count = jnp.where(_slice(lora.ranks, start, slots).any(), used_so_far[-1], 0)
    adapted: jax.Array = lax.fori_loop(0, count, add_pair, product)
    return adapted


def _slice(array: jax.Array, first: jax.Array, count: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, first, count, allow_negative_indices=False)
