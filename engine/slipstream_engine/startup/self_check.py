"""Runs a device's attention against plain dense attention, before any request depends on it.

The kernel gets the heads, window, sinks and cache of each kind of layer, on every chip of the mesh.
The pages are shuffled. All that has not been written is NaN, and so is all behind a window.
"""

import functools
import itertools
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.stages import Lowered
from numpy.typing import NDArray

from slipstream_engine.contract import Limits
from slipstream_engine.errors import KernelFault
from slipstream_engine.kernels.interface import Pages, Rotation, Scoring, Spans
from slipstream_engine.kernels.tpu.blocking import Blocking
from slipstream_engine.models.cache_groups import cache_layout
from slipstream_engine.models.config import Attention
from slipstream_engine.planning.working_memory import blocking_of
from slipstream_engine.platform.devices import AXIS, wait_for_hosts
from slipstream_engine.runtime import compilation, page_table, programs
from slipstream_engine.sizes import ceil_div
from slipstream_engine.weights import sharding
from slipstream_engine.weights.model import Model

_LONG_CONTEXT = 4200  # This length fills the kernel's ring of blocks, and ends inside a page.
_SECOND_CONTEXT = 1100  # This length also takes more than one block.
_MAX_WINDOW = 4096
_MAX_SHORT_SEQUENCES = 160  # Their decodes fill more than one tile.
# Scores of this spread let a few keys dominate, so that one wrong key shows in a long context.
_SCORE_SPREAD = 3
_SINKS = (-2, 4)  # Over this range, a sink takes from little to most of a short context's weight.
# The largest error of a head's result, relative to the usual size of its token's heads, and the
# mean. Each is about three times what rounding gives on a CPU. A chip approximates exp and tanh.
_TOLERANCES = {"float32": (0.03, 0.005), "bfloat16": (0.15, 0.015), "int8": (0.3, 0.05)}


