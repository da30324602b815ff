"""Estimates which draft tokens will be accepted, and chooses those that are worth their time."""

from collections.abc import Sequence
from typing import NamedTuple

from slipstream_engine.contract import Speculation

_PRIOR_TRIALS = 2  # The first guess weighs as much as this many trials.
_KEPT = 0.96  # Each trial leaves this share of the weight of those before it.
_KEPT_UNTRIED = 0.99  # A step without a trial leaves this share, so failed trials stay rare.


class Acceptance:
    """The recent share of a drafter's tokens that one sequence has accepted."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._trials = 0.0

    @property
    def chance(self) -> float:
        return (self._hits + self._prior * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)

    def record(self, is_hit: bool) -> None:
        self.fade(_KEPT)
        self._hits += is_hit
        self._trials += 1

    def fade(self, kept: float = _KEPT_UNTRIED) -> None:
        """Moves back towards the prior, so that a drafter which was dropped gets another try."""
        self._hits *= kept
        self._trials *= kept


class Offer(NamedTuple):
    """What a drafter could give one sequence."""

    length: int
    first: float  # The chance that the first token is accepted.
    later: float  # The chance for each later one, given those before it.
    needs_model: bool = False


def draft_lengths(
    offers: Sequence[Offer], decodes: int, room: int, costs: Speculation
) -> list[int]:
    """How much to take of each offer, and `room` tokens at most, for the most tokens in a time.

    The likeliest tokens are tried first. Time is counted in steps of one token.
    """
    candidates = [
        (offer.first * offer.later**depth, depth, index)
        for index, offer in enumerate(offers)
        for depth in range(offer.length)
    ]
    candidates.sort(key=lambda candidate: -candidate[0])
    token_time, draft_step_time = 1 / costs.doubling_tokens, costs.draft_step_cost or 0
    tokens, time = float(decodes), 1 + (decodes - 1) * token_time
    best_rate, taken, draft_steps = tokens / time, 0, 0
    time += costs.wait_cost
    for count, (chance, depth, index) in enumerate(candidates[:room], 1):
        tokens += chance
        time += token_time
        if offers[index].needs_model:  # All sequences share each step of the draft model.
            time += draft_step_time * (1 if depth == draft_steps else token_time)
            draft_steps = max(draft_steps, depth + 1)
        if tokens / time > best_rate:
            best_rate, taken = tokens / time, count
    lengths = [0] * len(offers)
    for _, _, index in candidates[:taken]:
        lengths[index] += 1
    return lengths
