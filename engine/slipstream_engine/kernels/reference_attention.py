"""Ragged paged attention in plain XLA.

The blocks of keys that the decodes can see are concatenated, and each iteration of one loop takes a
fixed number of them. Another loop takes the longer spans, one tile of queries and one block at a
time. So the work grows with the contexts in use, while the scratch memory stays fixed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from slipstream_engine.kernels.interface import Pages, Rotation, Scoring, Spans
from slipstream_engine.kernels.reference_blocking import XlaBlocking, choose_xla_blocking

_LOWEST = np.finfo(np.float32).min  # Finite, because -inf minus -inf would be NaN.


class _Sums(NamedTuple):
    """The state of an online softmax, in float32. The leading axes are those of the queries."""

    peak: jax.Array  # [..., 1] the highest score
    total: jax.Array  # [..., 1] the sum of exp(score - maximum)
    output: jax.Array  # [..., head] the values, summed with the same weights


def multiply(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum that accumulates in float32. Every matmul of the model uses it."""
    # Accelerators multiply float32 at the precision of bfloat16 unless told otherwise.
    precision = "highest" if left.dtype == jnp.float32 else "default"
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32
    )


def attend(
    qkv: jax.Array,  # [tokens, (heads + 2 * kv_heads) * head]
    rotation: Rotation,
    # Entries are [pages, page_size, 2 * kv_heads * head], with a token's keys before its values.
    # Scales are [pages, 2 * kv_heads, page_size], since a TPU pads the last axis to 128.
    pages: Pages,
    spans: Spans,
    scoring: Scoring,
    sinks: jax.Array | None = None,  # [heads]
) -> tuple[jax.Array, Pages]:
    tokens, head_size = len(qkv), 2 * rotation.cos.shape[1]
    _, page_size, width = pages.entries.shape
    kv_heads = width // (2 * head_size)
    heads = qkv.reshape(tokens, -1, head_size)
    queries, keys, values = jnp.split(heads, [heads.shape[1] - n * kv_heads for n in (2, 1)], 1)
    blocking = choose_xla_blocking(
        tokens, spans.page_table.shape, queries.shape[1], kv_heads, head_size, page_size
    )
    rotation = Rotation(rotation.cos[:, None], rotation.sin[:, None])
    pages = _write(pages, jnp.hstack([rotate(keys, rotation), values]), spans)
    queries = rotate(queries, rotation).reshape(tokens, kv_heads, -1, head_size)
    output = _attend_decodes(queries, pages, spans, scoring, sinks, blocking)
    if tokens > 1:
        output = _attend_chunks(queries, pages, spans, scoring, sinks, blocking, output)
    return output.reshape(tokens, -1), pages


def rotate(heads: jax.Array, rotation: Rotation) -> jax.Array:
    """Applies RoPE to [..., head]."""
    low, high = jnp.split(heads, 2, axis=-1)
    cos, sin = rotation
    rotated = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
    return rotated.astype(heads.dtype)


