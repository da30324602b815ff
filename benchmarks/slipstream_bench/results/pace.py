"""Whether a server kept up with the rate at which requests arrived."""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from slipstream_bench.load.workload import Workload

FELL_BEHIND = "fell behind"
SHORT_RUN = "short run"

_KEPT_SHARE = 0.9  # A run that achieves this share of the rate of arrivals has kept up.
_FAR_SHARE = 0.5  # Below this share, the requests may all be slowing one another equally.
_GROWTH = 0.1  # A backlog adds more than this many seconds of waiting in each second,
_LEAST_GROWTH = 0.05  # and at least this many seconds in all.
_LEAST_IN_A_THIRD = 2


class Pace(NamedTuple):
    """One request's times, in seconds."""

    due: float  # From the start of the run.
    first_token: float
    per_token: float
    tokens: int


def pace_doubts(
    workload: Workload, chats: int, last_due: float, duration: float, paces: Iterable[Pace]
) -> dict[str, str]:
    """Every run lasts longer than its arrivals, by its last answers. So a low rate shows a backlog
    only if later requests also waited longer than earlier ones."""
    if not workload.request_rate or not 0 < last_due < _KEPT_SHARE * duration:
        return {}
    what = "chats" if workload.turns > 1 else "requests"
    rates = (
        f"{what} arrived at {chats / last_due:.3g} a second, and ended at "
        f"{chats / duration:.3g} a second"
    )
    if not _waits_grew(sorted(paces)):
        cause = "the server fell behind, or " * (last_due < _FAR_SHARE * duration)
        cause += "the run is too short to show whether that rate can be kept"
        return {SHORT_RUN: f"{rates}, so {cause}; raise --num-prompts"}
    limit = f", with --max-concurrency {workload.max_concurrency}," * bool(workload.max_concurrency)
    growth = "Its latencies would grow with a longer run"
    return {FELL_BEHIND: f"the server{limit} fell behind: {rates}. {growth}"}


def _waits_grew(paces: list[Pace]) -> bool:
    if (third := len(paces) // 3) < _LEAST_IN_A_THIRD:
        return False
    # A backlog may be a queue or a growing batch, so this times a whole answer of the usual length.
    tokens = median(x.tokens for x in paces)
    ends = paces[:third], paces[-third:]
    early, late = (median(x.first_token + x.per_token * tokens for x in end) for end in ends)
    start, stop = (median(x.due for x in end) for end in ends)
    return late - early > max(_LEAST_GROWTH, _GROWTH * (stop - start))
