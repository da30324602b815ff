"""The branches and loops of the engine's sampler, and how often a step's rows run each."""

import collections
import enum
import functools
import itertools
import math
import operator
from collections.abc import Sequence

from slipstream_engine.contract import MAX_TOP_LOGPROBS, Row
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hlo import Instruction

_THRESHOLD_BITS = 32  # The search for top-k's threshold may stop sooner.
_NEGLIGIBLE = 1e-9
_SETTINGS = operator.attrgetter("temperature", "top_k", "top_p", "min_p", "logprobs")
_STEERING = operator.attrgetter(
    "logit_bias", "presence_penalty", "frequency_penalty", "repetition_penalty"
)
_NO_STEERING = ((), 0, 0, 1)


class Section(enum.IntEnum):
    ALWAYS = enum.auto()
    DRAW = enum.auto()  # Some row has a temperature.
    TURN = enum.auto()  # One turn of rejection sampling.
    RANK = enum.auto()  # Within a turn, the test for top-k.
    TOP_K_MASS = enum.auto()  # Some row has both top-k and top-p.
    THRESHOLD_BIT = enum.auto()
    LOGPROBS = enum.auto()
    ALTERNATIVE = enum.auto()


# The compiler keeps no names, so each is known by where it is nested.
_NESTED = {
    (Section.DRAW, "conditional"): Section.TOP_K_MASS,
    (Section.DRAW, "while"): Section.TURN,
    (Section.TURN, "conditional"): Section.RANK,
    (Section.TOP_K_MASS, "while"): Section.THRESHOLD_BIT,
    (Section.LOGPROBS, "while"): Section.ALTERNATIVE,
}


def section_within(outer: Section, control: Instruction) -> Section | None:
    if (outer, control.opcode) != (Section.ALWAYS, "conditional"):
        return _NESTED.get((outer, control.opcode))
    lists_alternatives = any(x.shape[1:] == (MAX_TOP_LOGPROBS,) for x in control.results)
    return Section.LOGPROBS if lists_alternatives else Section.DRAW


def section_runs(rows: Sequence[Row], vocab: int) -> dict[Section, float]:
    """The expected number of times, for a flat distribution. None rejects more draws."""
    if {_STEERING(row.sampling) for row in rows} - {_NO_STEERING}:
        raise SetupError("a step with penalties or a logit bias has no price")
    runs = dict.fromkeys(Section, 0.0) | {Section.ALWAYS: 1.0}
    shares: collections.Counter[float] = collections.Counter()  # Of the rows that cut.
    alike = collections.Counter([(_SETTINGS(row.sampling), row.target is None) for row in rows])
    ranks = False
    for ((temperature, top_k, top_p, min_p, logprobs), picks), count in alike.items():
        if logprobs is not None:
            runs[Section.LOGPROBS] = 1
            runs[Section.ALTERNATIVE] = max(runs[Section.ALTERNATIVE], logprobs)
        if not picks or temperature == 0 or top_k == 1:
            continue
        runs[Section.DRAW] = 1
        cuts_k = 0 < top_k < vocab
        ranks |= cuts_k
        if cuts_k and top_p < 1:
            runs[Section.TOP_K_MASS], runs[Section.THRESHOLD_BIT] = 1, _THRESHOLD_BITS
        # Min-p does worst when it keeps one token, and all the others fall just short.
        share = min(top_p * (top_k / vocab if cuts_k else 1), 1 / (1 + min_p * vocab))
        if share < 1:
            shares[max(share, 1 / vocab)] += count
    if runs[Section.DRAW]:
        runs[Section.TURN] = expected_turns(frozenset(shares.items()))
    if ranks:
        runs[Section.RANK] = runs[Section.TURN] - 1
    return runs


@functools.lru_cache(4096)
def expected_turns(cuts: frozenset[tuple[float, int]]) -> float:
    """From pairs of the share of probability that a row keeps, and how many rows keep that share.

    Each draw is from the tokens above the last, so it multiplies the mass above by a uniform
    number. The draws that are rejected before that mass falls below the share are then Poisson,
    with mean -log(share). The loop runs until its unluckiest row is done, and takes a turn for the
    first draw, one for each rejection, and one to accept. With no cut, the first draw stands.
    """
    if not cuts:
        return 1.0
    turns = 2.0
    at_most = dict.fromkeys(cuts, 0.0)
    for rejections in itertools.count():
        for share, rows in cuts:
            poisson = share * (-math.log(share)) ** rejections / math.factorial(rejections)
            at_most[share, rows] += poisson
        more = 1 - math.prod(chance**rows for (_, rows), chance in at_most.items())
        turns += more
        if more < _NEGLIGIBLE:
            break
    return turns
