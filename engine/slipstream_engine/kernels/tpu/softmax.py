"""The attention kernel's arithmetic: an online softmax over the blocks of a span's context."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.kernels.interface import Scoring
from slipstream_engine.kernels.reference_attention import multiply
from slipstream_engine.kernels.tpu.blocking import Blocking
from slipstream_engine.kernels.tpu.page_stream import Item, Ref, Scalar, for_each


class Sums(NamedTuple):
    """The online softmax's state for the current span. A row is one head of one token."""

    peak: Ref  # [kv_heads, group * tile, 1]
    total: Ref  # [kv_heads, group * tile, 1]
    output: Ref  # [kv_heads, group * tile, lanes]


def sums_types(blocking: Blocking) -> Sums:
    rows = (blocking.kv_heads, blocking.group * blocking.tile)
    return Sums(*(pltpu.VMEM((*rows, last), jnp.float32) for last in (1, 1, blocking.lanes)))


@dataclass(frozen=True, kw_only=True)
class Softmax:
    blocking: Blocking
    scoring: Scoring
    dtype: np.dtype[Any]  # Of the products' operands.
    sinks: Ref  # [kv_heads, group, 1, 1], or None
    heads: Ref  # The staged queries, [kv_heads, group, tile, lanes], and then their results.
    short_heads: Ref  # The same for one short span, [kv_heads, group, short tile, lanes].
    blocks: Any  # The page stream's ring.
    sums: Sums

    def add_block(self, item: Item, buffer: Scalar) -> None:
        def chunk() -> None:
            one_head = functools.partial(self._chunk, item, buffer)
            for_each(0, self.blocking.kv_heads, one_head, unroll=self.blocking.unroll)

        def short_or_chunk() -> None:
            lax.cond(length <= self.blocking.short_tile, lambda: self._short(item, buffer), chunk)

        length = item.end - item.first
        several = short_or_chunk if self.blocking.short_tile else chunk
        lax.cond(length == 1, lambda: self._decode(item, buffer), several)

    def _decode(self, item: Item, buffer: Scalar) -> None:
        """All KV heads at once, so that the latencies of their short products overlap."""
        b, token = self.blocking, pl.ds(item.token, 1)
        rows = self.heads[:, :, token]  # [kv_heads, group, 1, lanes]
        queries = jnp.concatenate([rows[:, head] for head in range(b.group)], axis=1)
        state = self._add(item, buffer, pl.ds(0, b.kv_heads), queries, item.first)

        @pl.when(self._is_last(item))
        def _() -> None:
            result = self._result(state)
            rows = [result[:, head : head + 1] for head in range(b.group)]
            self.heads[:, :, token] = jnp.stack(rows, axis=1)

    def _short(self, item: Item, buffer: Scalar) -> None:
        """A span that verifies a draft: all KV heads at once, as in a decode, on a tile of its own.
        The rows past its end hold stale values, and their results are dropped."""
        b, length = self.blocking, item.end - item.first

        # Tokens move one at a time, since a head that is wider than the lanes has no other way to
        # be loaded from any offset.
        def gather(index: Scalar) -> None:
            token = pl.ds(item.token + index, 1)
            self.short_heads[:, :, pl.ds(index, 1)] = self.heads[:, :, token]

        def scatter(index: Scalar) -> None:
            token = pl.ds(item.token + index, 1)
            self.heads[:, :, token] = self.short_heads[:, :, pl.ds(index, 1)]

        pl.when(self._is_first(item))(lambda: for_each(0, length, gather))
        position = item.first + _iota(b.group * b.short_tile, 1) % b.short_tile  # [1, rows, 1]
        queries = self.short_heads[...].reshape(b.kv_heads, -1, b.lanes)
        state = self._add(item, buffer, pl.ds(0, b.kv_heads), queries, position)

        @pl.when(self._is_last(item))
        def _() -> None:
            self.short_heads[...] = self._result(state).reshape(self.short_heads.shape)
            for_each(0, length, scatter)

    def _chunk(self, item: Item, buffer: Scalar, kv_head: Scalar) -> None:
        """The whole tile. Tokens of other spans are computed too, and dropped at the end."""
        b = self.blocking
        position = item.first - item.token + _iota(b.group * b.tile, 1) % b.tile  # [1, rows, 1]
        queries = self.heads[kv_head].reshape(1, -1, b.lanes)
        state = self._add(item, buffer, pl.ds(kv_head, 1), queries, position)

        @pl.when(self._is_last(item))
        def _() -> None:
            ours = (position >= item.first) & (position < item.end)
            others = self.heads[kv_head].reshape(queries.shape)
            merged = jnp.where(ours, self._result(state), others)
            self.heads[kv_head] = merged.reshape(b.group, b.tile, b.lanes)

    def _add(
        self,
        item: Item,
        buffer: Scalar,
        heads: Any,  # A slice of the KV heads.
        queries: jax.Array,  # [heads, rows, lanes]
        position: jax.Array,  # Of each row, or one for all rows.
    ) -> tuple[Any, Any]:
        """Adds a block to the online softmax, and returns the index of the state that it used."""
        sums, state = self.sums, (heads, pl.ds(0, queries.shape[1]))

        @pl.when(self._is_first(item))
        def _() -> None:
            peak_and_total: tuple[Any, float] = (float(np.finfo(np.float32).min), 0.0)
            if self.sinks is not None:
                peak_and_total = (self._sinks(heads, queries.shape[1]), 1.0)
            for ref, value in zip(sums, (*peak_and_total, 0.0), strict=True):
                ref[state] = jnp.full((*queries.shape[:2], ref.shape[2]), value, jnp.float32)

        scores = self._scores(item, buffer, heads, queries.astype(self.dtype), position)
        old_peak = sums.peak[state]
        peak = jnp.maximum(old_peak, scores.max(axis=2, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        sums.peak[state] = peak
        sums.total[state] = sums.total[state] * decay + weights.sum(axis=2, keepdims=True)
        sums.output[state] = sums.output[state] * decay + self._mix(item, buffer, heads, weights)
        return state

    def _sinks(self, heads: Any, rows: int) -> jax.Array:
        """[heads, rows, 1], where each query head has an equal run of the rows."""
        sinks, group = self.sinks[heads], self.blocking.group
        run = (heads.size, rows // group, 1)
        return jnp.concatenate([jnp.broadcast_to(sinks[:, i], run) for i in range(group)], axis=1)

    def _is_first(self, item: Item) -> Scalar:
        return item.block * self.blocking.block <= item.oldest

    def _is_last(self, item: Item) -> Scalar:
        return (item.block + 1) * self.blocking.block >= item.end

    def _result(self, state: tuple[Any, Any]) -> jax.Array:
        result: jax.Array = self.sums.output[state] * (1 / self.sums.total[state])
        return result

    def _scores(
        self, item: Item, buffer: Scalar, heads: Any, queries: jax.Array, position: jax.Array
    ) -> jax.Array:
        """[heads, rows, block], with -inf for the keys that a row may not see."""
        scale = self.blocking.head_size**-0.5
        if self.blocks.scales is not None:
            scale *= self._scales(buffer, heads, 0)
        scores = multiply("hrd,hkd->hrk", queries, self._entries(buffer, heads, 0)) * scale
        if cap := self.scoring.soft_cap:
            scores = cap * jnp.tanh(scores * (1 / cap))
        key = self._key_positions(item, 2)
        seen = key <= position
        if window := self.scoring.window:
            seen &= key + window > position
        return jnp.where(seen, scores, -jnp.inf)

    def _mix(self, item: Item, buffer: Scalar, heads: Any, weights: jax.Array) -> jax.Array:
        """[heads, rows, lanes]. Where nothing was fetched or written the buffer may hold NaN,
        which a weight of zero would not hide."""
        values, scaled = self._entries(buffer, heads, 1), self.blocks.scales is not None
        key = self._key_positions(item, 2 if scaled else 1)
        present = (key >= item.oldest) & (key < item.end)
        if scaled:
            weights *= jnp.where(present, self._scales(buffer, heads, 1), 0)
        else:
            values = jnp.where(present, values, 0)
        return multiply("hrk,hkd->hrd", weights.astype(self.dtype), values)

    def _key_positions(self, item: Item, axis: int) -> jax.Array:
        positions: jax.Array = item.block * self.blocking.block + _iota(self.blocking.block, axis)
        return positions

    def _entries(self, buffer: Scalar, heads: Any, side: int) -> jax.Array:
        """The keys (side 0) or the values (side 1), [heads, block, lanes]. With heads of 64 both
        are the whole entry: a query is zero against the value, and half the result is dropped."""
        b = self.blocking
        lanes = pl.ds(side * (2 * b.padded_head - b.lanes), b.lanes)
        strips = self.blocks.entries[buffer, :, heads, :, lanes]  # [strips, heads, strip, lanes]
        found = jnp.stack([strips[:, head] for head in range(heads.size)])
        return found.reshape(heads.size, b.block, b.lanes).astype(self.dtype)

    def _scales(self, buffer: Scalar, heads: Any, side: int) -> Any:
        """[heads, 1, block]"""
        pages = self.blocks.scales[buffer, :, side, heads]  # [pages, heads, 1, page]
        return jnp.concatenate([pages[page] for page in range(len(pages))], axis=-1)


def _iota(size: int, axis: int) -> jax.Array:
    """0, 1, 2... along one of three axes."""
    return lax.broadcasted_iota(jnp.int32, tuple(size if i == axis else 1 for i in range(3)), axis)
