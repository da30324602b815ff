"""A replica's speed under a constant load, in closed form.

It takes milliseconds where running the scheduler takes seconds, so it can rank many layouts. It
leaves out the host, preemptions, and the start and the end of a run. With a drafter, it assumes
that every sequence always has a draft, of the length that is fastest.
"""

import functools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from slipstream_engine.contract import Limits, Sampling
from slipstream_engine.planning.cost_model import CostModel, total
from slipstream_engine.planning.lengths import Lengths

_POSITIONS = 8  # An answer's attention is priced at this many of its positions.
_DRAFT_SAMPLING = ("temperature", "top_k", "top_p", "min_p")  # A draft has no logits processors.


class ReplicaSpeed(NamedTuple):
    """The speed of one replica in the steady state."""

    sequences: float  # The mean number of decodes in a step.
    step_seconds: float  # With drafts, a step's time for each token that it gives a sequence.
    requests_per_second: float

    @property
    def output_throughput(self) -> float:
        return self.sequences / self.step_seconds


class SteadyState:
    def __init__(
        self,
        costs: CostModel,
        limits: Limits,
        requests: Sequence[Lengths],
        sampling: Sampling,
        acceptance: float | None = None,  # Of each draft token. None prices plain decoding.
    ) -> None:
        self._costs, self._limits, self._acceptance = costs, limits, acceptance
        self._requests, self._sampling = requests, sampling
        self._outputs = sum(request.output for request in requests)
        self._attention = functools.cache(self._attention_seconds)

    @property
    def most_sequences(self) -> int:
        """How many sequences the slots and the cache hold. Long answers hold pages for longer."""
        limits, needs = self._limits, functools.cache(self._limits.needs)
        held = [
            (x.output, needs(at + 1 - x.shared)) for x in self._requests for at in _positions(x)
        ]
        # The scheduler keeps a spare page in every group for each sequence.
        most, spare = limits.max_sequences, needs(1)._replace(states=0)
        for pool, count in enumerate(limits.pools):
            if total_held := sum(output * each[pool] for output, each in held):
                mean = total_held / (_POSITIONS * self._outputs)
                most = min(most, int(count / (mean + spare[pool])))
        return max(1, most)

    def fastest(self) -> ReplicaSpeed:
        return self.at(self.most_sequences)

    def at(self, sequences: int) -> ReplicaSpeed:
        """The speed with this many requests in flight at all times."""
        speeds = (self._at(sequences, drafted) for drafted in self._draft_lengths(sequences))
        return max(speeds, key=lambda speed: speed.requests_per_second)

    def _at(self, sequences: int, drafted: int) -> ReplicaSpeed:
        costs, limits = self._costs, self._limits
        prompts = [x.prompt - x.cached for x in self._requests]
        spans = self._outputs / self._tokens_a_step(drafted)
        steps = max(
            spans / sequences,
            # With long prompts, the budget of tokens runs out before the slots do.
            (sum(prompts) + spans * (1 + drafted)) / limits.max_step_tokens,
            sum(prompts) / limits.max_prefill_beside_decodes,
        )
        decodes = max(1, round(spans / steps))
        tokens = decodes * (1 + drafted)
        room = max(1, min(limits.max_prefill_beside_decodes, limits.max_step_tokens - tokens))
        chunks = _chunks(prompts, steps, room)
        seconds = (
            total(costs.forward(min(tokens + x, limits.max_step_tokens)) for x in chunks)
            + max(0, steps - len(chunks)) * total([costs.forward(tokens)])
            + steps * total([costs.sample(self._sampling, tokens)])
            + self._attention(drafted)
            + steps * self._draft_seconds(decodes, drafted)
        )
        if drafted and costs.draft:  # It reads the prompts too.
            seconds += total(map(costs.draft.forward, chunks))
        each_token = seconds / steps / self._tokens_a_step(drafted)
        return ReplicaSpeed(spans / steps, each_token, len(prompts) / seconds)

    def alone(self, request: Lengths) -> tuple[float, float]:
        """A request's time to first token and time per output token, on an idle replica."""
        costs, budget = self._costs, self._limits.max_step_tokens
        sample = costs.sample(self._sampling, 1)
        chunks = [
            min(budget, request.prompt - x) for x in range(request.cached, request.prompt, budget)
        ]
        first = total([sample, *map(costs.forward, chunks)]) + self._of_prompt(costs, request)
        halfway = request.prompt + request.output // 2

        def each_token(drafted: int) -> float:
            tokens = 1 + drafted
            attention = costs.attention([(halfway, tokens)], tokens)
            seconds = total(
                [costs.sample(self._sampling, tokens), costs.forward(tokens), attention]
            )
            seconds += self._draft_seconds(1, drafted)
            if costs.draft:
                seconds += drafted * total([costs.draft.attention([(halfway, 1)], 1)])
            return seconds / self._tokens_a_step(drafted)

        return first, min(map(each_token, self._draft_lengths(1)))

    def _draft_lengths(self, sequences: int) -> range:
        """The scheduler drafts nothing for a large batch, and leaves half the rows to prompts."""
        limits, settings = self._limits, self._limits.speculation
        if self._acceptance is None or not settings or sequences >= settings.doubling_tokens:
            return range(1)
        room = (limits.max_step_rows - sequences) // 2
        return range(1 + min(settings.max_draft_tokens, room // sequences))

    def _tokens_a_step(self, drafted: int) -> float:
        return sum((self._acceptance or 0) ** depth for depth in range(1 + drafted))

    def _draft_seconds(self, decodes: int, drafted: int) -> float:
        """The draft model's steps before one step of the model, without their attention."""
        if not (drafted and (draft := self._costs.draft)):
            return 0
        sampling = Sampling(**{name: getattr(self._sampling, name) for name in _DRAFT_SAMPLING})
        return drafted * total([draft.forward(decodes), draft.sample(sampling, decodes)])

    def _attention_seconds(self, drafted: int) -> float:
        """Of all requests, in the model and in its draft model."""
        costs, draft, gain = self._costs, self._costs.draft, self._tokens_a_step(drafted)
        seconds = sum(
            self._of_prompt(costs, x) + self._of_answer(costs, x, 1 + drafted) / gain
            for x in self._requests
        )
        if drafted and draft:
            seconds += sum(
                self._of_prompt(draft, x) + drafted * self._of_answer(draft, x, 1) / gain
                for x in self._requests
            )
        return seconds

    def _of_prompt(self, costs: CostModel, request: Lengths) -> float:
        budget = self._limits.max_step_tokens
        starts = range(request.cached, request.prompt, budget)
        spans = [(start, min(budget, request.prompt - start)) for start in starts]
        return total([costs.attention(spans, budget)])

    def _of_answer(self, costs: CostModel, request: Lengths, tokens: int) -> float:
        spans = [(position, tokens) for position in _positions(request)]
        seconds = total([costs.attention(spans, self._limits.max_step_tokens)])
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
