"""How much work the sampler is expected to do in a step on a TPU, by the options of its rows.

This follows the code in `sampling/`, and a test compares it with a count of what that code does. It
includes the work on small arrays, and assumes that none stays in vector memory. Sizes are in
float32 numbers that are read or written for one row.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slipstream_engine.contract import Sampling
from slipstream_engine.sampling.sizes import BIASES_AT_ONCE, RUN, RUNS_AT_ONCE, SHORTLIST, TILE_ROWS
from slipstream_engine.sizes import ceil_div, round_up

# A merge compares all pairs and then places them. Eight comparisons cost as much as one number.
_MERGE = (RUN + SHORTLIST) * (RUN + 3 * SHORTLIST) / 8 + 7 * RUN
# The counts are half as wide as the logits, and are gathered, written out and read again.
_COUNTS = 1.5
_NEGLIGIBLE = 1e-4

# These four were fitted to SmolLM2's logits on prose, which are flatter than a large model's.
_SETTLED_SHARE = 0.93  # The share of draws within top-p that need no extra pass to confirm.
_MIN_P_REJECTIONS = 3  # At temperature 1, for each unit of the square root of min-p.
_TOP_K_REJECTIONS = 0.35  # At temperature 1, for a k beyond the shortlist.
_BISECTIONS = 26  # The mean number of passes to find the k-th logit, of at most 32.


class SamplerWork(NamedTuple):
    """Both figures are expectations, for a real model's logits."""

    passes: float  # One pass reads or writes the float32 logits of the whole bucket once.
    all_reduces: float  # Each carries at most 128 numbers a row.


def sampler_work(
    sampling: Sampling, rows: int, bucket: int, vocab_size: int, shards: int = 1
) -> SamplerWork:
    """The work of a step in which `rows` rows, of a bucket of that size, have these options.

    The other rows are greedy, and these rows are assumed to be spread over as many blocks as
    possible. For top-k, each shard reads as many runs as an unsharded model, so a larger share.
    """
    step = _SamplerStep(sampling, rows, bucket, ceil_div(vocab_size, shards * RUN), shards)
    parts = [*step.greedy(), *step.logprobs()]
    top_k = sampling.top_k if sampling.top_k < vocab_size else 0
    if sampling.temperature and top_k != 1:
        parts += step.shortlist(top_k) if 0 < top_k <= SHORTLIST else step.rejection(top_k)
    return SamplerWork(
        sum(part.numbers for part in parts) / step.vocab, sum(part.all_reduces for part in parts)
    )


class _Part(NamedTuple):
    numbers: float  # The mean over the bucket's rows.
    all_reduces: float = 0


