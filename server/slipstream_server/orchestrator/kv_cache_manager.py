"""Decides which pages of the KV cache each sequence holds. Only this module changes that."""

from collections.abc import Iterable
from dataclasses import dataclass

from slipstream_engine.contract import Limits
from slipstream_engine.sizes import ceil_div
from slipstream_server.orchestrator.page_pool import PagePool
from slipstream_server.orchestrator.prefix_keys import page_keys, root_key
from slipstream_server.orchestrator.sequence import Sequence


@dataclass(slots=True)
class _Allocation:
    keys: list[bytes]  # The root comes first, and then a key for each page hashed so far.
    pages: tuple[int, ...] = ()
    cached: int = 0  # So many of the pages have been offered to the prefix cache.
    drafted: int = 0  # So many tokens have keys in the draft model's cache.


class KVCacheManager:
    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.page_count)
        self._page_size = limits.page_size
        self._prefix_caching = prefix_caching
        # A waiting sequence may have an entry too, so that its prompt is hashed only once.
        self._allocations: dict[Sequence, _Allocation] = {}
        self._filling: set[bytes] = set()  # The step being planned completes these prompt pages.

    def pages(self, sequence: Sequence) -> tuple[int, ...]:
        return self._allocations[sequence].pages

    def allocate(self, sequence: Sequence, *, spare: int) -> int | None:
        """Takes pages for all its tokens, and returns how many tokens the prefix cache had.

        It returns None if the sequence must wait, as when fewer than `spare` pages would be left.
        """
        reusable = sequence.reusable_tokens // self._page_size if self._prefix_caching else 0
        keys = self._keys(sequence, range(reusable))
        found = self.pool.find(keys)
        # Prompts that arrive together often start alike. If the later ones wait for one step,
        # their common prefix is computed only once.
        if len(found) < len(keys) and keys[len(found)] in self._filling:
            return None
        new = ceil_div(len(sequence.tokens), self._page_size) - len(found)
        if not self._take(sequence, found, new, spare):
            return None
        return len(found) * self._page_size

    def fork(
        self, parent: Sequence, child: Sequence, *, spare: int
    ) -> list[tuple[int, int]] | None:
        """Shares the parent's full pages, and returns the copy to make of a last, partial page."""
        full, pages = parent.computed // self._page_size, self.pages(parent)
        if not self._take(child, pages[:full], len(pages) - full, spare):
            return None
        return list(zip(pages[full:], self.pages(child)[full:], strict=True))

    def append_token(self, sequence: Sequence) -> tuple[int, ...] | None:
        """Returns its pages, with room for one more token, or None if that needs a free page."""
        allocation = self._allocations[sequence]
        if sequence.computed >= len(allocation.pages) * self._page_size:
            if (page := self.pool.take((), 1)) is None:
                return None
            allocation.pages += page
        return allocation.pages

    def reserve_draft(self, sequence: Sequence, tokens: int, *, spare: int) -> int:
        """Takes pages for a draft unless fewer than `spare` would be left. Returns what fits."""
        allocation, start = self._allocations[sequence], len(sequence.tokens)
        if (new := ceil_div(start + tokens, self._page_size) - len(allocation.pages)) > 0:
            allocation.pages += self.pool.take((), new, spare=spare) or ()
        return max(0, min(tokens, len(allocation.pages) * self._page_size - start))

    def drafted_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens the draft model has computed, for it or for a shared prefix."""
        allocation = self._allocations[sequence]
        for index in range(allocation.drafted // self._page_size, len(allocation.pages)):
            if allocation.pages[index] not in self.pool.drafted:
                break
            allocation.drafted = (index + 1) * self._page_size
        return allocation.drafted

    def mark_drafted(self, sequence: Sequence, tokens: int) -> None:
        allocation, size = self._allocations[sequence], self._page_size
        self.pool.drafted.update(allocation.pages[allocation.drafted // size : tokens // size])
        allocation.drafted = tokens

    def mark_filling(self, sequence: Sequence) -> None:
        """Notes the pages that the sequence completes in the step being planned."""
        self._filling.update(self._keys(sequence, self._uncached(sequence)))

    def end_step(self, running: Iterable[Sequence]) -> None:
        """Offers the step's full pages to the prefix cache.

        This waits until the plan is complete, so that no span reads a page which another span
        writes in the same step.
        """
        self._filling.clear()
        for sequence in running if self._prefix_caching else ():
            if sequence.computed // self._page_size > self._allocations[sequence].cached:
                self._cache_full_pages(sequence)

    def free(self, sequence: Sequence) -> None:
        """Releases its pages, if it has any. The full ones stay in the prefix cache."""
        if allocation := self._allocations.get(sequence):
            self._cache_full_pages(sequence)
            self.pool.release(allocation.pages)
            del self._allocations[sequence]

    def _take(self, sequence: Sequence, shared: Iterable[int], new: int, spare: int) -> bool:
        if (pages := self.pool.take(tuple(shared), new, spare=spare)) is None:
            return False
        allocation = self._allocation(sequence)
        allocation.pages, allocation.cached = pages, len(pages) - new
        return True

    def _cache_full_pages(self, sequence: Sequence) -> None:
        allocation, uncached = self._allocations[sequence], self._uncached(sequence)
        for index, key in zip(uncached, self._keys(sequence, uncached), strict=True):
            self.pool.cache(allocation.pages[index], key)
        allocation.cached += len(uncached)

    def _uncached(self, sequence: Sequence) -> range:
        """Which of its pages are full of known tokens, and not yet offered to the prefix cache."""
        full = min(sequence.computed, len(sequence.tokens)) // self._page_size
        return range(self._allocations[sequence].cached, full if self._prefix_caching else 0)

    def _keys(self, sequence: Sequence, pages: range) -> list[bytes]:
        keys, size = self._allocation(sequence).keys, self._page_size
        keys += page_keys(
            keys[-1], sequence.tokens[(len(keys) - 1) * size : pages.stop * size], size
        )
        return keys[1 + pages.start : 1 + pages.stop]

    def _allocation(self, sequence: Sequence) -> _Allocation:
        if sequence not in self._allocations:
            root = root_key(sequence.request, is_long=sequence.is_long)
            self._allocations[sequence] = _Allocation([root])
        return self._allocations[sequence]
