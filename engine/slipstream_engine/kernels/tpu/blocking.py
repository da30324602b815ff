"""The attention kernel's block sizes: tiles of the step's tokens, and blocks of each context."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.sizes import round_up

LANES = 128
MIN_TILE = 16  # The rows of one register of bfloat16.
VMEM_BYTES = 128 * 2**20  # The vector memory of a v5e or a v6e.
RING = 4  # The blocks that are in vector memory at once.
_SUBLANES = 8  # The rows of one register of float32.

# A block should take longer to fetch than the fixed cost of a loop iteration, about 0.5 us.
_BLOCK_BYTES = 512 * 2**10
_MAX_BLOCK_KEYS = 1024
# The compiler unrolls every array operation, so these bound code size as well as vector memory.
_MAX_SCORES = 256 * 2**10
_MAX_TILE_ELEMENTS = 256 * 2**10


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Settings to tune on a real chip. None chooses a value from the shape of the heads."""

    kv_pages_per_block: int | None = None
    queries_per_block: int | None = None
    unroll: bool = False
    bounds_checks: bool = True
    draft_tokens: int = 0  # The most that a span verifies. With none, the kernel has no short path.

    def __post_init__(self) -> None:
        if (pages := self.kv_pages_per_block) and pages.bit_count() != 1:
            raise SetupError(f"--tpu-kv-pages-per-block must be a power of two, not {pages}")
        if (queries := self.queries_per_block) not in (None, MIN_TILE, 32, 64, LANES):
            raise SetupError(f"--tpu-queries-per-block must be 16, 32, 64 or 128, not {queries}")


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
    tile: int  # Tokens of the step in one grid step.
    short_tile: int  # A span of 2 tokens up to this many pays for these, and not for the tile.
    strip: int  # Tokens in a strip,
    page: int  # in a page,
    block: int  # and in the keys that are fetched and multiplied together.
    unroll: bool  # Whether to unroll the loops over a block's KV heads and pages.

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


def choose_blocking(
    qkv_shape: tuple[int, ...], head_size: int, entries: Any, tuning: Tuning
) -> Blocking:
    """Chooses sizes for cache entries of [pages, strips, kv_heads, strip, 2 * padded head]."""
    tokens, qkv_width = qkv_shape
    _, strips, kv_heads, strip, width = entries.shape
    group, page = qkv_width // head_size // kv_heads - 2, strips * strip
    keys = _BLOCK_BYTES // (kv_heads * width * entries.dtype.itemsize)
    block = max(page, LANES, power_of_two_within(min(keys, _MAX_BLOCK_KEYS)))
    if tuning.kv_pages_per_block:
        block = tuning.kv_pages_per_block * page
        if block < LANES:
            raise SetupError(
                f"--tpu-kv-pages-per-block must be at least {LANES // page} "
                f"with --block-size {page}, since a block has {LANES} keys or more"
            )
    largest = tuning.queries_per_block or min(
        LANES,  # A tile's int8 scales fill one row of lanes.
        _MAX_SCORES // (group * block),
        _MAX_TILE_ELEMENTS // (kv_heads * group * max(LANES, width // 2)),
    )
    return Blocking(
        kv_heads=kv_heads,
        group=group,
        head_size=head_size,
        tile=max(MIN_TILE, power_of_two_within(min(largest, 2 * tokens - 1))),
        short_tile=_short_tile(tuning.draft_tokens, kv_heads * group * block),
        strip=strip,
        page=page,
        block=block,
        unroll=tuning.unroll,
    )


def _short_tile(draft_tokens: int, scores_per_token: int) -> int:
    """One register's rows or two, since the short path holds the scores of all heads at once.

    That path takes all KV heads in one product, and a longer span is computed as a chunk. A span
    reads its keys once, or twice if it lies in two tiles. The start-up check covers the path.
    """
    if not draft_tokens:
        return 0
    needs_two = 1 + draft_tokens > _SUBLANES
    return MIN_TILE if needs_two and MIN_TILE * scores_per_token <= _MAX_SCORES else _SUBLANES


def vmem_bytes(blocking: Blocking) -> int:
    """An upper estimate of the kernel's vector memory: its buffers, and the values that spill."""
    b = blocking
    entries = b.block * b.kv_heads * 2 * b.padded_head
    scales = 4 * b.block * b.kv_heads * 2 * 8  # A row of scales may fill a register's eight.
    ring = RING * (entries * 32 // b.strip + scales)
    # A decode widens the keys or the values of all KV heads at once, and keeps the narrow ones.
    operands = b.block * b.kv_heads * b.lanes * (4 + 32 // b.strip)
    rows = max(b.group * b.tile, b.kv_heads * round_up(b.group, 8), b.heads * b.short_tile)
    scores = 3 * 4 * b.block * rows
    # The input and the result are each held twice, beside the staged heads and their three sums.
    tiles = 4 * b.tile * b.lanes * (8 * b.heads + 8 * b.kv_heads)
    return ring + operands + scores + tiles + 4 * b.heads * b.short_tile * b.lanes


def fits_delta_net_kernel(shape: DeltaNet) -> bool:
    """Every published model has such heads. Any others decode in XLA."""
    return shape.key_size == shape.value_size == LANES


def power_of_two_within(count: int) -> int:
    return 1 << max(0, count.bit_length() - 1)