@dataclass(frozen=True)
class _SamplerStep:
    sampling: Sampling
    rows: int
    bucket: int
    runs: int  # On one shard.
    shards: int

    @property
    def vocab(self) -> int:
        return self.runs * RUN

    def greedy(self) -> Iterator[_Part]:
        yield _Part(self.vocab + 3 * self.runs + 7 * RUN, 3)
        if self.sampling.needs_processors:
            yield _Part(
                self._blocks() * self.vocab * self._processor_cost + 3 * self.runs + 32 * RUN
            )

    def logprobs(self) -> Iterator[_Part]:
        if (alternatives := self.sampling.logprobs) is not None:
            # With logits processors, the raw logits' maxima take a pass of their own.
            passes = 2 if self.sampling.needs_processors else 1
            yield _Part(passes * (self._blocks() * self.vocab + 3 * self.runs) + 4 * RUN, 3)
            yield _Part(alternatives * (4 * self.runs + 8 * RUN), 3 * alternatives)

    def shortlist(self, k: int) -> Iterator[_Part]:
        """Top-k works on the whole bucket, for as many rounds as its slowest row needs."""
        entering = [k]
        if self.runs > RUNS_AT_ONCE:
            padded = round_up(self.runs, RUN)
            merges = min(self._most_in_a_lane(min(k, self.runs)), padded // RUN)
            yield _Part(2 * padded + _rounds(merges, padded))
            # Each part's runs hold about twice as many of the first tokens as they must.
            later = range(RUNS_AT_ONCE, k, RUNS_AT_ONCE)
            entering += [(k - done) // 2 for done in later]
        gathered = min(self.runs, RUNS_AT_ONCE) * RUN
        processors = 2 + self._processor_cost if self.sampling.needs_processors else 0
        for tokens in entering:
            merges = self._most_in_a_lane(tokens)
            yield _Part((2 + processors) * gathered + _rounds(merges, gathered), 2 * (merges + 1))
        yield _Part(SHORTLIST**2 / 8 + 8 * SHORTLIST)

    def rejection(self, k: int) -> Iterator[_Part]:
        """Rejection sampling loops until the last row is done, and reads only unresolved blocks.

        Each draw is from the tokens above the last, so it multiplies the mass above by a uniform
        number. The rejections until that falls below a share s are Poisson, with mean -log(s).
        """
        sampling, read = self.sampling, self.vocab * (1 + self._processor_cost)
        temperature_factor = min(sampling.temperature, 10) ** 3
        mean = _MIN_P_REJECTIONS * math.sqrt(sampling.min_p) * temperature_factor
        tests_rank = k > 0 and sampling.top_p == 1
        if tests_rank:
            mean = max(mean, _TOP_K_REJECTIONS * temperature_factor)
        elif k:
            yield _Part(_BISECTIONS * self._blocks() * read, _BISECTIONS)
        if sampling.top_p < 1:
            mean = max(mean, -math.log(max(sampling.top_p * _SETTLED_SHARE, 1 / self.vocab)))
        small = 10 * self.runs + (36 if sampling.needs_processors else 12) * RUN
        # Only a pass can show that top-k keeps a draw, and counting the rank takes a second one.
        yield _Part(self._blocks() * read + small, 5)
        tail = [*_poisson_tail(min(mean, math.log(self.vocab * self.shards)))]
        for unresolved in [1.0, *tail] if tests_rank else tail:
            chance = 1 - (1 - unresolved) ** self.rows
            numbers = (1 + tests_rank) * self._blocks(unresolved) * read + chance * small
            yield _Part(numbers, chance * (5 + tests_rank))

    @property
    def _processor_cost(self) -> float:
        """The extra numbers that logits processors move for each logit that is read."""
        if iterations := ceil_div(len(self.sampling.logit_bias), BIASES_AT_ONCE):
            return _COUNTS + 2 + 4 * iterations  # A copy of the logits, and an array per iteration.
        return _COUNTS * self.sampling.penalizes

    def _blocks(self, chance: float = 1) -> float:
        """The share of the blocks that are read, if each of the rows needs it with this chance."""
        blocks = self.bucket // math.gcd(self.bucket, TILE_ROWS)
        holding = min(self.rows, blocks)
        return holding / blocks * (1 - math.pow(1 - chance, self.rows / holding))

    def _most_in_a_lane(self, tokens: int) -> float:
        """The expected count in the fullest lane, if each row's `tokens` fall at random."""
        lanes = RUN * self.rows
        tail = _poisson_tail(tokens / RUN, _NEGLIGIBLE / lanes)
        return min(tokens, sum(1 - (1 - chance) ** lanes for chance in tail))


def _rounds(merges: float, candidates: int) -> float:
    """Each round reads the candidates twice, and the last one finds nothing to merge."""
    return (merges + 1) * (2 * candidates + 10 * RUN) + merges * _MERGE


def _poisson_tail(mean: float, negligible: float = _NEGLIGIBLE**2) -> Iterator[float]:
    """The chances of at least 1, 2, and so on."""
    tail, exactly = 1.0, math.exp(-mean)
    for count in itertools.count(1):
        tail -= exactly
        if tail < negligible:
            return
        yield tail
        exactly *= mean / count
