"""The tokens that a simulation's steps draw, such that a drafter has the acceptance that is stated.

The real drafters and scheduler then decide what to draft. The acceptance is an assumption: the
chance that a draft token is accepted, given that those before it were.
"""

import dataclasses
import itertools
import random
from typing import Protocol

from slipstream_engine.contract import Limits, Speculation, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_server.orchestrator.messages import Request

_TOKEN, _OTHER_TOKEN = 1, 2


class Answers(Protocol):
    def begin(self, request: Request) -> Request:
        """Returns the request to send."""

    def draw(self, plan: StepPlan) -> list[int]:
        """A token for each row."""

    def end(self, request: Request) -> tuple[int, ...]:
        """Returns the request's whole answer."""


def answers_for(limits: Limits, acceptance: float | None) -> Answers:
    check_acceptance(bool(limits.speculation), acceptance)
    if limits.speculation and limits.speculation.draft_step_cost is None:
        return _Edits(acceptance or 0, limits.vocab_size)
    return _Repeats(acceptance or 0)


def check_acceptance(has_drafter: bool, acceptance: float | None) -> None:
    if has_drafter and acceptance is None:
        raise SetupError(
            "a projection with --speculative-config must assume the chance that a draft token is "
            "accepted; give --acceptance, or `acceptance` in a recipe's server"
        )
    if acceptance is not None and not has_drafter:
        raise SetupError("an acceptance has no use without --speculative-config")


def assumption(acceptance: float, speculation: Speculation) -> str:
    if speculation.draft_step_cost is not None:
        return f"each draft token is taken to be accepted with a chance of {acceptance:g}"
    return f"an answer is taken to copy each token of its prompt with a chance of {acceptance:g}"


class _Repeats:
    """Every answer repeats one token, which a draft model guesses with a chance."""

    def __init__(self, acceptance: float) -> None:
        self._acceptance, self._rng = acceptance, random.Random(0)

    def begin(self, request: Request) -> Request:
        return request

    def draw(self, plan: StepPlan) -> list[int]:
        if not plan.draft:
            return [_TOKEN] * len(plan.rows)
        hits = (self._rng.random() < self._acceptance for _ in plan.rows)
        return [_TOKEN if is_hit else _OTHER_TOKEN for is_hit in hits]

    def end(self, request: Request) -> tuple[int, ...]:
        return (_TOKEN,) * request.max_tokens


class _Edits:
    """Every answer copies its prompt, and replaces some tokens at random. After each of those, a
    lookup has to find its place again, as it does in real edits."""

    def __init__(self, acceptance: float, vocab_size: int) -> None:
        self._acceptance, self._vocab_size, self._rng = acceptance, vocab_size, random.Random(0)
        self._tokens: dict[int, tuple[int, ...]] = {}  # Each open request's prompt and answer.

    def begin(self, request: Request) -> Request:
        """A row does not name its request, so the seed carries the id."""
        rng, copied = self._rng, itertools.cycle(request.prompt)
        self._tokens[request.id] = request.prompt + tuple(
            token if rng.random() < self._acceptance else rng.randrange(self._vocab_size)
            for token in itertools.islice(copied, request.max_tokens)
        )
        sampling = dataclasses.replace(request.sampling, seed=request.id)
        return dataclasses.replace(request, sampling=sampling)

    def draw(self, plan: StepPlan) -> list[int]:
        return [self._tokens[row.sampling.seed][row.position + 1] for row in plan.rows]

    def end(self, request: Request) -> tuple[int, ...]:
        return self._tokens.pop(request.id)[len(request.prompt) :]
