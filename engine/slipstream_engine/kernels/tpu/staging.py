"""Stages a tile in vector memory: splits the QKV projection into heads, and moves those into the
cache's blocks and the result.

XLA would spend a dozen operations a layer on this. Staged values are float32, because only 32-bit
rows can be loaded from any offset, and a token's row in a tile is not its row in a page.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.kernels.interface import Rotation
from slipstream_engine.kernels.reference_attention import quantize_heads, rotate
from slipstream_engine.kernels.tpu.blocking import LANES, Blocking
from slipstream_engine.kernels.tpu.page_stream import Item, Ref, Scalar


class Staged(NamedTuple):
    # A token's result replaces its queries, once it has seen its last block.
    heads: Ref  # [kv_heads, group, tile, lanes]
    entries: Ref  # [kv_heads, columns, strip + tile + strip, LANES], with margins for the shift
    scales: Ref  # [2, kv_heads, 1, LANES], a token to a lane
    short_heads: Ref  # [kv_heads, group, short tile, lanes] of one short span, or None


def staged_types(blocking: Blocking) -> Staged:
    kv_heads, rows = blocking.kv_heads, blocking.tile + 2 * blocking.strip
    short = (kv_heads, blocking.group, blocking.short_tile, blocking.lanes)
    return Staged(
        pltpu.VMEM((kv_heads, blocking.group, blocking.tile, blocking.lanes), jnp.float32),
        pltpu.VMEM((kv_heads, 2 * blocking.padded_head // LANES, rows, LANES), jnp.float32),
        pltpu.VMEM((2, kv_heads, 1, LANES), jnp.float32),
        pltpu.VMEM(short, jnp.float32) if blocking.short_tile else None,
    )


@dataclass(frozen=True)
class Staging:
    blocking: Blocking
    staged: Staged
    blocks: Any  # The page stream's ring.

    def load(self, qkv: Ref, rotation: Rotation) -> None:
        """From [tile, (heads + 2 * kv_heads) * head_size]."""
        b, staged = self.blocking, self.staged
        rotation = Rotation(rotation.cos[...], rotation.sin[...])
        heads = b.kv_heads * b.group
        # One load and one store for each array, since the interpreter is slow at both.
        found = jnp.split(qkv[...].astype(jnp.float32), heads + 2 * b.kv_heads, axis=1)
        rotated = [rotate(head, rotation) for head in found[: heads + b.kv_heads]]
        queries = [_widened(head, b.lanes) for head in rotated[:heads]]
        staged.heads[...] = jnp.stack(queries).reshape(staged.heads.shape)

        sides = [jnp.stack(rotated[heads:]), jnp.stack(found[heads + b.kv_heads :])]
        if self.blocks.scales is not None:
            # Rounded first as the reference does, so that both choose the same steps.
            levels, scales = zip(*(quantize_heads(x.astype(qkv.dtype)) for x in sides), strict=True)
            sides = list(levels)
            staged.scales[...] = jnp.stack([_along_lanes(column) for column in scales])
        entries = jnp.concatenate([_widened(side, b.padded_head) for side in sides], axis=-1)
        columns = jnp.split(entries, staged.entries.shape[1], axis=-1)
        staged.entries[:, :, pl.ds(b.strip, b.tile)] = jnp.stack(columns, axis=1)

    def merge_strip(self, item: Item, buffer: Scalar, strip: Scalar) -> None:
        """Puts the item's own tokens into one strip of its block, after the older ones."""
        b, start = self.blocking, strip * self.blocking.strip
        rows = pl.ds(b.strip + item.token + start - item.first, b.strip)
        columns = self.staged.entries[:, :, rows]  # [kv_heads, columns, strip, LANES]
        fresh = jnp.concatenate([columns[:, i] for i in range(columns.shape[1])], axis=-1)
        within = strip - item.block * (b.block // b.strip)
        old = self.blocks.entries[buffer, within]  # [kv_heads, strip, 2 * padded head]
        position = start + lax.broadcasted_iota(jnp.int32, old.shape, 1)
        merged = jnp.where(position >= item.first, fresh, old.astype(jnp.float32))
        self.blocks.entries[buffer, within] = merged.astype(old.dtype)

    def merge_scales(self, item: Item, buffer: Scalar) -> None:
        """Rolls the scales so that a token's lane is its position modulo 128, to fit any page."""
        b = self.blocking
        rolled = pltpu.roll(self.staged.scales[...], (item.first + LANES - item.token) % LANES, 3)
        fresh = jnp.concatenate([rolled] * (b.page // LANES), axis=-1)
        old = self.blocks.scales[buffer]  # [pages, 2, kv_heads, 1, page]
        page, lane = (lax.broadcasted_iota(jnp.int32, old.shape, axis) for axis in (0, 4))
        position = item.block * b.block + page * b.page + lane
        self.blocks.scales[buffer] = jnp.where(position >= item.first, fresh, old)

    def store(self, out: Ref) -> None:
        """To [tile, heads * head_size]."""
        b = self.blocking
        results = self.staged.heads[...].reshape(-1, b.tile, b.lanes)
        first = b.lanes - b.padded_head  # Where a key shares the lanes, its value comes second.
        heads = [results[head, :, first : first + b.head_size] for head in range(len(results))]
        out[...] = jnp.concatenate(heads, axis=1).astype(out.dtype)


def _widened(x: jax.Array, width: int) -> jax.Array:
    missing = width - x.shape[-1]
    return jnp.concatenate([x, jnp.zeros((*x.shape[:-1], missing), x.dtype)], -1) if missing else x


def _along_lanes(column: jax.Array) -> jax.Array:
    """[kv_heads, tile, 1] as [kv_heads, 1, LANES], by way of a diagonal."""
    shape = (*column.shape[:2], LANES)
    row, lane = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (1, 2))
    return jnp.where(row == lane, column, 0).sum(axis=1, keepdims=True)