class _Piece(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int
    first: int
    length: int


class _CheckStep(NamedTuple):
    bucket: int
    pieces: list[_Piece]


class _TokenInputs(NamedTuple):
    """The tokens of all sequences concatenated, or of one step."""

    qkv: Any  # [tokens, (heads + 2 * kv_heads) * head_size]
    rotation: Rotation
    positions: Any  # [tokens]


def check_attention(
    model: Model, limits: Limits, select_programs: programs.ProgramFilter = list
) -> float:
    """Returns the largest relative error, or raises `KernelFault`."""
    wanted = select_programs(programs.start_up_programs(model, limits))
    sizes = [x.size for x in wanted if x.kind == "forward"]
    # The Pallas kernel has a different tile size, and so different code, at each of these buckets.
    buckets = [size for size in sizes if size in (sizes[0], 32, 64, sizes[-1])]
    checks = [_Check(model, limits, layer, buckets) for layer in model.config.attention_kinds]
    cases = list(itertools.product(checks, [None, *buckets]))
    lowerings = [functools.partial(check.lower, bucket) for check, bucket in cases]
    with compilation.as_program_errors(model, running=False):
        description = f"Checking the {model.kernels.name} kernels"
        done = compilation.compile_all(lowerings, description, "check_kernels")
    compiled = dict(zip(cases, done, strict=True))
    wait_for_hosts(model.mesh)
    largest = 0.0
    for check in checks:
        with compilation.as_program_errors(model, running=True):
            expected, pages = compiled[check, None](check.tokens)
            expected, errors = np.asarray(expected), []
            for step in check.steps:
                found, pages = compiled[check, step.bucket](pages, *check.inputs(step, expected))
                errors.append(np.asarray(found)[: sum(piece.length for piece in step.pieces)])
        largest = max(largest, _check_errors(model, check, errors))
    return largest


def _steps(
    longest: int, buckets: Sequence[int], limits: Limits, short_tile: int
) -> Iterator[_CheckStep]:
    """Prompts fill the cache. Then each bucket gets a step as serving has them: two long decodes,
    one on each side of a page's edge, a chunk across that edge, and many short decodes.

    If the kernel has a path for short spans, each bucket also gets those: in the two long contexts,
    across a page's edge, and at every length, between decodes and a chunk.
    """
    page, rng = limits.page_size, random.Random(0)
    growth = len(buckets) * (1 + short_tile)
    long = [longest - growth, min(longest, _SECOND_CONTEXT) - growth]
    short = [1 + index % 7 for index in range(min(limits.max_sequences - 5, _MAX_SHORT_SEQUENCES))]
    at_edges = [page - 1, page, page - 3] * len(buckets)
    crossing = [page - 2] * len(buckets) if short_tile else []
    done = [max(0, min(prompt, longest - 1)) for prompt in (*long, *short, *at_edges, *crossing)]
    yield from _prompt_steps(done, buckets, limits)

    def next_pieces(wanted: list[tuple[int, int]]) -> list[_Piece]:
        pieces = []
        for sequence, length in rng.sample(wanted, len(wanted)):
            if length := min(length, longest - done[sequence]):
                pieces.append(_Piece(sequence, done[sequence], length))
                done[sequence] += length
        return pieces

    for index, bucket in enumerate(buckets):
        edge = len(long) + len(short) + 3 * index
        decodes = [*range(len(long) + min(len(short), bucket // 2)), edge, edge + 1]
        pieces = next_pieces([*((sequence, 1) for sequence in decodes), (edge + 2, bucket // 4)])
        # The pieces fit in one step, unless there are few slots or the bucket is tiny.
        each = min(limits.max_sequences, bucket - max(bucket // 4 - 1, 0))
        for start in range(0, len(pieces), each):
            yield _CheckStep(bucket, pieces[start : start + each])
        if short_tile:
            wanted = [(0, short_tile), (1, 3), (len(done) - 1 - index, short_tile - 1)]
            # These lengths run from a decode's to the shortest chunk's.
            others = range(len(long), len(long) + min(len(short), bucket // 4))
            wanted += [(sequence, 1 + sequence % (short_tile + 1)) for sequence in others]
            yield from _packed_steps(next_pieces(wanted), bucket, limits)


def _packed_steps(pieces: Sequence[_Piece], bucket: int, limits: Limits) -> Iterator[_CheckStep]:
    """Fills steps in order. A piece is cut where a step ends, and goes on in the next."""
    waiting = deque(pieces)
    while waiting:
        room, taken = bucket, list[_Piece]()
        while waiting and room and len(taken) < limits.max_sequences:
            sequence, first, length = waiting.popleft()
            if length > room:
                waiting.appendleft(_Piece(sequence, first + room, length - room))
            taken.append(_Piece(sequence, first, min(length, room)))
            room -= taken[-1].length
        yield _CheckStep(bucket, taken)


def _prompt_steps(
    prompts: Sequence[int], buckets: Sequence[int], limits: Limits
) -> Iterator[_CheckStep]:
    """Prefills the prompts in chunks, rotating through both the buckets and the prompts."""
    unfinished = deque(_Piece(index, 0, length) for index, length in enumerate(prompts) if length)
    for turn, bucket in enumerate(itertools.cycle(buckets)):
        if not unfinished:
            return
        room, pieces = max(1, bucket - turn % 3), []  # Two steps of three have padding.
        for _ in range(min(len(unfinished), limits.max_sequences)):
            if not room:
                break
            sequence, first, left = unfinished.popleft()
            # A chunk leaves room for others, so that spans begin and end inside tiles.
            length = min(left, ceil_div(3 * room, 4) if unfinished else room)
            pieces.append(_Piece(sequence, first, length))
            room -= length
            if length < left:
                unfinished.append(_Piece(sequence, first + length, left - length))
        yield _CheckStep(bucket, pieces)


class _Check:
    """The synthetic sequences for one kind of layer, and the programs that attend to them."""

    def __init__(
        self, model: Model, limits: Limits, layer: Attention, buckets: Sequence[int]
    ) -> None:
        config, rng = model.config, np.random.default_rng(0)
        self._model, self._limits, self.layer = model, limits, layer
        window = layer.window and min(layer.window, _MAX_WINDOW)
        self.scoring = Scoring(window=window, soft_cap=config.score_cap)
        blocking = blocking_of(model, limits, buckets[0], layer)
        self.short_tile = blocking.short_tile if isinstance(blocking, Blocking) else 0
        longest = min(limits.max_model_len, _LONG_CONTEXT + (window or 0))
        self.steps = list(_steps(longest, buckets, limits, self.short_tile))
        ends = {x.sequence: x.first + x.length for step in self.steps for x in step.pieces}
        lengths = [ends.get(sequence, 0) for sequence in range(max(ends) + 1)]

        self._heads = config.heads // model.mesh.size
        self._kv_heads = sharding.kv_heads_per_shard(layer, model.mesh.size)
        self._starts = np.cumsum([0, *lengths])
        counts = [ceil_div(length, limits.page_size) for length in lengths]
        arrays, places = cache_layout(config, limits.windows)
        pool, _ = arrays[places[config.attention.index(layer)].array]
        self._page_count = max(getattr(limits.pools, pool), sum(counts) + 1)
        ids = rng.choice(self._page_count, sum(counts) + 1, replace=False)
        *self._pages, self._unwritten_page = np.split(ids, np.cumsum(counts))

        shape = (sum(lengths), self._heads + 2 * self._kv_heads, layer.head_size)
        heads = rng.standard_normal(shape, np.float32)
        heads[:, : self._heads] *= _SCORE_SPREAD
        embedding, row = model.weight_types().embedding, model.replicated((1,), np.int32)
        activations = jax.eval_shape(model.kernels.lookup, embedding, row).dtype
        angles = rng.uniform(0, 2 * np.pi, (len(heads), layer.head_size // 2)).astype(np.float32)
        self.tokens = _TokenInputs(
            heads.reshape(len(heads), -1).astype(activations),
            Rotation(*np.stack([np.cos(angles), np.sin(angles)])),
            np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
        )

    def inputs(
        self, step: _CheckStep, expected: NDArray[np.float32]
    ) -> tuple[_TokenInputs, Spans, Any]:
        limits, index = self._limits, np.zeros(step.bucket, np.intp)
        spans = min(step.bucket, limits.max_sequences)
        table = np.zeros((spans, page_table.whole_shape(limits)[1]), np.int32)
        starts = np.zeros(spans + 1, np.int32)
        for span, (sequence, first, length) in enumerate(step.pieces):
            starts[span + 1 :] += length
            own = self._starts[sequence] + first + np.arange(length)
            index[starts[span] : starts[span + 1]] = own
            table[span, : len(self._pages[sequence])] = self._pages[sequence]
            if window := self.scoring.window:
                table[span, : max(first - window, 0) // limits.page_size] = self._unwritten_page
        tokens = jax.tree.map(lambda array: array[index], self.tokens)
        tokens.qkv[starts[-1] :] = np.nan
        fields: Any = (np.int32(len(step.pieces)), starts, tokens.positions, table)
        return tokens, Spans(*fields), expected[index]

    def lower(self, bucket: int | None) -> Lowered:
        """Lowers a step. With no bucket, lowers the dense reference and an unwritten cache."""
        model, out_specs = self._model, (PartitionSpec(), PartitionSpec(AXIS))
        cache = model.layer_cache_type(self.layer, self._limits.page_size, self._page_count)

        def sinks() -> jax.Array | None:
            has_sinks = "sinks" in model.config.tensor_names
            return jnp.linspace(*_SINKS, self._heads) if has_sinks else None

        def begin(tokens: _TokenInputs) -> tuple[jax.Array, Pages]:
            expected = _dense_attention(tokens, self._heads, self._kv_heads, self.scoring, sinks())
            return expected, jax.tree.map(_unwritten, cache)

        def step(
            pages: Pages, tokens: _TokenInputs, spans: Spans, expected: jax.Array
        ) -> tuple[jax.Array, Pages]:
            output, pages = model.kernels.attend(
                tokens.qkv, tokens.rotation, pages, spans, self.scoring, sinks()
            )
            squares = jnp.square(output.reshape(expected.shape) - expected).mean(axis=2)
            errors = jnp.sqrt(squares / jnp.square(expected).mean(axis=(1, 2))[:, None])
            return lax.pmax(jnp.where(jnp.isnan(errors), jnp.inf, errors), AXIS), pages

        if bucket is None:
            return programs.lower(model, begin, (model.replicated_like(self.tokens),), out_specs)
        nothing = np.zeros((1, self._heads, self.layer.head_size), np.float32)
        arguments = (cache, *model.replicated_like(self.inputs(_CheckStep(bucket, []), nothing)))
        return programs.lower(model, step, arguments, out_specs, donate=(0,))


def _dense_attention(
    tokens: _TokenInputs, heads: int, kv_heads: int, scoring: Scoring, sinks: jax.Array | None
) -> jax.Array:
    """[tokens, heads, head_size] in float32, with no pages and none of any kernel's code."""
    qkv, (cos, sin), positions = tokens
    qkv, index = qkv.reshape(len(qkv), heads + 2 * kv_heads, -1), jnp.arange(len(qkv))

    def rotated(head: jax.Array) -> jax.Array:
        low, high = jnp.split(qkv[:, head].astype(jnp.float32), 2, axis=1)
        return jnp.hstack([low * cos - high * sin, high * cos + low * sin])

    def one_head(head: jax.Array) -> Any:
        kv_head = heads + head // (heads // kv_heads)
        keys, values = rotated(kv_head), qkv[:, kv_head + kv_heads].astype(jnp.float32)
        sink = -jnp.inf if sinks is None else sinks[head]

        def one_query(token: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
            query, at, position = token
            scores = jnp.dot(keys, query, precision="highest") * len(query) ** -0.5
            if cap := scoring.soft_cap:
                scores = cap * jnp.tanh(scores / cap)
            reach = jnp.minimum(position + 1, scoring.window or len(keys))
            scores = jnp.where((index <= at) & (index > at - reach), scores, -jnp.inf)
            weights = jax.nn.softmax(jnp.append(scores, sink))[:-1]
            return jnp.dot(weights, values, precision="highest")

        return lax.map(one_query, (rotated(head), index, positions), batch_size=256)

    by_head: jax.Array = lax.map(one_head, jnp.arange(heads))
    return by_head.swapaxes(0, 1)


def _unwritten(array: Any) -> jax.Array:
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    fill = np.nan if is_float else np.iinfo(array.dtype).max  # As bfloat16's bits, that is NaN too.
    return jnp.full(array.sharding.shard_shape(array.shape), fill, array.dtype)


def _check_errors(model: Model, check: _Check, errors: Sequence[NDArray[np.float32]]) -> float:
    """Takes each step's errors, [tokens, heads]. Returns the largest, or raises `KernelFault`."""
    every = np.concatenate(errors)
    most, mean = _TOLERANCES["int8" if model.kv_cache_dtype == "int8" else model.dtype.name]
    if every.max() <= most and every.mean() <= mean:
        return float(every.max())
    places = [
        (piece.first + offset, piece.length, step.bucket)
        for step in check.steps
        for piece in step.pieces
        for offset in range(piece.length)
    ]
    position, length, bucket = places[every.max(axis=1).argmax()]
    kind = (
        "a decode" if length == 1 else "a short span" if length <= check.short_tile else "a chunk"
    )
    window = f" with a window of {check.scoring.window}" if check.scoring.window else ""
    size = f"by {every.mean():.1%} on average and {every.max():.0%} at most"
    raise KernelFault(
        f"the {model.kernels.name} attention disagrees with dense attention, "
        f"{size if np.isfinite(every).all() else 'and is not finite'} "
        f"(at position {position}, in {kind}{window}, in a step of {bucket} tokens, "
        f"with heads of {check.layer.head_size})"
    )
