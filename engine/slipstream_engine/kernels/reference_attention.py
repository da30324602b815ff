"""Ragged paged attention in plain XLA.

Queries go in tiles that each belong to one sequence: all decodes at once as tiles of one token,
then the longer spans a tile at a time. Keys go in blocks, as far as the tiles can see. So neither
time nor scratch memory depends on the size of the cache or on the longest context allowed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from slipstream_engine.kernels.interface import Pages, Rotation, Scoring, Spans

QUERY_TILE = 128
KEY_BLOCK = 128


def multiply(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Every product of the model, summed in float32."""
    # Accelerators multiply float32 at the precision of bfloat16 unless told otherwise.
    precision = "highest" if left.dtype == jnp.float32 else "default"
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32
    )


def attend(
    qkv: jax.Array,  # [tokens, (heads + 2 * kv_heads) * head]
    rotation: Rotation,
    pages: Pages,  # [pages, page_size, 2 * kv_heads * head], a token's keys before its values
    spans: Spans,
    scoring: Scoring,
) -> tuple[jax.Array, Pages]:
    tokens = qkv.shape[0]
    head_size = 2 * rotation.cos.shape[1]
    kv_heads = pages.entries.shape[2] // (2 * head_size)
    heads = qkv.reshape(tokens, -1, head_size)
    queries, keys, values = jnp.split(heads, [heads.shape[1] - n * kv_heads for n in (2, 1)], 1)
    rotation = Rotation(rotation.cos[:, None], rotation.sin[:, None])
    pages = _write(pages, jnp.hstack([rotate(keys, rotation), values]), spans)
    queries = rotate(queries, rotation).reshape(tokens, kv_heads, -1, head_size)
    mixed = _attend_decodes(queries, pages, spans, scoring)
    if tokens > 1:
        mixed = _attend_chunks(queries, pages, spans, scoring, mixed)
    return mixed.reshape(tokens, -1), pages


def rotate(heads: jax.Array, rotation: Rotation) -> jax.Array:
    """Applies RoPE to [..., head]."""
    low, high = jnp.split(heads, 2, axis=-1)
    cos, sin = rotation
    turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
    return turned.astype(heads.dtype)


