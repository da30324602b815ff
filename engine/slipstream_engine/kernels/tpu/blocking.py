"""How the attention kernel cuts up a step: tokens into tiles, and each context into blocks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slipstream_engine.sizes import round_up

LANES = 128
MIN_TILE = 16  # The rows of one register of bfloat16.

# A block should take longer to fetch than the fixed cost of a turn of the loop, about 0.5 us.
_BLOCK_BYTES = 512 * 2**10
_MAX_BLOCK_KEYS = 1024
# The compiler unrolls every array operation, so these bound code size as well as vector memory.
_MAX_SCORES = 256 * 2**10
_MAX_TILE_ELEMENTS = 256 * 2**10


def strip_tokens(dtype: np.dtype[Any]) -> int:
    """The tokens in one register's rows. Narrow types pack several into each 32-bit word, so a
    copy cannot address one token: the cache is read and written in whole strips."""
    return 32 // dtype.itemsize


def padded_head(head_size: int) -> int:
    """A key and a value lie side by side, so heads of 64 fill the lanes with no padding."""
    return LANES // 2 if head_size <= LANES // 2 else round_up(head_size, LANES)


@dataclass(frozen=True, kw_only=True)
class Blocking:
    kv_heads: int
    group: int  # Query heads for each KV head.
    head_size: int
    tile: int  # Tokens of the step in one turn of the grid.
    strip: int  # Tokens in a strip,
    page: int  # in a page,
    block: int  # and in the keys that are fetched and multiplied together.

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def padded_head(self) -> int:
        return padded_head(self.head_size)

    @property
    def lanes(self) -> int:
        """The width at which a head is multiplied."""
        return max(LANES, self.padded_head)


def choose_blocking(qkv_shape: tuple[int, ...], head_size: int, entries: Any) -> Blocking:
    """For a cache whose entries are [pages, strips, kv_heads, strip, 2 * padded head]."""
    tokens, qkv_width = qkv_shape
    _, strips, kv_heads, strip, width = entries.shape
    group, page = qkv_width // head_size // kv_heads - 2, strips * strip
    keys = _BLOCK_BYTES // (kv_heads * width * entries.dtype.itemsize)
    block = max(page, LANES, power_of_two_within(min(keys, _MAX_BLOCK_KEYS)))
    largest = min(
        2 * tokens - 1,
        LANES,  # A tile's int8 scales fill one row of lanes.
        _MAX_SCORES // (group * block),
        _MAX_TILE_ELEMENTS // (kv_heads * group * max(LANES, width // 2)),
    )
    return Blocking(
        kv_heads=kv_heads,
        group=group,
        head_size=head_size,
        tile=max(MIN_TILE, power_of_two_within(largest)),
        strip=strip,
        page=page,
        block=block,
    )


def power_of_two_within(count: int) -> int:
    return 1 << max(0, count.bit_length() - 1)
