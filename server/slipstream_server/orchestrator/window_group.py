"""The pages of the layers with a sliding window. A sequence gives back those behind its window.

They go to the prefix cache like any others. A later prompt can go on after a prefix if the cache
still has the last window of it.
"""

from dataclasses import dataclass

import msgspec

from slipstream_engine.contract import Limits, Span
from slipstream_engine.sizes import ceil_div
from slipstream_server.orchestrator.page_pool import Claim, PagePool
from slipstream_server.orchestrator.sequence import Sequence


@dataclass(slots=True)
class _Held:
    first: int  # The index, in the sequence, of the first page that it holds.
    pages: tuple[int, ...]  # From there on, one for each group of layers in turn.


class WindowGroup:
    """A `CacheGroup` for all windowed groups of layers, since they move together."""

    def __init__(self, limits: Limits, shared_pool: PagePool) -> None:
        assert limits.windows
        own = limits.windows.page_count
        self.pool = shared_pool if own is None else PagePool(own, negative_ids=True)
        self._limits, self._page_size, self._groups = (
            limits,
            limits.page_size,
            limits.windows.groups,
        )
        self._most = limits.window_span(limits.max_step_tokens)
        self._held: dict[Sequence, _Held] = {}

    def longest_hit(self, keys: list[bytes]) -> int:
        hit = len(keys)
        for index in reversed(range(hit)):
            if index < self._first(hit):
                break
            if len(self.pool.find(self._own_keys(keys[index]))) < self._groups:
                hit = index
        return hit

    def claim(self, sequence: Sequence, keys: list[bytes], spare: int) -> Claim:
        first, groups = self._first(len(keys)), self._groups
        shared = self.pool.find(own for key in keys[first:] for own in self._own_keys(key))
        new = self._wanted(sequence, first) - len(keys)
        return Claim(self.pool, shared, new * groups, spare * groups)

    def start(self, sequence: Sequence, taken: tuple[int, ...], hit: int, common: int) -> None:
        self._held[sequence] = _Held(self._first(hit), taken)

    def claim_fork(self, parent: Sequence, spare: int) -> Claim:
        shared, partial = self._inherited(parent)
        return Claim(self.pool, shared, len(partial), spare * self._groups)

    def fork(
        self, parent: Sequence, child: Sequence, taken: tuple[int, ...]
    ) -> list[tuple[int, int]]:
        shared, partial = self._inherited(parent)
        self._held[child] = _Held(self._limits.first_window_page(parent.computed), taken)
        return list(zip(partial, taken[len(shared) :], strict=True))

    def reserve(self, sequence: Sequence, tokens: int, spare: int = 0) -> int:
        held, groups, start = self._held[sequence], self._groups, sequence.computed
        if behind := (self._limits.first_window_page(start) - held.first) * groups:
            # The oldest are the least likely to end a prefix, so they are to be evicted first.
            self.pool.release(held.pages[:behind][::-1])
            held.first, held.pages = held.first + behind // groups, held.pages[behind:]
        # A prompt takes back at once what it released, so that it is not starved between chunks.
        wanted = max(self._wanted(sequence, held.first), ceil_div(start + tokens, self._page_size))
        end = held.first + len(held.pages) // groups
        while end < wanted and (taken := self.pool.take((), groups, spare=spare * groups)):
            held.pages, end = held.pages + taken, end + 1
        return min(tokens, end * self._page_size - start)

    def fill(self, sequence: Sequence, span: Span) -> Span:
        held, end = self._held[sequence], ceil_div(span.start + len(span.tokens), self._page_size)
        pages = held.pages[: (end - held.first) * self._groups]
        return msgspec.structs.replace(span, window_pages=pages)

    def cache(self, sequence: Sequence, index: int, key: bytes) -> None:
        held = self._held[sequence]
        if (at := (index - held.first) * self._groups) >= 0:
            for page, own in zip(held.pages[at:], self._own_keys(key), strict=False):
                self.pool.cache(page, own)

    def end_step(self) -> None:
        """Pages are given back at a sequence's next span, since this step still reads them."""

    def free(self, sequence: Sequence) -> None:
        if held := self._held.pop(sequence, None):
            self.pool.release(held.pages)

    def _first(self, prefix: int) -> int:
        return self._limits.first_window_page(prefix * self._page_size)

    def _wanted(self, sequence: Sequence, first: int) -> int:
        """The end of the pages for its known tokens, as far as one step can get."""
        return min(ceil_div(len(sequence.tokens), self._page_size), first + self._most)

    def _inherited(self, parent: Sequence) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The parent's full pages that its next span reads, and its partial ones."""
        held, position = self._held[parent], parent.computed
        first, full = (
            (index - held.first) * self._groups
            for index in (self._limits.first_window_page(position), position // self._page_size)
        )
        return held.pages[first:full], held.pages[full:]

    def _own_keys(self, key: bytes) -> list[bytes]:
        return [key + group.to_bytes(2) for group in range(self._groups)]
