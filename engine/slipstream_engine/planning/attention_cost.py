"""What attention costs for a step's spans in all layers, with the Pallas kernel or with XLA."""

import functools
from collections.abc import Iterable

from slipstream_engine.kernels.reference_blocking import XlaBlocking
from slipstream_engine.kernels.tpu.blocking import MIN_TILE, Blocking
from slipstream_engine.planning.prices import XLA_LOOP_TURN, XLA_SCATTERED_ROW, Prices
from slipstream_engine.planning.records import ChipWork
from slipstream_engine.sizes import ceil_div, round_up

_FILLING_TURNS = 2  # Each tile's loop fetches this many blocks before it computes the first.
# XLA reads and writes a block to gather it and again to split its heads, then reads it to multiply.
_KEY_PASSES = 5
_SCORE_PASSES = 4  # Scores are written, read for their peak, and read as weights by two sums.
_TOKEN_PASSES = 4  # For the rotation, the write, the queries' tiles and the results.


class PallasAttentionCost:
    """For the buckets that share one blocking."""

    def __init__(self, work: ChipWork, blocking: Blocking, prices: Prices) -> None:
        self._work, self._blocking, self._prices = work, blocking, prices
        self._piece = functools.lru_cache(2**17)(self._piece_seconds)

    def of_tiles(self, tokens: int, bucket: int) -> float:
        """Every tile's queries, keys and values go in and its results come out, padding too."""
        blocking, work = self._blocking, self._work
        width = 2 * (blocking.heads + blocking.kv_heads) * blocking.head_size
        moved = round_up(bucket, blocking.tile) * width * work.activation_bytes
        turns = _FILLING_TURNS * ceil_div(tokens, blocking.tile)
        return work.layers * self._prices.attention(moved, turns=turns)

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        """From each span's first position and length. The kernel cuts a span where a tile ends,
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
        """The kernel fetches only two blocks ahead, so we do not count on one piece's arithmetic
        to hide another's reads."""
        blocking, end, total = self._blocking, first + count, 0.0
        rows = round_up(blocking.group * (1 if count == 1 else blocking.tile), MIN_TILE)
        for window, layers in self._work.windows.items():
            oldest = 0 if window is None else max(first - window, 0)
            pages, blocks = (_touched(oldest, end, x) for x in (blocking.page, blocking.block))
            # Each key takes one product for its score, and one to mix its value in.
            operations = 2 * 2 * rows * blocking.kv_heads * blocks * blocking.block * blocking.lanes
            moved = pages * self._work.page_bytes
            total += layers * self._prices.attention(moved, operations, blocks)
        return total


class XlaAttentionCost:
    """For the buckets that share one blocking."""

    def __init__(self, work: ChipWork, blocking: XlaBlocking, prices: Prices) -> None:
        self._work, self._blocking, self._prices = work, blocking, prices
        # A turn always takes whole blocks and tiles, however little of them is in use.
        self._decode_turn = self._turn(blocking.decode_blocks * blocking.decode_block, 1)
        self._chunk_turn = self._turn(blocking.chunk_block, blocking.tile)

    def of_tiles(self, tokens: int, bucket: int) -> float:
        """What a step pays whatever its spans: the new keys' write, and a last turn half empty."""
        blocking, work = self._blocking, self._work
        width = 2 * (blocking.heads + blocking.kv_heads) * blocking.head_size
        moved = _TOKEN_PASSES * bucket * width * work.activation_bytes
        fixed = XLA_LOOP_TURN + bucket * XLA_SCATTERED_ROW + self._decode_turn / 2
        return work.layers * (fixed + self._prices.attention(moved))

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        """From each span's first position and length."""
        blocking, decode_blocks, chunk_turns = self._blocking, 0, 0
        for first, length in spans:
            if length == 1:
                decode_blocks += self._blocks(first, first + 1, blocking.decode_block)
                continue
            decode_blocks += self._work.layers
            for start in range(first, first + length, blocking.tile):
                end = min(start + blocking.tile, first + length)
                chunk_turns += self._blocks(start, end, blocking.chunk_block)
        decode_turns = decode_blocks / blocking.decode_blocks
        return decode_turns * self._decode_turn + chunk_turns * self._chunk_turn

    def _blocks(self, first: int, end: int, size: int) -> int:
        """How many blocks the queries at a range of positions see, in all layers."""
        return sum(
            layers * (ceil_div(end, size) - (max(first + 1 - window, 0) if window else 0) // size)
            for window, layers in self._work.windows.items()
        )

    def _turn(self, keys: int, queries: int) -> float:
        blocking = self._blocking
        rows = blocking.kv_heads * round_up(queries * blocking.heads // blocking.kv_heads, MIN_TILE)
        moved = _KEY_PASSES * keys // blocking.page * self._work.page_bytes
        moved += _SCORE_PASSES * 4 * keys * queries * blocking.heads
        operations = 2 * 2 * rows * keys * blocking.head_size
        return XLA_LOOP_TURN + self._prices.attention(moved, operations)


def _touched(first: int, end: int, unit: int) -> int:
    """How many pages or blocks hold part of a range of positions."""
    return ceil_div(end, unit) - first // unit
