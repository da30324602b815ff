"""The states of the recurrent layers. One state stands for a whole prefix, and cannot be rewound.

A span may read one state and write another, so nothing is ever copied. To keep a snapshot for the
prefix cache, a sequence leaves its state where it is and goes on in a new one. The choices of a
prompt share a state in the same way.

Snapshots lie at page edges, where prefixes have keys. A prompt's chunks are cut to end at two: near
its end, for the next turn of a chat, and where it parts from an earlier prompt, as after a common
system prompt. One that is scored from an offset has a third before that, for the other choices of
its context. An answer keeps only its latest edge, which also serves after a preemption.
"""

from dataclasses import dataclass

import msgspec

from slipstream_engine.contract import Limits, Span
from slipstream_server.orchestrator.cache_group import KeyOf
from slipstream_server.orchestrator.page_pool import Claim, PagePool
from slipstream_server.orchestrator.sequence import Sequence

# A chat template ends a prompt with tokens, such as <think>, that the next turn's prompt lacks.
_UNSTABLE_TOKENS = 8


@dataclass(slots=True)
class _Held:
    own: int  # Its next span writes this one.
    shared: int | None = None  # Its next span reads this one, in place of its own.
    stops: tuple[int, ...] = ()  # The positions of the snapshots that it cuts chunks for.
    latest: bytes | None = None  # The key of the snapshot that its next one replaces.


class StateGroup:
    """A `CacheGroup`. Without `key_of`, the prefix cache is off."""

    def __init__(self, limits: Limits, key_of: KeyOf | None) -> None:
        self.pool = PagePool(limits.pools.states)
        self._page_size, self._key_of = limits.page_size, key_of
        self._held: dict[Sequence, _Held] = {}
        self._read: list[int] = []  # The step being planned is the last to read these.
        self._coming: set[bytes] = set()  # And it ends a chunk at these snapshots.

    def longest_hit(self, keys: list[bytes]) -> int | None:
        for hit in range(len(keys), 0, -1):
            if self.pool.find([keys[hit - 1]]):
                return hit
            if keys[hit - 1] in self._coming:
                return None
        return 0

    def claim(self, sequence: Sequence, keys: list[bytes], spare: int) -> Claim:
        return Claim(self.pool, self.pool.find(keys[-1:]), 1)

    def start(self, sequence: Sequence, taken: tuple[int, ...], hit: int, common: int) -> None:
        last = (len(sequence.tokens) - _UNSTABLE_TOKENS) // self._page_size
        context = sequence.scored // self._page_size if sequence.is_scoring else 0
        edges = {common, last, context}
        stops = sorted(x * self._page_size for x in edges if x > hit and self._key_of)
        self._held[sequence] = _Held(taken[-1], taken[0] if hit else None, tuple(stops))

    def claim_fork(self, parent: Sequence, spare: int) -> Claim:
        held = self._held[parent]
        if held.shared is None:  # The parent needs a new state too.
            return Claim(self.pool, (held.own,), 2)
        return Claim(self.pool, (held.shared,), 1)

    def fork(
        self, parent: Sequence, child: Sequence, taken: tuple[int, ...]
    ) -> list[tuple[int, int]]:
        shared, own, *parents = taken
        self._held[child] = _Held(own, shared)
        if parents:
            self._held[parent].own, self._held[parent].shared = parents[0], shared
        return []

    def reserve(self, sequence: Sequence, tokens: int, spare: int = 0) -> int:
        start = sequence.computed
        return min([tokens, *(stop - start for stop in self._held[sequence].stops if stop > start)])

    def fill(self, sequence: Sequence, span: Span) -> Span:
        held, (pages, offset) = self._held[sequence], divmod(span.start, self._page_size)
        if self._key_of and pages and not offset and held.shared is None:
            self._snapshot(held, self._key_of(sequence, pages - 1), span.start in held.stops)
        if self._key_of and (end := span.start + len(span.tokens)) in held.stops:
            self._coming.add(self._key_of(sequence, end // self._page_size - 1))
        read = held.own
        if held.shared is not None:
            read, held.shared = held.shared, None
            self._read.append(read)
        return msgspec.structs.replace(span, states=(read, held.own))

    def cache(self, sequence: Sequence, index: int, key: bytes) -> None:
        """A snapshot is offered by `fill`, since the state has moved on when a page is."""

    def end_step(self) -> None:
        self.pool.release(self._read)
        self._read.clear()
        self._coming.clear()

    def free(self, sequence: Sequence) -> None:
        if held := self._held.pop(sequence, None):
            self.pool.release([held.own] if held.shared is None else [held.own, held.shared])

    def _snapshot(self, held: _Held, key: bytes, is_stop: bool) -> None:
        """An earlier step wrote the state, so other spans of this one may already read it."""
        if self.pool.find([key]):
            return
        if held.latest:
            self.pool.evict(held.latest)
        if taken := self.pool.take((), 1):
            self.pool.cache(held.own, key)
            held.shared, held.own, held.latest = held.own, taken[0], None if is_stop else key
