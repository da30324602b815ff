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

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.interface import Pages, Rotation, Scoring, Spans
from slipstream_engine.kernels.tpu.blocking import (
    LANES,
    VMEM_BYTES,
    Blocking,
    Tuning,
    choose_blocking,
    vmem_bytes,
)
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
from slipstream_engine.sizes import format_bytes, round_up

# The default limit of 16 MiB is too small for 32 KV heads. XLA can use the other half.
_USUAL_VMEM_LIMIT = VMEM_BYTES // 2


def vmem_limit(blocking: Blocking) -> int:
    if (needed := vmem_bytes(blocking)) > VMEM_BYTES:
        raise SetupError(
            f"blocks of {blocking.block} keys and {blocking.tile} queries need "
            f"{format_bytes(needed)} of vector memory, and a chip has {format_bytes(VMEM_BYTES)}; "
            "lower --tpu-kv-pages-per-block, --tpu-queries-per-block or --block-size"
        )
    return max(needed, _USUAL_VMEM_LIMIT)


def attend(
    qkv: jax.Array,  # [tokens, (heads + 2 * kv_heads) * head]
    rotation: Rotation,
    pages: Pages,  # [pages, strips, kv_heads, strip, 2 * head], and [pages, 2, kv_heads, 1, page]
    spans: Spans,
    scoring: Scoring,
    sinks: jax.Array | None,  # [heads]
    tuning: Tuning,
    interpret: Any,
) -> tuple[jax.Array, Pages]:
    blocking = choose_blocking(qkv.shape, 2 * rotation.cos.shape[1], pages.entries, tuning)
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
    output = jax.ShapeDtypeStruct((tokens, blocking.heads * blocking.head_size), qkv.dtype)

    def tiled(array: Any) -> pl.BlockSpec:
        return pl.BlockSpec((tile, array.shape[1]), lambda index, _: (index, 0))

    if sinks is not None:
        sinks = sinks.reshape(blocking.kv_heads, blocking.group, 1, 1)
    sinks_spec = jax.tree.map(lambda x: pl.BlockSpec(x.shape, lambda *_: (0, 0, 0, 0)), sinks)
    in_hbm = pl.BlockSpec(memory_space=pltpu.HBM)
    page_specs = jax.tree.map(lambda _: in_hbm, pages)
    first_page_input = len(jax.tree.leaves((schedule, by_token, sinks, table)))
    out, pages = pl.pallas_call(
        functools.partial(_kernel, blocking=blocking, scoring=scoring),
        out_shape=(output, jax.tree.map(in_place_type, pages)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tokens // tile,),
            in_specs=(*jax.tree.map(tiled, by_token), sinks_spec, in_hbm, page_specs),
            out_specs=(tiled(output), page_specs),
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
            dimension_semantics=("arbitrary",),
            vmem_limit_bytes=vmem_limit(blocking),
            disable_bounds_checks=not tuning.bounds_checks,
            disable_semaphore_checks=not tuning.bounds_checks,
        ),
        interpret=interpret,
        name="paged_attention",
    )(schedule, *by_token, sinks, table, pages)
    return out[: len(qkv)], pages


def in_place_type(cache: jax.Array) -> Any:
    """XLA would move a small array to vector memory and back, so its type pins it to HBM. A large
    one needs no pin, and gets none: vLLM's kernel pins nothing before v7, for trouble on v6."""
    is_small = cache.size * cache.dtype.itemsize <= VMEM_BYTES
    return (pltpu.HBM if is_small else jax.ShapeDtypeStruct)(cache.shape, cache.dtype)


def _kernel(
    schedule: Schedule,
    qkv: Ref,
    rotation: Rotation,
    sinks: Ref,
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
        sinks=sinks,
        heads=staged.heads,
        short_heads=staged.short_heads,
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
