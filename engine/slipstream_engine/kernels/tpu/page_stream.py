"""The attention kernel's DMA pipeline: which blocks a tile needs, and their copies to and from HBM.

Blocks pass through a ring of buffers. While one is computed, the next two are on their way in and
the one before is on its way out. The page table stays in HBM, and rows of it pass through a ring
in scalar memory, so its size has no limit there.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.kernels.interface import Pages
from slipstream_engine.kernels.tpu.blocking import RING, Blocking

Ref = Any  # Pallas's references have no public type.
Scalar = Any  # An int32 that is known only when the kernel runs.

# A short sequence takes less time than a copy's latency, so one block ahead is not enough.
_AHEAD = RING - 2


class Schedule(NamedTuple):
    """The step, in scalar memory."""

    starts: Ref  # [spans + 1]
    positions: Ref  # [tokens]
    first_spans: Ref  # [tiles] the first span with a token in each tile
    end_spans: Ref  # [tiles] and one past the last


class Item(NamedTuple):
    """One block of the context of a span, for those of its tokens that lie in the tile."""

    span: Scalar
    block: Scalar
    token: Scalar  # The first of those tokens, counted within the tile.
    first: Scalar  # The position of the first of those tokens.
    end: Scalar  # One past the position of the last.
    oldest: Scalar  # No key before this position is fetched.


class Rings(NamedTuple):
    blocks: Any  # Pages of [ring, strips, kv_heads, strip, 2 * head] and [ring, pages, *scales]
    block_semaphores: Ref  # [2, ring] for entries and for scales
    in_flight: Ref  # [2, ring] how many strips, and how many pages' scales
    table_rows: Ref  # [ring, 1, table width]
    table_semaphores: Ref  # [ring]


def ring_types(blocking: Blocking, pages: Pages, table_width: int) -> Rings:
    entries, scales = pages
    strips, page_count = blocking.block // blocking.strip, blocking.block // blocking.page
    blocks = Pages(
        pltpu.VMEM((RING, strips, *entries.shape[2:]), entries.dtype),
        None if scales is None else pltpu.VMEM((RING, page_count, *scales.shape[1:]), scales.dtype),
    )
    return Rings(
        blocks=blocks,
        block_semaphores=pltpu.SemaphoreType.DMA((2, RING)),
        in_flight=pltpu.SMEM((2, RING), jnp.int32),
        table_rows=pltpu.SMEM((RING, 1, table_width), jnp.int32),
        table_semaphores=pltpu.SemaphoreType.DMA((RING,)),
    )


def _div(count: Scalar, unit: int) -> Scalar:
    """Division for non-negative counts, which avoids the sign correction of `//`."""
    return lax.div(count, jnp.int32(unit))


def for_each(
    first: Scalar, end: Scalar, body: Callable[[Scalar], None], *, unroll: bool = False
) -> None:
    lax.fori_loop(first, end, lambda index, _: body(index), None, unroll=unroll)


@dataclass(frozen=True, kw_only=True)
class PageStream:
    """All writes have reached HBM when `run` returns, so the next tile may read them. The scheduler
    ensures that within a tile no span reads a page that another span writes."""

    blocking: Blocking
    window: int | None
    tile: Scalar
    schedule: Schedule
    table: Ref  # [spans, 1, table width] in HBM
    pages: Any  # Pages, in HBM
    rings: Rings

    def run(
        self,
        before: Callable[[], None],
        visit: Callable[[Item, Scalar], None],
        after: Callable[[], None],
    ) -> None:
        """Calls `visit` for each item in order, with the buffer that holds its older keys.
        `before` and `after` run while the first and the last copies are on their way."""
        first_span = self.schedule.first_spans[self.tile]
        end_span = self.schedule.end_spans[self.tile]
        pl.when(first_span < end_span)(lambda: self._table_copy(first_span).start())
        for buffer in range(RING):
            self.rings.in_flight[0, buffer] = 0
        before()
        State = tuple[Scalar, Item, Item]

        def iteration(state: State) -> State:
            count, coming, current = state
            pl.when(coming.span < end_span)(lambda: self._fetch(coming, count % RING, end_span))

            @pl.when(count >= _AHEAD)
            def _() -> None:
                buffer = (count - _AHEAD) % RING
                self._await_copies(buffer)
                visit(current, buffer)

            return (
                count + 1,
                self._after(coming),
                _pick(count < _AHEAD, current, self._after(current)),
            )

        start = self._first_item(first_span)
        lax.while_loop(
            lambda state: state[2].span < end_span, iteration, (jnp.int32(0), start, start)
        )
        after()
        for_each(0, RING, self._await_copies)

    def strips(self, item: Item, first: Scalar, end: Scalar) -> tuple[Scalar, Scalar]:
        """The strips of the item's block that hold these positions, numbered from position 0."""
        strip, per_block = self.blocking.strip, self.blocking.block // self.blocking.strip
        return (
            jnp.maximum(_div(first, strip), item.block * per_block),
            jnp.minimum(_div(end + strip - 1, strip), (item.block + 1) * per_block),
        )

    def write_back(self, item: Item, buffer: Scalar) -> None:
        """Starts to store the strips that hold the item's own tokens."""
        strips = self.strips(item, item.first, item.end)
        self._start_copies(item, buffer, *strips, to_hbm=True)

    def _first_item(self, span: Scalar) -> Item:
        starts, positions = self.schedule.starts, self.schedule.positions
        # The prefetch cursor runs past the last span. Those values are never used.
        known = jnp.minimum(span, starts.shape[0] - 2)
        tile_start = self.tile * self.blocking.tile
        token = jnp.clip(starts[known] - tile_start, 0, self.blocking.tile - 1)
        end_token = jnp.minimum(starts[known + 1] - tile_start, self.blocking.tile)
        first = positions[tile_start + token]
        # One key more than the window needs, so that a page is always read before it is extended.
        oldest = jnp.int32(0) if self.window is None else jnp.maximum(first - self.window, 0)
        block = _div(oldest, self.blocking.block)
        return Item(span, block, token, first, first + end_token - token, oldest)

    def _after(self, item: Item) -> Item:
        more = (item.block + 1) * self.blocking.block < item.end
        return _pick(more, item._replace(block=item.block + 1), self._first_item(item.span + 1))

    def _fetch(self, item: Item, buffer: Scalar, end_span: Scalar) -> None:
        @pl.when(item.block == _div(item.oldest, self.blocking.block))
        def _() -> None:
            pl.when(item.span + 1 < end_span)(lambda: self._table_copy(item.span + 1).start())
            self._table_copy(item.span).wait()

        self._await_copies(buffer)  # The buffer's previous block may still be being written.
        strips = self.strips(item, item.oldest, item.first)
        self._start_copies(item, buffer, *strips, to_hbm=False)

    def _table_copy(self, span: Scalar) -> Any:
        rows, semaphores = self.rings.table_rows, self.rings.table_semaphores
        row = span % RING
        return pltpu.make_async_copy(self.table.at[span], rows.at[row], semaphores.at[row])

    def _start_copies(
        self, item: Item, buffer: Scalar, first: Scalar, end: Scalar, *, to_hbm: bool
    ) -> None:
        """Starts one DMA for each page that holds part of this range of strips."""
        blocking, rings = self.blocking, self.rings
        per_page, per_block = blocking.page // blocking.strip, blocking.block // blocking.strip

        def start(kind: int, in_hbm: Ref, in_ring: Ref) -> None:
            source, target = (in_ring, in_hbm) if to_hbm else (in_hbm, in_ring)
            pltpu.make_async_copy(source, target, rings.block_semaphores.at[kind, buffer]).start()

        def copy_page(index: Scalar) -> None:
            page = rings.table_rows[item.span % RING, 0, index]
            strip = jnp.maximum(first, index * per_page)
            count = jnp.minimum(end, (index + 1) * per_page) - strip
            start(
                0,
                self.pages.entries.at[page, pl.ds(strip - index * per_page, count)],
                rings.blocks.entries.at[buffer, pl.ds(strip - item.block * per_block, count)],
            )
            if self.pages.scales is not None:
                within = index - item.block * (blocking.block // blocking.page)
                start(1, self.pages.scales.at[page], rings.blocks.scales.at[buffer, within])

        @pl.when(first < end)
        def _() -> None:
            first_page, end_page = _div(first, per_page), _div(end + per_page - 1, per_page)
            if blocking.unroll:
                for offset in range(blocking.block // blocking.page):
                    index = first_page + offset
                    pl.when(index < end_page)(functools.partial(copy_page, index))
            else:
                for_each(first_page, end_page, copy_page)
            rings.in_flight[0, buffer] = end - first
            rings.in_flight[1, buffer] = end_page - first_page

    def _await_copies(self, buffer: Scalar) -> None:
        """A semaphore counts bytes, so one wait of the total size stands for all the copies."""
        rings = self.rings

        @pl.when(rings.in_flight[0, buffer] > 0)
        def _() -> None:
            for kind, ring in enumerate(jax.tree.leaves(rings.blocks)):
                same_size = ring.at[buffer, pl.ds(0, rings.in_flight[kind, buffer])]
                semaphore = rings.block_semaphores.at[kind, buffer]
                pltpu.make_async_copy(same_size, same_size, semaphore).wait()
            rings.in_flight[0, buffer] = 0


def _pick(condition: Scalar, yes: Item, no: Item) -> Item:
    return Item(*(jnp.where(condition, *pair) for pair in zip(yes, no, strict=True)))
