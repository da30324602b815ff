"""How many experts a step's tokens choose, if every token chooses uniformly and independently.

That is an assumption. A trained router has favourites, so a real step reads fewer experts, and
loads the chips that hold whole ones less evenly.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

UNIFORM_ROUTING = {
    "uniform routing": "each token is assumed to choose its experts at random; a trained router "
    "reads fewer of them, and loads them less evenly"
}


class ExpertShare(NamedTuple):
    """A layer's experts, and how a replica's chips share them."""

    total: int
    per_token: int
    per_chip: int  # If that is all of them, each chip has a part of each one's width.


def share_read(total: int, per_token: int, tokens: int) -> float:
    """The expected share of a layer's experts that at least one token chooses."""
    return 1 - (1 - per_token / total) ** tokens


@functools.lru_cache(2**14)
def busiest_tiles(share: ExpertShare, tokens: int, tile: int) -> float:
    """The expected tiles of a layer on the chip that has the most, for which the others wait."""
    loads = _binomial(tokens, share.per_token / share.total)
    of_expert = np.bincount(-(-np.arange(tokens + 1) // tile), loads)  # The chance of each count.
    if share.per_chip == share.total:
        return share.total * float(of_expert @ np.arange(len(of_expert)))
    # Experts count as independent, although a token that chooses one has a choice less for others.
    of_chip = functools.reduce(np.convolve, [of_expert] * share.per_chip)
    most = float((1 - np.cumsum(of_chip) ** (share.total // share.per_chip)).sum())
    return max(most, min(tokens, 1))


def _binomial(trials: int, chance: float) -> NDArray[np.float64]:
    """The chance of each number of successes, [trials + 1]."""
    counts = np.arange(trials + 1)
    if chance == 1:
        return np.where(counts == trials, 1.0, 0.0)
    factorials = np.cumsum(np.log(np.maximum(counts, 1)))  # As logarithms.
    ways = factorials[-1] - factorials - factorials[::-1]
    chances: NDArray[np.float64] = np.exp(
        ways + counts * np.log(chance) + counts[::-1] * np.log1p(-chance)
    )
    return chances
