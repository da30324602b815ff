"""A step's page table, in a form whose size does not grow with the longest context allowed.

The kernels read a whole table, [spans, pages of the longest context], which is mostly zeros. So the
host sends each span's pages in lines of 32, laid end to end, and the device spreads them out. A
step that has too many for those lines sends a whole table beside them, and has far more keys to
read than that. For 256 sequences of up to 131,072 tokens on a TPU, a step sends 65 KiB in place of
1 MiB.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.contract import Limits
from slipstream_engine.sizes import ceil_div

_LINE = 32
# Lines in addition to one per span. On a TPU they cover a million tokens, more than most caches.
_SPARE_LINES = 256


def whole_shape(limits: Limits) -> tuple[int, int]:
    return limits.max_sequences, ceil_div(limits.max_model_len, limits.page_size)


def shapes(limits: Limits, spans: int) -> dict[str, tuple[int, ...]]:
    """The table's fields among the inputs of `forward`. A small table is sent uncompressed."""
    lines, width = spans + _SPARE_LINES, whole_shape(limits)[1]
    if spans * width <= lines * _LINE:
        return {"page_table": (spans, width)}
    return {"line_starts": (spans + 1,), "lines": (lines, _LINE)}


def pack(
    fields: Mapping[str, NDArray[np.int32]],  # All zeros on entry.
    pages: NDArray[np.int32],  # The pages of all spans, concatenated.
    counts: NDArray[np.int32],  # [live spans]
    limits: Limits,
) -> NDArray[np.int32] | None:
    """Fills in the fields, or else returns the whole table that must be sent beside them."""
    if "page_table" in fields:
        _fill(fields["page_table"], pages, counts)
        return None
    ends = np.cumsum(-(-counts // _LINE))
    if ends[-1] > len(fields["lines"]):
        whole = np.zeros(whole_shape(limits), np.int32)
        _fill(whole, pages, counts)
        return whole
    starts = fields["line_starts"]
    starts[1:] = ends[-1]
    starts[1 : len(ends) + 1] = ends
    gaps = starts[: len(ends)] * _LINE - (np.cumsum(counts) - counts)
    fields["lines"].reshape(-1)[np.arange(len(pages)) + np.repeat(gaps, counts)] = pages
    return None


def unpack(fields: Mapping[str, jax.Array], whole: jax.Array) -> jax.Array:
    """[spans, pages of the longest context]. Of the lines and `whole`, one is all zeros."""
    if "page_table" in fields:
        return fields["page_table"]
    starts, width = fields["line_starts"], whole.shape[1]
    line = starts[:-1, None] + jnp.arange(ceil_div(width, _LINE))  # [spans, lines of a context]
    found = fields["lines"].at[line].get(mode="clip")
    own = jnp.where((line < starts[1:, None])[:, :, None], found, 0)
    return own.reshape(len(line), -1)[:, :width] + whole[: len(line)]


def _fill(table: NDArray[np.int32], pages: NDArray[np.int32], counts: NDArray[np.int32]) -> None:
    corner = table[: len(counts), : counts.max()]
    corner[np.arange(corner.shape[1]) < counts[:, None]] = pages
