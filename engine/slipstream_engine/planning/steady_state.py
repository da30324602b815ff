"""A replica's speed under a constant load, in closed form.

It takes milliseconds where running the scheduler takes seconds, so it can rank many layouts. It
leaves out the host, preemptions, and the start and the end of a run.
"""

import math
import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from slipstream_engine.contract import Limits, Sampling
from slipstream_engine.planning.cost_model import CostModel, total
from slipstream_engine.planning.lengths import Lengths
from slipstream_engine.sizes import ceil_div

_POSITIONS = 8  # An answer's attention is priced at this many of its positions.


class ReplicaSpeed(NamedTuple):
    """The speed of one replica in the steady state."""

    sequences: float  # The mean number of decodes in a step.
    step_seconds: float
    requests_per_second: float

    @property
    def output_throughput(self) -> float:
        return self.sequences / self.step_seconds


class SteadyState:
    def __init__(
        self, costs: CostModel, limits: Limits, requests: Sequence[Lengths], sampling: Sampling
    ) -> None:
        self._costs, self._limits = costs, limits
        self._requests, self._sampling = requests, sampling
        self._outputs = sum(request.output for request in requests)
        self._attention = sum(self._of_prompt(x) + self._of_answer(x) for x in requests)

    @property
    def most_sequences(self) -> int:
        """How many sequences the slots and the cache hold. Long answers hold pages for longer."""
        limits = self._limits
        held = sum(
            x.output
            * statistics.fmean(
                ceil_div(at + 1 - x.shared, limits.page_size) for at in _positions(x)
            )
            for x in self._requests
        )
        each = held / self._outputs + 1  # The scheduler keeps a spare page for each sequence.
        return max(1, min(limits.max_sequences, int(limits.page_count / each)))

    def fastest(self) -> ReplicaSpeed:
        return self.at(self.most_sequences)

    def at(self, sequences: int) -> ReplicaSpeed:
        """The speed with this many requests in flight at all times."""
        costs, limits = self._costs, self._limits
        prompts = [x.prompt - x.cached for x in self._requests]
        steps = max(
            self._outputs / sequences,
            # With long prompts, the budget of tokens runs out before the slots do.
            (sum(prompts) + self._outputs) / limits.max_step_tokens,
            sum(prompts) / limits.max_prefill_beside_decodes,
        )
        decodes = max(1, round(self._outputs / steps))
        room = max(1, min(limits.max_prefill_beside_decodes, limits.max_step_tokens - decodes))
        chunks = _chunks(prompts, steps, room)
        seconds = (
            total(costs.forward(min(decodes + x, limits.max_step_tokens)) for x in chunks)
            + max(0, steps - len(chunks)) * total([costs.forward(decodes)])
            + steps * total([costs.sample(self._sampling, decodes)])
            + self._attention
        )
        return ReplicaSpeed(self._outputs / steps, seconds / steps, len(prompts) / seconds)

    def alone(self, request: Lengths) -> tuple[float, float]:
        """A request's time to first token and time per output token, on an idle replica."""
        costs, budget = self._costs, self._limits.max_step_tokens
        sample = costs.sample(self._sampling, 1)
        chunks = [
            min(budget, request.prompt - x) for x in range(request.cached, request.prompt, budget)
        ]
        first = total([sample, *map(costs.forward, chunks)]) + self._of_prompt(request)
        halfway = request.prompt + request.output // 2
        return first, total([sample, costs.forward(1), costs.attention([(halfway, 1)], 1)])

    def _of_prompt(self, request: Lengths) -> float:
        budget = self._limits.max_step_tokens
        starts = range(request.cached, request.prompt, budget)
        spans = [(start, min(budget, request.prompt - start)) for start in starts]
        return total([self._costs.attention(spans, budget)])

    def _of_answer(self, request: Lengths) -> float:
        spans = [(position, 1) for position in _positions(request)]
        seconds = total([self._costs.attention(spans, self._limits.max_step_tokens)])
        return seconds / len(spans) * (request.output - 1)


def _positions(request: Lengths) -> list[int]:
    """Positions spread evenly over the answer."""
    shares = ((index + 0.5) / _POSITIONS for index in range(_POSITIONS))
    return [request.prompt + int(share * request.output) for share in shares]


def _chunks(prompts: Sequence[int], steps: float, room: int) -> list[int]:
    """The prompt tokens of each step that has any, if the prompts come at random in `steps`."""
    rng, chunks = random.Random(0), []
    arrivals = sorted(math.floor(rng.random() * steps) for _ in prompts)
    waiting = 0
    for prompt, now, then in zip(prompts, arrivals, [*arrivals[1:], math.inf], strict=True):
        waiting += prompt
        while waiting and now < then:
            chunks.append(min(waiting, room))
            waiting, now = waiting - chunks[-1], now + 1
    return chunks
