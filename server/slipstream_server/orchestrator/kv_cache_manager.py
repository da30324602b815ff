"""Decides which pages of the KV cache each sequence holds.

Every model has the pages of full attention, which are kept here. Sliding windows and recurrent
states are each a `CacheGroup`, and a sequence starts or grows only if all of them have room.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from slipstream_engine.contract import Limits, Span
from slipstream_engine.sizes import ceil_div
from slipstream_server.orchestrator.cache_group import CacheGroup
from slipstream_server.orchestrator.page_pool import Claim, PagePool, take_all
from slipstream_server.orchestrator.prefix_keys import page_keys, root_key
from slipstream_server.orchestrator.sequence import Sequence
from slipstream_server.orchestrator.state_group import StateGroup
from slipstream_server.orchestrator.window_group import WindowGroup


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
        self.groups: list[CacheGroup] = []
        if limits.windows:
            self.groups.append(WindowGroup(limits, self.pool))
        if limits.state_count is not None:
            self.groups.append(StateGroup(limits, self._key if prefix_caching else None))

    @property
    def pages_in_use(self) -> int:
        """With several pools, the share of the fullest one, in the main pool's pages."""
        pools = (self.pool, *(group.pool for group in self.groups))
        return max(ceil_div(pool.in_use * self.pool.count, pool.count) for pool in pools)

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
        if (hit := self._longest_hit(keys[: len(found)])) is None:
            return None
        new = ceil_div(len(sequence.tokens), self._page_size) - hit
        claims = [group.claim(sequence, keys[:hit], spare) for group in self.groups]
        if not (taken := self._take(sequence, Claim(self.pool, found[:hit], new, spare), claims)):
            return None
        for group, own in zip(self.groups, taken[1:], strict=True):
            group.start(sequence, own, hit, len(found))
        return hit * self._page_size

    def fork(
        self, parent: Sequence, child: Sequence, *, spare: int
    ) -> list[tuple[int, int]] | None:
        """Shares the parent's full pages, and returns the copies to make of last, partial ones."""
        full, pages = parent.computed // self._page_size, self.pages(parent)
        claims = [group.claim_fork(parent, spare) for group in self.groups]
        claim = Claim(self.pool, pages[:full], len(pages) - full, spare)
        if not (taken := self._take(child, claim, claims)):
            return None
        copies = list(zip(pages[full:], taken[0][full:], strict=True))
        for group, own in zip(self.groups, taken[1:], strict=True):
            copies += group.fork(parent, child, own)
        return copies

    def append_token(self, sequence: Sequence) -> tuple[int, ...] | None:
        """Returns its pages, with room for one more token, or None if that needs a free page."""
        if self.groups and not self.reserve_chunk(sequence, 1):
            return None
        allocation = self._allocations[sequence]
        if sequence.computed >= len(allocation.pages) * self._page_size:
            if (page := self.pool.take((), 1)) is None:
                return None
            allocation.pages += page
        return allocation.pages

    def reserve_chunk(self, sequence: Sequence, tokens: int, *, spare: int = 0) -> int:
        """How many of these tokens the groups let its next span have. That may be none."""
        for group in self.groups:
            tokens = group.reserve(sequence, tokens, spare)
        return tokens

    def reserve_draft(self, sequence: Sequence, tokens: int, *, spare: int) -> int:
        """Takes pages for a draft unless fewer than `spare` would be left. Returns what fits."""
        allocation, start = self._allocations[sequence], len(sequence.tokens)
        tokens = self.reserve_chunk(sequence, 1 + tokens, spare=spare) - 1
        if (new := ceil_div(start + tokens, self._page_size) - len(allocation.pages)) > 0:
            allocation.pages += self.pool.take((), new, spare=spare) or ()
        return max(0, min(tokens, len(allocation.pages) * self._page_size - start))

    def with_groups(self, sequence: Sequence, span: Span) -> Span:
        """Adds the groups' pages and states to a span that the step will run."""
        for group in self.groups:
            span = group.fill(sequence, span)
        return span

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
        for group in self.groups:
            group.end_step()
        for sequence in running if self._prefix_caching else ():
            if sequence.computed // self._page_size > self._allocations[sequence].cached:
                self._cache_full_pages(sequence)

    def free(self, sequence: Sequence) -> None:
        """Releases its pages, if it has any. The full ones stay in the prefix cache."""
        if allocation := self._allocations.get(sequence):
            self._cache_full_pages(sequence)
            self.pool.release(allocation.pages)
            for group in self.groups:
                group.free(sequence)
            del self._allocations[sequence]

    def reset_prefix_cache(self) -> None:
        """No sequence may be running, or it would offer its pages again."""
        for pool in (self.pool, *(group.pool for group in self.groups)):
            pool.evict_all()

    def _longest_hit(self, keys: list[bytes]) -> int | None:
        """How many of these pages every group can go on after, or None to wait for a step."""
        for group in self.groups:
            if (hit := group.longest_hit(keys)) != len(keys):
                return hit and self._longest_hit(keys[:hit])
        return len(keys)

    def _take(
        self, sequence: Sequence, pages: Claim, others: list[Claim]
    ) -> list[tuple[int, ...]] | None:
        if taken := take_all([pages, *others]):
            allocation = self._allocation(sequence)
            allocation.pages, allocation.cached = taken[0], len(pages.shared)
        return taken

    def _cache_full_pages(self, sequence: Sequence) -> None:
        allocation, uncached = self._allocations[sequence], self._uncached(sequence)
        for index, key in zip(uncached, self._keys(sequence, uncached), strict=True):
            self.pool.cache(allocation.pages[index], key)
            for group in self.groups:
                group.cache(sequence, index, key)
        allocation.cached += len(uncached)

    def _uncached(self, sequence: Sequence) -> range:
        """Which of its pages are full of known tokens, and not yet offered to the prefix cache."""
        full = min(sequence.computed, len(sequence.tokens)) // self._page_size
        return range(self._allocations[sequence].cached, full if self._prefix_caching else 0)

    def _key(self, sequence: Sequence, page: int) -> bytes:
        return self._keys(sequence, range(page, page + 1))[0]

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
