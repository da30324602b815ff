"""What `KVCacheManager` asks of a kind of cache that a model has beside full attention's pages.

Keys are those of a sequence's full pages, from the first. A prefix is counted in pages.
"""

from collections.abc import Callable
from typing import Protocol

from slipstream_engine.contract import Span
from slipstream_server.orchestrator.page_pool import Claim, PagePool
from slipstream_server.orchestrator.sequence import Sequence

KeyOf = Callable[[Sequence, int], bytes]  # Of the sequence's full page with this index.


class CacheGroup(Protocol):
    pool: PagePool

    def longest_hit(self, keys: list[bytes]) -> int | None:
        """The longest prefix after which it can go on, or None if a step's wait would add to it."""

    def claim(self, sequence: Sequence, keys: list[bytes], spare: int) -> Claim:
        """To go on after this prefix, and leave room for `spare` other sequences to grow."""

    def start(self, sequence: Sequence, taken: tuple[int, ...], hit: int, common: int) -> None:
        """Its claim was met. It goes on after `hit`, and has `common` with an earlier sequence."""

    def claim_fork(self, parent: Sequence, spare: int) -> Claim: ...

    def fork(
        self, parent: Sequence, child: Sequence, taken: tuple[int, ...]
    ) -> list[tuple[int, int]]:
        """Returns the pages to copy."""

    def reserve(self, sequence: Sequence, tokens: int, spare: int = 0) -> int:
        """Makes room for its next span, and returns how many of the tokens that may have."""

    def fill(self, sequence: Sequence, span: Span) -> Span:
        """Names its part of the cache in a span that the step will run."""

    def cache(self, sequence: Sequence, index: int, key: bytes) -> None:
        """The page with this index is full, and no span of the step being planned writes it."""

    def end_step(self) -> None: ...

    def free(self, sequence: Sequence) -> None: ...
