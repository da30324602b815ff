"""What attention costs for a step's spans in all layers, with the Pallas kernel or with XLA."""

import functools
from collections.abc import Iterable

from slipstream_engine.kernels.reference_blocking import XlaBlocking
from slipstream_engine.kernels.tpu.blocking import MIN_TILE, Blocking
from slipstream_engine.planning.prices import XLA_ITERATION, XLA_SCATTERED_ROW, Prices
from slipstream_engine.planning.records import ChipWork
from slipstream_engine.sizes import ceil_div, round_up

_PREFETCH_ITERATIONS = 2  # Each tile's loop fetches this many blocks before it computes the first.
# XLA reads and writes a block to gather it and again to split its heads, then reads it to multiply.
_KEY_PASSES = 5
_SCORE_PASSES = 4  # Scores are written, read for their peak, and read as weights by two sums.
_TOKEN_PASSES = 4  # For the rotation, the write, the queries' tiles and the results.


class PallasAttentionCost:
    """Prices the Pallas kernel, for the buckets that share one set of block sizes."""

    def __init__(self, work: ChipWork, blocking: Blocking, prices: Prices) -> None:
        self._work, self._blocking, self._prices = work, blocking, prices
        self._piece = functools.lru_cache(2**17)(self._piece_seconds)

    def of_tiles(self, tokens: int, bucket: int) -> float:
        """The cost of moving every tile's queries, keys, values and results, padding included."""
        blocking, work = self._blocking, self._work
        width = 2 * (blocking.heads + blocking.kv_heads) * blocking.head_size
        moved = round_up(bucket, blocking.tile) * width * work.activation_bytes
        iterations = _PREFETCH_ITERATIONS * ceil_div(tokens, blocking.tile)
        return work.layers * self._prices.attention(moved, iterations=iterations)

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        """Takes each span's first position and length. The kernel splits a span at tile boundaries,
        and each piece reads its own context."""
        total, offset, tile, piece = 0.0, 0, self._blocking.tile, self._piece
        for first, length in spans:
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
        blocking, end, total = self._blocking, first + count, 0.0
        is_short = 1 < count <= blocking.short_tile
        queries = 1 if count == 1 else blocking.short_tile if is_short else blocking.tile
        rows = round_up(blocking.group * queries, MIN_TILE)
        for window, layers in self._work.windows.items():
            oldest = 0 if window is None else max(first - window, 0)
            pages, blocks = (_touched(oldest, end, x) for x in (blocking.page, blocking.block))
            # Each key takes one product for its score, and one to mix its value in.
            operations = 2 * 2 * rows * blocking.kv_heads * blocks * blocking.block * blocking.lanes
            moved = pages * self._work.page_bytes
            # Moving a short span's queries to its own tile and back counts as one more iteration.
            total += layers * self._prices.attention(moved, operations, blocks + is_short)
        return total


class XlaAttentionCost:
    """Prices XLA's attention, for the buckets that share one set of block sizes."""

    def __init__(self, work: ChipWork, blocking: XlaBlocking, prices: Prices) -> None:
        self._work, self._blocking, self._prices = work, blocking, prices
        # An iteration always processes whole blocks and tiles, however little of them is used.
        self._decode_iteration = self._iteration(blocking.decode_blocks * blocking.decode_block, 1)
        self._chunk_iteration = self._iteration(blocking.chunk_block, blocking.tile)

    def of_tiles(self, tokens: int, bucket: int) -> float:
        """A step's fixed cost: writing the new keys, and a last iteration that is half empty."""
        blocking, work = self._blocking, self._work
        width = 2 * (blocking.heads + blocking.kv_heads) * blocking.head_size
        moved = _TOKEN_PASSES * bucket * width * work.activation_bytes
        fixed = XLA_ITERATION + bucket * XLA_SCATTERED_ROW + self._decode_iteration / 2
        return work.layers * (fixed + self._prices.attention(moved))

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        """Takes each span's first position and length."""
        blocking, decode_blocks, chunk_iterations = self._blocking, 0, 0
        for first, length in spans:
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
        return sum(
            layers * (ceil_div(end, size) - (max(first + 1 - window, 0) if window else 0) // size)
            for window, layers in self._work.windows.items()
        )

    def _iteration(self, keys: int, queries: int) -> float:
        blocking = self._blocking
        rows = blocking.kv_heads * round_up(queries * blocking.heads // blocking.kv_heads, MIN_TILE)
        moved = _KEY_PASSES * keys // blocking.page * self._work.page_bytes
        moved += _SCORE_PASSES * 4 * keys * queries * blocking.heads
        operations = 2 * 2 * rows * keys * blocking.head_size
        return XLA_ITERATION + self._prices.attention(moved, operations)


def _touched(first: int, end: int, unit: int) -> int:
    """How many pages or blocks hold part of a range of positions."""
    return ceil_div(end, unit) - first // unit
