"""Ragged paged attention in Pallas: one call rotates, writes the new keys and values, and attends.

The grid walks the step's tokens in tiles. For each span in a tile, the blocks of its context come
from the page stream. The span's own keys are merged into a block in vector memory, so they are
attended to and written back from there.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.kernels.interface import Pages, Rotation, Scoring, Spans
from slipstream_engine.kernels.tpu.blocking import LANES, Blocking, choose_blocking
from slipstream_engine.kernels.tpu.page_stream import (
    Item,
    PageStream,
    Ref,
    Rings,
    Scalar,
    Schedule,
    for_each,
    ring_types,
)
from slipstream_engine.kernels.tpu.softmax import Softmax, Sums, sums_types
from slipstream_engine.kernels.tpu.staging import Staged, Staging, staged_types
from slipstream_engine.sizes import round_up

_VMEM_LIMIT_BYTES = 64 * 2**20  # Of 128 MiB. The default of 16 is too little for 32 KV heads.


def attend(
    qkv: jax.Array,  # [tokens, (heads + 2 * kv_heads) * head]
    rotation: Rotation,
    pages: Pages,  # [pages, strips, kv_heads, strip, 2 * head], and [pages, 2, kv_heads, 1, page]
    spans: Spans,
    scoring: Scoring,
    interpret: Any,
) -> tuple[jax.Array, Pages]:
    blocking = choose_blocking(qkv.shape, 2 * rotation.cos.shape[1], pages.entries)
    tile, tokens = blocking.tile, round_up(len(qkv), blocking.tile)
    edges = jnp.arange(0, tokens, tile)[:, None]  # [tiles, 1]
    schedule = Schedule(
        starts=spans.starts,
        positions=_padded(spans.positions, 0, tile),
        first_spans=jnp.sum(spans.starts[1:] <= edges, axis=1),
        end_spans=jnp.minimum(jnp.sum(spans.starts[:-1] < edges + tile, axis=1), spans.live),
    )
    by_token = jax.tree.map(lambda x: _padded(x, 0, tile), (qkv, rotation))
    table = _padded(spans.page_table, 1, LANES)[:, None]  # A copy can slice only a leading axis.
    mixed = jax.ShapeDtypeStruct((tokens, blocking.heads * blocking.head_size), qkv.dtype)

    def tiled(array: Any) -> pl.BlockSpec:
        return pl.BlockSpec((tile, array.shape[1]), lambda index, _: (index, 0))

    in_hbm = pl.BlockSpec(memory_space=pltpu.HBM)
    page_specs = jax.tree.map(lambda _: in_hbm, pages)
    first_page_input = len(jax.tree.leaves((schedule, by_token, table)))
    # The result's type names HBM too, or XLA would move a small cache to vector memory and back.
    out, pages = pl.pallas_call(
        functools.partial(_kernel, blocking=blocking, scoring=scoring),
        out_shape=(mixed, jax.tree.map(lambda x: pltpu.HBM(x.shape, x.dtype), pages)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tokens // tile,),
            in_specs=(*jax.tree.map(tiled, by_token), in_hbm, page_specs),
            out_specs=(tiled(mixed), page_specs),
            scratch_shapes=(
                ring_types(blocking, pages, table.shape[2]),
                staged_types(blocking),
                sums_types(blocking),
            ),
        ),
        input_output_aliases={
            first_page_input + index: 1 + index for index in range(len(jax.tree.leaves(pages)))
        },
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=_VMEM_LIMIT_BYTES
        ),
        interpret=interpret,
        name="paged_attention",
    )(schedule, *by_token, table, pages)
    return out[: len(qkv)], pages


def _kernel(
    schedule: Schedule,
    qkv: Ref,
    rotation: Rotation,
    table: Ref,
    _: Pages,  # The same memory as `pages`.
    out: Ref,
    pages: Pages,
    rings: Rings,
    staged: Staged,
    sums: Sums,
    *,
    blocking: Blocking,
    scoring: Scoring,
) -> None:
    stream = PageStream(
        blocking=blocking,
        window=scoring.window,
        tile=pl.program_id(0),
        schedule=schedule,
        table=table,
        pages=pages,
        rings=rings,
    )
    staging = Staging(blocking, staged, rings.blocks)
    softmax = Softmax(
        blocking=blocking,
        scoring=scoring,
        dtype=qkv.dtype,
        heads=staged.heads,
        blocks=rings.blocks,
        sums=sums,
    )

    def visit(item: Item, buffer: Scalar) -> None:
        @pl.when((item.block + 1) * blocking.block > item.first)
        def _() -> None:
            own_strips = stream.strips(item, item.first, item.end)
            for_each(*own_strips, lambda strip: staging.merge_strip(item, buffer, strip))
            if pages.scales is not None:
                staging.merge_scales(item, buffer)
            stream.write_back(item, buffer)

        softmax.add_block(item, buffer)

    stream.run(lambda: staging.load(qkv, rotation), visit, lambda: staging.store(out))


def _padded(array: jax.Array, axis: int, unit: int) -> jax.Array:
    widths = [(0, -size % unit if index == axis else 0) for index, size in enumerate(array.shape)]
    return jnp.pad(array, widths)
