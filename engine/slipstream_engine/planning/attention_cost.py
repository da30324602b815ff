"""What a step's spans cost in attention layers of one kind, with the Pallas kernel or with XLA."""

import functools
from collections.abc import Iterable
from typing import Protocol

from slipstream_engine.kernels.reference_blocking import XlaBlocking
from slipstream_engine.kernels.tpu.blocking import MIN_TILE, Blocking
from slipstream_engine.planning.prices import XLA_ITERATION, XLA_SCATTERED_ROW, Prices
from slipstream_engine.planning.records import AttentionWork
from slipstream_engine.sizes import ceil_div, round_up

_PREFETCH_ITERATIONS = 2  # Each tile's loop fetches this many blocks before it computes the first.
# XLA reads and writes a block to gather it and again to split its heads, then reads it to multiply.
_KEY_PASSES = 5
_SCORE_PASSES = 4  # Scores are written, read for their peak, and read as weights by two sums.
_TOKEN_PASSES = 4  # For the rotation, the write, the queries' tiles and the results.


class LayersCost(Protocol):
    def of_tiles(self, tokens: int, bucket: int) -> float:
        """The part that does not depend on the spans."""

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        """Takes each span's first position and length."""


def attention_costs(
    work: AttentionWork, prices: Prices, activation_bytes: int
) -> dict[int, LayersCost]:
    """For each bucket."""

    @functools.cache
    def cost(blocking: Blocking | XlaBlocking) -> LayersCost:
        if isinstance(blocking, XlaBlocking):
            return XlaAttentionCost(work, blocking, prices, activation_bytes)
        return PallasAttentionCost(work, blocking, prices, activation_bytes)

    return {tokens: cost(blocking) for tokens, blocking in work.blockings.items()}


class PallasAttentionCost:
    """Prices the Pallas kernel, for the buckets that share one set of block sizes."""

    def __init__(
        self, work: AttentionWork, blocking: Blocking, prices: Prices, activation_bytes: int
    ) -> None:
        self._work, self._blocking, self._prices = work, blocking, prices
        self._activation_bytes = activation_bytes
        self._piece = functools.lru_cache(2**17)(self._piece_seconds)

    def of_tiles(self, tokens: int, bucket: int) -> float:
        """The cost of moving every tile's queries, keys, values and results, padding included."""
        blocking, work = self._blocking, self._work
        width = 2 * (blocking.heads + blocking.kv_heads) * blocking.head_size
        moved = round_up(bucket, blocking.tile) * width * self._activation_bytes
        iterations = _PREFETCH_ITERATIONS * ceil_div(tokens, blocking.tile)
        return work.layers * self._prices.attention(moved, iterations=iterations)

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        """The kernel splits a span at tile boundaries, and each piece reads its own context."""
        total, offset, tile, piece = 0.0, 0, self._blocking.tile, self._piece
        for first, length in _as_tabled(spans, self._work, self._blocking.page):
            if length == 1:
                total += piece(first, 1)
                offset += 1
                continue
            end = first + length
            while first < end:
                count = min(end - first, tile - offset % tile)
                total += piece(first, count)
                first, offset = first + count, offset + count
        return total

    def _piece_seconds(self, first: int, count: int) -> float:
        """Pieces are priced separately: the kernel prefetches only two blocks, so one piece's
        arithmetic may not hide another's reads."""
        blocking, work, end = self._blocking, self._work, first + count
        is_short = 1 < count <= blocking.short_tile
        queries = 1 if count == 1 else blocking.short_tile if is_short else blocking.tile
        rows = round_up(blocking.group * queries, MIN_TILE)
        oldest = 0 if work.window is None else max(first - work.window, 0)
        pages, blocks = (_touched(oldest, end, x) for x in (blocking.page, blocking.block))
        # Each key takes one product for its score, and one to mix its value in.
        operations = 2 * 2 * rows * blocking.kv_heads * blocks * blocking.block * blocking.lanes
        moved = pages * work.page_bytes
        # Moving a short span's queries to its own tile and back counts as one more iteration.
        return work.layers * self._prices.attention(moved, operations, blocks + is_short)


class XlaAttentionCost:
    """Prices XLA's attention, for the buckets that share one set of block sizes."""

    def __init__(
        self, work: AttentionWork, blocking: XlaBlocking, prices: Prices, activation_bytes: int
    ) -> None:
        self._work, self._blocking, self._prices = work, blocking, prices
        self._activation_bytes = activation_bytes
        # An iteration always processes whole blocks and tiles, however little of them is used.
        self._decode_iteration = self._iteration(blocking.decode_blocks * blocking.decode_block, 1)
        self._chunk_iteration = self._iteration(blocking.chunk_block, blocking.tile)

    def of_tiles(self, tokens: int, bucket: int) -> float:
        """A step's fixed cost: writing the new keys, and a last iteration that is half empty."""
        blocking, work = self._blocking, self._work
        width = 2 * (blocking.heads + blocking.kv_heads) * blocking.head_size
        moved = _TOKEN_PASSES * bucket * width * self._activation_bytes
        fixed = XLA_ITERATION + bucket * XLA_SCATTERED_ROW + self._decode_iteration / 2
        return work.layers * (fixed + self._prices.attention(moved))

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        blocking, decode_blocks, chunk_iterations = self._blocking, 0, 0
        for first, length in _as_tabled(spans, self._work, self._blocking.page):
            if length == 1:
                decode_blocks += self._blocks(first, first + 1, blocking.decode_block)
                continue
            decode_blocks += self._work.layers
            for start in range(first, first + length, blocking.tile):
                end = min(start + blocking.tile, first + length)
                chunk_iterations += self._blocks(start, end, blocking.chunk_block)
        decode_iterations = decode_blocks / blocking.decode_blocks
        return decode_iterations * self._decode_iteration + chunk_iterations * self._chunk_iteration

    def _blocks(self, first: int, end: int, size: int) -> int:
        """How many blocks the queries at a range of positions see, in all layers."""
        work = self._work
        return work.layers * _touched(max(first + 1 - (work.window or end), 0), end, size)

    def _iteration(self, keys: int, queries: int) -> float:
        blocking = self._blocking
        rows = blocking.kv_heads * round_up(queries * blocking.heads // blocking.kv_heads, MIN_TILE)
        moved = _KEY_PASSES * keys // blocking.page * self._work.page_bytes
        moved += _SCORE_PASSES * 4 * keys * queries * blocking.heads
        operations = 2 * 2 * rows * keys * blocking.head_size
        return XLA_ITERATION + self._prices.attention(moved, operations)


def _as_tabled(
    spans: Iterable[tuple[int, int]], work: AttentionWork, page: int
) -> Iterable[tuple[int, int]]:
    """The spans at the positions that the kernel is given, by which its blocks are aligned."""
    if not (work.has_window_table and (window := work.window)):
        return spans
    return ((first - max(first - window, 0) // page * page, length) for first, length in spans)


def _touched(first: int, end: int, unit: int) -> int:
    """How many pages or blocks hold part of a range of positions."""
    return ceil_div(end, unit) - first // unit
