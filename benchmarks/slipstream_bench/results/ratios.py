"""Whether two sets of runs differ by more than their noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CONFIDENCE = 0.95
# The order of runs alone can move a very steady figure by this much.
_SMALLEST_DIFFERENCE = 0.01


class Ratio(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # A single run has no interval.

    @property
    def differs(self) -> bool:
        if self.interval is None or abs(self.value - 1) < _SMALLEST_DIFFERENCE:
            return False
        return not self.interval[0] <= 1 <= self.interval[1]


def ratio(
    figures: Sequence[float], baseline: Sequence[float], *, paired: bool, among: int = 1
) -> Ratio:
    """The ratio of geometric means, with Student's interval on the logarithms.

    Interleaved runs are `paired` by round, which cancels a machine's drift. Others get Welch's
    interval. Each of `among` intervals is widened so that all of them hold together.
    """
    from scipy.special import stdtrit  # Late, since it is slow to import.

    ours, theirs = np.log(figures), np.log(baseline)
    middle = float(ours.mean() - theirs.mean())
    if min(len(ours), len(theirs)) < 2:
        return Ratio(math.exp(middle), None)
    samples = [ours - theirs] if paired else [ours, theirs]
    variances = [float(each.var(ddof=1)) / len(each) for each in samples]  # Variances of the means.
    margin = 0.0
    if variance := sum(variances):
        shares = zip(variances, samples, strict=True)
        freedom = 1 / sum((own / variance) ** 2 / (len(each) - 1) for own, each in shares)
        margin = stdtrit(freedom, 1 - (1 - _CONFIDENCE) / among / 2) * math.sqrt(variance)
    return Ratio(math.exp(middle), (math.exp(middle - margin), math.exp(middle + margin)))
