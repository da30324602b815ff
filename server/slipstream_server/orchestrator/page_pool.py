"""Counts who holds each page of the KV cache, and finds the pages that hold a given prefix."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class PagePool:
    """A page is in use, idle (full, unheld and findable by its key) or blank.

    A pool of recurrent states works the same way.
    """

    def __init__(self, count: int, *, negative_ids: bool = False) -> None:
        self.count = count
        self._holders = [0] * count
        # It is a stack, so warm memory is reused.
        self._blank = [~page if negative_ids else page for page in reversed(range(count))]
        self._idle: OrderedDict[int, None] = OrderedDict()  # The longest idle comes first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.drafted: set[int] = set()  # The full pages that have the draft model's keys too.

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.count - self.free

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of keys, from the first, that the cache has."""
        return [self._page_of[key] for key in itertools.takewhile(self._page_of.__contains__, keys)]

    def cost(self, found: Sequence[int], new: int) -> int:
        """How many fewer pages would be free after `take`."""
        return new + sum(page in self._idle for page in found)

    def take(self, found: Sequence[int], new: int, *, spare: int = 0) -> tuple[int, ...] | None:
        """Holds the pages `found` and `new` more, unless that would leave fewer than `spare`."""
        if self.cost(found, new) + spare > self.free:
            return None
        for page in found:
            self._idle.pop(page, None)
        pages = (*found, *(self._blank_page() for _ in range(new)))
        self.drafted.difference_update(pages[len(found) :])
        for page in pages:
            self._holders[page] += 1
        return pages

    def cache(self, page: int, key: bytes) -> None:
        """Makes a full page findable, unless another with the same content already is."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def evict(self, key: bytes) -> None:
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def evict_all(self) -> None:
        for key in list(self._page_of):
            self.evict(key)

    def release(self, pages: Sequence[int]) -> None:
        # A prefix's last page goes idle first, and so is evicted first, since it is useless alone.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _blank_page(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page


class Claim(NamedTuple):
    """What a sequence needs of one pool to start."""

    pool: PagePool
    shared: Sequence[int]
    new: int
    spare: int = 0  # So many must stay free.


def take_all(claims: Sequence[Claim]) -> list[tuple[int, ...]] | None:
    """Meets every claim, or none. Several may be on one pool."""
    for pool in {claim.pool for claim in claims}:
        if sum(pool.cost(x.shared, x.new) + x.spare for x in claims if x.pool is pool) > pool.free:
            return None
    # The shared pages are held first, since taking a new one could evict them.
    shared = [claim.pool.take(claim.shared, 0) or () for claim in claims]
    return [held + (x.pool.take((), x.new) or ()) for x, held in zip(claims, shared, strict=True)]
