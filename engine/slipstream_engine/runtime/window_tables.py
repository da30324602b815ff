"""The page tables of the windowed groups, which are only as wide as a window and a step.

The kernels index a table by position. So these groups count positions from a little before each
span's window. RoPE is unaffected, since its angles are a separate input.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.contract import Limits, Span
from slipstream_engine.kernels.interface import Spans
from slipstream_engine.sizes import ceil_div

# The C++ kernel sums keys in blocks of so many. Positions are shifted by whole blocks, so that a
# result does not depend on where its span began.
_CPU_BLOCK = 64


def shapes(limits: Limits, spans: int, tokens: int) -> dict[str, tuple[int, ...]]:
    if not limits.windows:
        return {}
    width = limits.window_span(tokens) + _shift_unit(limits) - 1
    width = min(width, ceil_div(limits.max_model_len, limits.page_size))
    return {"window_positions": (tokens,), "window_tables": (limits.windows.groups, spans, width)}


def pack(
    fields: Mapping[str, NDArray[np.int32]],  # With "positions" filled in, and these still zeros.
    spans: Sequence[Span],
    lengths: NDArray[np.int32],  # [live spans]
    limits: Limits,
) -> None:
    tables, total = fields["window_tables"], lengths.sum()
    first = np.array([limits.first_window_page(span.start) for span in spans])  # [live spans]
    gaps = first % _shift_unit(limits)
    shifts = np.repeat((first - gaps) * limits.page_size, lengths)
    fields["window_positions"][:total] = fields["positions"][:total] - shifts
    ends = gaps + [len(span.window_pages) // len(tables) for span in spans]
    columns = np.arange(tables.shape[2])
    held = (columns >= gaps[:, None]) & (columns < ends[:, None])  # [live spans, width]
    pages = np.array([page for span in spans for page in span.window_pages], np.int32)
    pages = ~pages if limits.pools.window_pages else pages
    tables[:, : len(spans)][:, held] = pages.reshape(-1, len(tables)).T


def unpack(fields: Mapping[str, jax.Array], full: Spans) -> list[Spans]:
    return [
        full._replace(positions=fields["window_positions"], page_table=table)
        for table in fields.get("window_tables", ())
    ]


def _shift_unit(limits: Limits) -> int:
    """In pages."""
    return math.lcm(_CPU_BLOCK, limits.page_size) // limits.page_size
