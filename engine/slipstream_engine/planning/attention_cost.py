"""What the Pallas attention kernel costs for a step's spans, in all layers."""

import functools
from collections.abc import Iterable

from slipstream_engine.kernels.tpu.blocking import MIN_TILE, Blocking
from slipstream_engine.planning.prices import Prices
from slipstream_engine.planning.records import ChipWork
from slipstream_engine.sizes import ceil_div, round_up

_FILLING_TURNS = 2  # Each tile's loop fetches this many blocks before it computes the first.


class AttentionCost:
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


def _touched(first: int, end: int, unit: int) -> int:
    """How many pages or blocks hold part of a range of positions."""
    return ceil_div(end, unit) - first // unit
