"""Divides the cache's memory among its pools: pages, windowed pages and recurrent states."""

import bisect
import dataclasses
import operator
from dataclasses import dataclass

from slipstream_engine.contract import CacheCounts, Limits
from slipstream_engine.weights.model import Model, device_bytes


@dataclass(frozen=True)
class CacheSizes:
    limits: Limits  # Its pools are still empty.
    unit_bytes: CacheCounts  # Of one page or state of each pool, on one device.

    @staticmethod
    def of(model: Model, limits: Limits) -> "CacheSizes":
        units = (CacheCounts(1, 0, 0), CacheCounts(0, 1, 0), CacheCounts(0, 0, 1))
        sizes = (device_bytes(model.cache_types(with_pools(limits, unit))) for unit in units)
        return CacheSizes(limits, CacheCounts(*sizes))

    def bytes_of(self, counts: CacheCounts) -> int:
        return sum(map(operator.mul, counts, self.unit_bytes))

    def sequence_bytes(self, length: int) -> int:
        return self.bytes_of(self._peak(length))

    def divide(self, budget: int, ceiling: int, reserved: int, typical: int) -> Limits:
        """Spends `budget`, or up to `ceiling` if the longest sequence needs that. The context is
        shortened to what the pools then hold, since preemption can always make progress only if one
        longest sequence fits.

        The other pools take what lets them run out together with the pages on sequences of
        `typical` tokens, as long as one of `reserved` tokens still fits.
        """
        limits, page_bytes = self.limits, self.unit_bytes.pages
        fitting = bisect.bisect(
            range(1, limits.max_model_len + 1), ceiling, key=self.sequence_bytes
        )
        fewest_pages = self._peak(min(fitting, max(reserved, typical))).pages
        least, most = self._peak(fitting)._replace(pages=fewest_pages), self._most()
        usual = limits.needs(min(typical, limits.max_model_len))
        usual = usual._replace(states=2 * usual.states)  # The prefix cache keeps one for each, too.
        sequences = budget / self.bytes_of(usual)
        others = [
            max(least[pool], min(int(sequences * usual[pool]), most[pool])) for pool in (1, 2)
        ]
        beside_pages = ceiling - least.pages * page_bytes
        if (wanted := self.bytes_of(CacheCounts(0, *others))) > beside_pages:
            needed = self.bytes_of(least._replace(pages=0))
            share = (beside_pages - needed) / (wanted - needed)
            pairs = zip(least[1:], others, strict=True)
            others = [low + int(share * (high - low)) for low, high in pairs]

        pages, spent = most.pages, self.bytes_of(CacheCounts(0, *others))
        if page_bytes:  # Where every layer has a window, these pages are only names for prefixes.
            pages = max((budget - spent) // page_bytes, self._peak(fitting).pages)
            pages = min(pages, (ceiling - spent) // page_bytes)
        limits = with_pools(limits, CacheCounts(pages, *others))
        lengths = range(1, limits.max_model_len + 1)
        longest = bisect.bisect(lengths, False, key=lambda x: not limits.sequences_that_fit(x))
        return dataclasses.replace(limits, max_model_len=longest)

    def most_bytes(self) -> int:
        """No load could use more."""
        return self.bytes_of(self._most())

    def _most(self) -> CacheCounts:
        limits = self.limits
        pages, window_pages, states = (
            limits.max_sequences * count for count in self._peak(limits.max_model_len)
        )
        return CacheCounts(pages, window_pages, 2 * states)

    def _peak(self, length: int) -> CacheCounts:
        return self.limits.needs(length, self.limits.max_step_tokens)


def with_pools(limits: Limits, counts: CacheCounts) -> Limits:
    """A pool that the model lacks stays absent."""
    windows = limits.windows
    if windows and windows.page_count is not None:
        windows = dataclasses.replace(windows, page_count=counts.window_pages)
    states = None if limits.state_count is None else counts.states
    return dataclasses.replace(limits, page_count=counts.pages, windows=windows, state_count=states)