def quantize_heads(heads: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., head] as whole numbers from -127 to 127 and scales [..., 1], both in float32."""
    heads = heads.astype(jnp.float32)
    scales = jnp.abs(heads).max(axis=-1, keepdims=True) / 127
    return jnp.round(heads / jnp.where(scales > 0, scales, 1)), scales


def _write(pages: Pages, heads: jax.Array, spans: Spans) -> Pages:
    """Stores [tokens, 2 * kv_heads, head]. Padding is aimed past the end, and lost."""
    page_count, page_size = pages.entries.shape[:2]
    token = jnp.arange(len(heads))
    span = jnp.sum(token[:, None] >= spans.starts[1:-1], axis=1)  # [tokens]
    page = spans.page_table[span, spans.positions // page_size]
    page = jnp.where(token < spans.starts[-1], page, page_count)

    def store(array: jax.Array, rows: jax.Array) -> jax.Array:
        rows = rows.reshape(len(rows), -1)
        return array.at[page, spans.positions % page_size].set(rows, mode="drop")

    if pages.scales is None:
        return Pages(store(pages.entries, heads.view(pages.entries.dtype)), None)
    levels, scales = quantize_heads(heads)
    return Pages(store(pages.entries, levels.astype(jnp.int8)), store(pages.scales, scales))


def _read(pages: Pages, ids: jax.Array, dtype: np.dtype[Any], head_size: int) -> jax.Array:
    """The pages [tiles, n] as [tiles, n * page_size, 2 * kv_heads, head]."""
    shape = (len(ids), ids.shape[1] * pages.entries.shape[1], -1, head_size)
    entries: jax.Array = pages.entries[ids].reshape(shape)
    if pages.scales is None:
        return entries.view(dtype)
    scales: jax.Array = pages.scales[ids].reshape(*shape[:-1], 1)
    return (entries * scales).astype(dtype)


def _attend_decodes(queries: jax.Array, pages: Pages, spans: Spans, scoring: Scoring) -> jax.Array:
    """Like the queries, with the spans of one token filled in and zeros elsewhere."""
    first = spans.starts[:-1]  # [spans]
    is_decode = jnp.diff(spans.starts) == 1
    visible = jnp.where(is_decode, spans.positions[first] + 1, 0)
    mixed = _attend_tiles(queries[first, None], visible[:, None], spans.page_table, pages, scoring)
    target = jnp.where(is_decode, first, len(queries))
    return jnp.zeros_like(queries).at[target].set(mixed[:, 0], mode="drop")


def _attend_chunks(
    queries: jax.Array, pages: Pages, spans: Spans, scoring: Scoring, mixed: jax.Array
) -> jax.Array:
    """Fills in the spans of more than one token."""
    tile_size = min(QUERY_TILE, len(queries))
    lengths = jnp.diff(spans.starts)  # [spans]
    tiles = jnp.where(lengths > 1, -(-lengths // tile_size), 0)
    tile_ends = jnp.cumsum(tiles)

    def attend_tile(tile: jax.Array, mixed: jax.Array) -> jax.Array:
        span = jnp.sum(tile >= tile_ends)
        first = spans.starts[span] + (tile - tile_ends[span] + tiles[span]) * tile_size
        token = first + jnp.arange(tile_size)
        inside = token < spans.starts[span + 1]
        visible = jnp.where(inside, spans.positions[token] + 1, 0)
        out = _attend_tiles(
            queries[None, token], visible[None], spans.page_table[None, span], pages, scoring
        )
        return mixed.at[jnp.where(inside, token, len(queries))].set(out[0], mode="drop")

    mixed = jax.lax.fori_loop(0, tile_ends[-1], attend_tile, mixed)
    return mixed


def _attend_tiles(
    queries: jax.Array,  # [tiles, tile, kv_heads, group, head]
    visible: jax.Array,  # [tiles, tile] each query's position plus one, or zero for padding
    page_table: jax.Array,  # [tiles, pages]
    pages: Pages,
    scoring: Scoring,
) -> jax.Array:
    """Attention with a running softmax. The result is shaped like the queries."""
    dtype, page_size = queries.dtype, pages.entries.shape[1]
    tiles, _, kv_heads, _, head_size = queries.shape
    block_pages = min(page_table.shape[1], max(1, KEY_BLOCK // page_size))
    block_size = block_pages * page_size
    State = tuple[jax.Array, jax.Array, jax.Array]

    def add_block(block: jax.Array, state: State) -> State:
        peak, total, mixed = state
        page_ids = page_table[:, block * block_pages + jnp.arange(block_pages)]
        entries = _read(pages, page_ids, dtype, head_size)
        entries = entries.reshape(tiles, block_size, 2, kv_heads, head_size)
        age = visible[..., None] - (block * block_size + jnp.arange(block_size))  # [n, q, s]
        seen = (age > 0) & (age <= scoring.window) if scoring.window else age > 0
        # Unwritten slots may hold NaN, which a weight of zero would not hide.
        values = jnp.where(seen.any(axis=1)[..., None, None], entries[:, :, 1], 0)
        scores = multiply("nqkgd,nskd->nqkgs", queries, entries[:, :, 0]) * head_size**-0.5
        if cap := scoring.soft_cap:
            scores = cap * jnp.tanh(scores / cap)
        scores = jnp.where(seen[:, :, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        mixed = mixed * decay + multiply("nqkgs,nskd->nqkgd", weights.astype(dtype), values)
        return new_peak, total, mixed

    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    start = (zeros + np.finfo(jnp.float32).min, zeros, jnp.zeros(queries.shape, jnp.float32))
    state: State = jax.lax.fori_loop(0, -(-visible.max() // block_size), add_block, start)
    _, total, mixed = state
    # A query that sees anything has a total of at least 1, the weight of its peak.
    return (mixed / jnp.maximum(total, 1)).astype(dtype)
