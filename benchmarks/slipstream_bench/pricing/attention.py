"""What the Pallas attention kernel costs for a step's spans. It follows kernels/tpu."""

import collections
import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from slipstream_bench.pricing.rules import Rules, Work
from slipstream_engine.contract import Span
from slipstream_engine.kernels.tpu.blocking import MIN_TILE, choose_blocking
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.planning.hlo import Array
from slipstream_engine.sizes import ceil_div, round_up

_SCHEDULE_OPERANDS = 4
# For each score: scale, compare, mask, maximum, subtract, exponential, sum and narrow.
_SOFTMAX_OPERATIONS = 8
_OPERATIONS_PER_EXTRA = 3  # A cap, a window or an int8 cache adds at most this many.
_REGISTER_ROWS = 8  # Of float32.


class AttentionPrices:
    """For one bucket, from the operands of its kernel. Seconds are at the assumed efficiencies."""

    def __init__(self, config: ModelConfig, operands: Sequence[Array], rules: Rules) -> None:
        qkv, cos, sin, table, entries, *scales = operands[_SCHEDULE_OPERANDS:]
        self._rules, self._int8, self._capped = rules, bool(scales), bool(config.score_cap)
        self._layers = collections.Counter(layer.window for layer in config.attention)
        same_width = np.dtype(np.int8 if scales else np.int16)
        self._blocking = blocking = choose_blocking(
            qkv.shape, config.head_size, SimpleNamespace(shape=entries.shape, dtype=same_width)
        )
        self._page_bytes = sum(x.stored_bytes for x in (entries, *scales)) // entries.shape[0]
        self._table_row_bytes = table.stored_bytes // table.shape[0]
        # Every tile of the bucket goes in and out, even one that holds only padding.
        result = qkv.stored_bytes * blocking.heads * blocking.head_size // qkv.shape[1]
        inputs = sum(x.stored_bytes for x in (*operands[:_SCHEDULE_OPERANDS], qkv, cos, sin))
        self._tiles = config.layers * rules.unestimated(Work(inputs + result)).assumed
        self._piece = functools.lru_cache(2**16)(self._price_piece)

    def seconds(self, spans: Sequence[Span]) -> float:
        """In all layers. A span is cut where tiles end, and each piece reads its own context."""
        total, offset, tile, piece = self._tiles, 0, self._blocking.tile, self._piece
        for _, first, tokens, _ in spans:
            if len(tokens) == 1:
                total += piece(first, 1)
                offset += 1
                continue
            end = first + len(tokens)
            while first < end:
                count = min(end - first, tile - offset % tile)
                total += piece(first, count)
                first, offset = first + count, offset + count
        return total

    def _price_piece(self, first: int, count: int) -> float:
        """The kernel fetches only two blocks ahead, so one piece's arithmetic is not counted on to
        hide another's bytes."""
        return sum(
            layers * self._rules.unestimated(self._work(first, first + count, window)).assumed
            for window, layers in self._layers.items()
        )

    def _work(self, first: int, end: int, window: int | None) -> Work:
        b = self._blocking
        oldest = 0 if window is None else max(first - window, 0)
        pages = _touched(oldest, first, b.page) + _touched(first, end, b.page)  # Read, and written.
        keys = b.kv_heads * b.block * _touched(oldest, end, b.block)
        rows = b.group if end - first == 1 else b.group * b.tile
        extras = self._capped + self._int8 + (window is not None)
        per_score = _SOFTMAX_OPERATIONS + _OPERATIONS_PER_EXTRA * extras
        # Values are masked. In an int8 cache, keys and values are widened instead.
        per_key = round_up(rows, _REGISTER_ROWS) * per_score + b.lanes * (1 + self._int8)
        return Work(
            hbm_bytes=pages * self._page_bytes + self._table_row_bytes,
            bf16_operations=2
            * 2
            * round_up(rows, MIN_TILE)
            * keys
            * b.lanes,  # Scores, and mixing.
            elementwise=keys * per_key,
        )


def _touched(first: int, end: int, unit: int) -> int:
    """How many pages or blocks hold part of a range of positions."""
    return ceil_div(end, unit) - first // unit
