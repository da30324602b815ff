"""The block sizes of the XLA kernels, which bound their memory and determine their cost."""

from dataclasses import dataclass
from typing import NamedTuple

from slipstream_engine.quantization import Recipe
from slipstream_engine.sizes import ceil_div

_QUERY_TILE = 128
# A decode wastes the rest of its last block, so its blocks are small and are batched.
_DECODE_KEYS, _CHUNK_KEYS = 128, 512
_MIN_DECODE_BLOCKS, _MAX_DECODE_BLOCKS = 8, 64
_MAX_GATHERED = 8 * 2**20  # Cache elements per iteration, unless one block has more.
_MAX_GATHERED_STATES = 4 * 2**20  # The same for elements of recurrent states.


@dataclass(frozen=True, kw_only=True)
class XlaBlocking:
    heads: int
    kv_heads: int
    head_size: int
    page: int  # Keys in a page,
    decode_block: int  # in a block of a decode's context,
    chunk_block: int  # and in a block of a longer span's.
    decode_blocks: int  # Decode blocks per iteration, from consecutive sequences.
    tile: int  # A longer span's queries per iteration.

    @property
    def scratch_bytes(self) -> int:
        """An upper estimate for one iteration, with every array in float32 and nothing fused."""
        entry, query = 2 * self.kv_heads * self.head_size, self.heads * self.head_size
        keys = self.decode_blocks * self.decode_block
        decodes = 2 * keys * (entry + 2 * self.heads) + self.decode_blocks**2 * query
        chunks = 2 * self.chunk_block * (entry + 2 * self.heads * self.tile)
        return 4 * max(decodes, chunks)


def choose_xla_blocking(
    tokens: int, table_shape: tuple[int, ...], heads: int, kv_heads: int, head_size: int, page: int
) -> XlaBlocking:
    """Chooses sizes for a bucket whose page table is [spans, pages of the longest context]."""
    spans, width = table_shape
    decode_block, chunk_block = (
        page * min(width, max(1, keys // page)) for keys in (_DECODE_KEYS, _CHUNK_KEYS)
    )
    fitting = _MAX_GATHERED // (decode_block * 2 * kv_heads * head_size)
    return XlaBlocking(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        page=page,
        decode_block=decode_block,
        chunk_block=chunk_block,
        decode_blocks=max(1, min(max(spans, _MIN_DECODE_BLOCKS), _MAX_DECODE_BLOCKS, fitting)),
        tile=min(_QUERY_TILE, tokens),
    )


class ExpertTiling(NamedTuple):
    tile: int  # Rows per iteration of the grouped matmul, which reads one expert for each.
    most_tiles: int  # Whatever the rows choose.


def expert_tiling(rows: int, k: int, experts: int, recipe: Recipe) -> ExpertTiling:
    """On a v5e, multiplying 128 rows takes about as long as reading int8 weights. With weights of
    twice the size, or arithmetic of twice the speed, so do 256, if the experts have that many."""
    is_large = recipe in ("none", "w8a8") and rows * k >= 256 * experts
    tile, pairs = min(rows, 256 if is_large else 128), rows * min(k, experts)
    # Only an expert's last tile is not full.
    return ExpertTiling(tile, min(pairs, pairs // tile + experts, experts * ceil_div(rows, tile)))


def delta_net_chunk(tokens: int) -> int:
    """A longer span's tokens per iteration, which fill a TPU's matrix unit."""
    return min(tokens, _QUERY_TILE)


def delta_net_decodes(spans: int, state_elements: int) -> int:
    """Decodes per iteration. The last does all its work however few are left, so they are only as
    many as hide the loop's own cost."""
    return min(spans, max(1, _MAX_GATHERED_STATES // state_elements))


def lora_tiling(rows: int, slots: int, rank: int) -> tuple[int, int]:
    """The rows of a tile, and the slots of a block, in the loop that adds LoRA's term."""
    # Up to about 256 rows, a v5e multiplies a matrix as fast as it reads it.
    return min(rows, 256), min(slots, max(1, 128 // rank))