def quantize_heads(heads: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., head] as whole numbers from -127 to 127 and scales [..., 1], both in float32."""
    heads = heads.astype(jnp.float32)
    scales = jnp.abs(heads).max(axis=-1, keepdims=True) / 127
    return jnp.round(heads / jnp.where(scales > 0, scales, 1)), scales


def _write(pages: Pages, heads: jax.Array, spans: Spans) -> Pages:
    """Stores [tokens, 2 * kv_heads, head]. Padding gets an out-of-range page, and is dropped."""
    page_count, page_size = pages.entries.shape[:2]
    token = jnp.arange(len(heads))
    span = jnp.sum(token[:, None] >= spans.starts[1:-1], axis=1)  # [tokens]
    page = spans.page_table[span, spans.positions // page_size]
    page, row = jnp.where(token < spans.starts[-1], page, page_count), spans.positions % page_size
    if pages.scales is None:
        entries, scales = heads.view(pages.entries.dtype), None
    else:
        levels, steps = quantize_heads(heads)
        entries = levels.astype(jnp.int8)
        # One element at a time, since XLA would transpose all the scales to write whole columns.
        where = (page[:, None], jnp.arange(heads.shape[1]), row[:, None])
        scales = pages.scales.at[where].set(steps[..., 0], mode="drop")
    entries = entries.reshape(len(heads), -1)
    return Pages(pages.entries.at[page, row].set(entries, mode="drop"), scales)


def _attend_decodes(
    queries: jax.Array,  # [tokens, kv_heads, group, head]
    pages: Pages,
    spans: Spans,
    scoring: Scoring,
    sinks: jax.Array | None,
    blocking: XlaBlocking,
) -> jax.Array:
    """Attends for the spans of one token. Returns the queries' shape, with zeros elsewhere."""
    size, each = blocking.decode_block, blocking.decode_blocks
    first, lengths = spans.starts[:-1], jnp.diff(spans.starts)  # [spans]
    is_decode = lengths == 1
    visible = jnp.where(is_decode, spans.positions[first] + 1, 0)
    oldest = _oldest(visible, scoring) // size
    # A longer span gets one empty block, so that each iteration covers consecutive spans.
    counts = jnp.where(is_decode, -(-visible // size) - oldest, lengths > 0)
    ends = jnp.cumsum(counts)

    def add_blocks(iteration: jax.Array, sums: _Sums) -> _Sums:
        index = iteration * each + jnp.arange(each)
        span = jnp.sum(index[:, None] >= ends[:-1], axis=1)  # [each]
        block = oldest[span] + index - (ends - counts)[span]
        own = _attend_blocks(
            queries[first[span], None],
            jnp.where(index < ends[-1], visible[span], 0)[:, None],
            _block_of(spans.page_table, span, block, size // blocking.page),
            block * size,
            pages,
            scoring,
        )
        before = _Sums(*(lax.dynamic_slice_in_dim(x, span[0], each) for x in sums))
        after = _joined(before, _by_span(own, span - span[0]))
        pairs = zip(sums, after, strict=True)
        return _Sums(*(lax.dynamic_update_slice_in_dim(*pair, span[0], 0) for pair in pairs))

    iterations = -(-jnp.where(is_decode, ends, 0).max() // each)
    empty = _first_sums((len(first) + each, 1, *queries.shape[1:]), sinks)
    sums = lax.fori_loop(0, iterations, add_blocks, empty)
    output = _result(sums)[: len(first), 0].astype(queries.dtype)
    target = jnp.where(is_decode, first, len(queries))
    return jnp.zeros_like(queries).at[target].set(output, mode="drop")


def _attend_chunks(
    queries: jax.Array,  # [tokens, kv_heads, group, head]
    pages: Pages,
    spans: Spans,
    scoring: Scoring,
    sinks: jax.Array | None,
    blocking: XlaBlocking,
    output: jax.Array,  # The decodes' results, in the shape of the queries.
) -> jax.Array:
    """Adds the results for the spans of more than one token."""
    size, lengths = blocking.chunk_block, jnp.diff(spans.starts)  # [spans]
    tiles = jnp.where(lengths > 1, -(-lengths // blocking.tile), 0)
    tile_ends = jnp.cumsum(tiles)

    def attend_tile(tile: jax.Array, output: jax.Array) -> jax.Array:
        span = jnp.sum(tile >= tile_ends)
        first = spans.starts[span] + (tile - tile_ends[span] + tiles[span]) * blocking.tile
        token = first + jnp.arange(blocking.tile)
        inside = token < spans.starts[span + 1]
        visible = jnp.where(inside, spans.positions[token] + 1, 0)
        own = queries[None, token]

        def add_block(block: jax.Array, sums: _Sums) -> _Sums:
            ids = _block_of(spans.page_table, span[None], block[None], size // blocking.page)
            new = _attend_blocks(own, visible[None], ids, block[None] * size, pages, scoring)
            return _joined(sums, new)

        blocks = (_oldest(visible[0], scoring) // size, -(-visible.max() // size))
        out = _result(lax.fori_loop(*blocks, add_block, _first_sums(own.shape, sinks)))[0]
        target = jnp.where(inside, token, len(queries))
        return output.at[target].set(out.astype(output.dtype), mode="drop")

    output = lax.fori_loop(0, tile_ends[-1], attend_tile, output)
    return output


def _oldest(visible: jax.Array, scoring: Scoring) -> jax.Array:
    """The position of the first key that a query sees."""
    return jnp.maximum(visible - scoring.window, 0) if scoring.window else jnp.zeros_like(visible)


def _block_of(table: jax.Array, span: jax.Array, block: jax.Array, pages: int) -> jax.Array:
    """The page ids, [n, pages], of one block of each of n spans."""
    return table.at[span[:, None], block[:, None] * pages + jnp.arange(pages)].get(mode="clip")


def _attend_blocks(
    queries: jax.Array,  # [n, tile, kv_heads, group, head]
    visible: jax.Array,  # [n, tile] each query's position plus one, or zero for padding
    ids: jax.Array,  # [n, pages] the block of keys for each tile of queries
    first_key: jax.Array,  # [n] the position at which that block begins
    pages: Pages,
    scoring: Scoring,
) -> _Sums:
    count, _, kv_heads, _, head_size = queries.shape
    entries = pages.entries.at[ids].get(mode="clip").reshape(count, -1, 2, kv_heads, head_size)
    age = visible[..., None] - first_key[:, None, None] - jnp.arange(entries.shape[1])
    seen = (age > 0) & (age <= scoring.window) if scoring.window else age > 0  # [n, tile, keys]
    # Unwritten slots may hold NaN, which a weight of zero would not hide.
    written, seen = seen.any(axis=1), seen[:, :, None, None]
    key_scales: jax.Array | float = 1.0
    value_scales = key_scales
    if pages.scales is None:
        entries = entries.view(queries.dtype)
        keys, values = entries[:, :, 0], jnp.where(written[..., None, None], entries[:, :, 1], 0)
    else:
        keys, values = (entries[:, :, side].astype(queries.dtype) for side in (0, 1))
        scales = pages.scales.at[ids].get(mode="clip").swapaxes(1, 2)  # [n, 2 * kv_heads, pages, _]
        scales = jnp.where(written[:, None], scales.reshape(count, 2 * kv_heads, -1), 0)
        key_scales, value_scales = jnp.split(scales[:, None, :, None], 2, axis=2)
    scores = multiply("nqkgd,nskd->nqkgs", queries, keys) * (key_scales * head_size**-0.5)
    if cap := scoring.soft_cap:
        scores = cap * jnp.tanh(scores / cap)
    scores = jnp.where(seen, scores, -jnp.inf)
    peak = jnp.maximum(scores.max(axis=-1, keepdims=True), _LOWEST)
    weights = jnp.exp(scores - peak)
    output = multiply("nqkgs,nskd->nqkgd", (weights * value_scales).astype(queries.dtype), values)
    return _Sums(peak, weights.sum(axis=-1, keepdims=True), output)


def _first_sums(shape: tuple[int, ...], sinks: jax.Array | None) -> _Sums:
    """The state before any key, for queries of [..., kv_heads, group, head]."""
    zeros, output = jnp.zeros((*shape[:-1], 1), jnp.float32), jnp.zeros(shape, jnp.float32)
    if sinks is None:
        return _Sums(zeros + _LOWEST, zeros, output)
    return _Sums(zeros + sinks.reshape(zeros.shape[-3:]), zeros + 1, output)


def _joined(one: _Sums, other: _Sums) -> _Sums:
    peak = jnp.maximum(one.peak, other.peak)
    a, b = jnp.exp(one.peak - peak), jnp.exp(other.peak - peak)
    return _Sums(peak, a * one.total + b * other.total, a * one.output + b * other.output)


def _by_span(blocks: _Sums, span: jax.Array) -> _Sums:
    """Joins n blocks into n spans, by each block's span, [n]. A matmul would spread one sequence's
    NaN to the others, and a scatter would add in an order that changes from run to run."""
    is_own = (span == jnp.arange(len(span))[:, None])[..., None, None, None, None]
    peak = jnp.where(is_own, blocks.peak, _LOWEST).max(axis=1)
    weight = jnp.exp(blocks.peak - peak.at[span].get(mode="clip"))
    total, output = (jnp.where(is_own, weight * x, 0).sum(axis=1) for x in blocks[1:])
    return _Sums(peak, total, output)


def _result(sums: _Sums) -> jax.Array:
    # A query that sees anything has a total of at least 1, the weight of its peak.
    return sums.output / jnp.maximum(sums.total, 1)
