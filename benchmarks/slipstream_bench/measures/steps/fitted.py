"""Prices any step from the steps that were timed on a CPU."""

from collections.abc import Sequence

import numpy as np

from slipstream_bench.measures.steps.shapes import plan_of
from slipstream_bench.results.records import StepsResult
from slipstream_engine.contract import Limits, Sampling, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.expert_load import share_read

# A matmul of few rows is memory-bound and one of many is compute-bound, so the fit is piecewise.
_BENDS = (0, 2, 4, 8, 16, 32, 64)
_PARTS = ("each step", *("tokens",) * (len(_BENDS) + 1), "rows", "rows", "attention", "attention")


class FittedPrices:
    """Fits non-negative costs to the timed steps, minimising the relative error."""

    def __init__(self, timed: StepsResult, limits: Limits) -> None:
        from scipy.optimize import nnls  # Late, since it is slow to import.

        if {each.shape.tokens == 1 for each in timed.steps} != {True, False}:
            raise SetupError("a projection needs timed steps of both kinds, decodes and prefills")
        facts = timed.server
        self._experts = facts.get("experts", 0)
        self._per_token = facts.get("experts_per_token", 0)
        self._window = limits.windows and limits.windows.size
        self._parts = _PARTS + ("attention",) * 2 * bool(self._window)
        self._parts += ("experts",) * bool(self._experts)
        plans = (plan_of(each.shape, limits, Sampling()) for each in timed.steps)
        counts = np.array([self._counts(plan) for plan in plans], float)  # [steps, costs]
        seconds = np.array([each.median_ms / 1000 for each in timed.steps])  # [steps]
        scale = np.maximum(counts.max(axis=0), 1)  # [costs]
        self._costs = nnls(counts / scale / seconds[:, None], np.ones(len(seconds)))[0] / scale

    def step(self, plan: StepPlan) -> dict[str, float]:
        parts, costs = dict.fromkeys(self._parts, 0.0), self._costs.tolist()
        for part, count, cost in zip(self._parts, self._counts(plan), costs, strict=True):
            parts[part] += count * cost
        return parts

    def _counts(self, plan: StepPlan) -> Sequence[float]:
        """Experts get their own term, because each further token adds fewer of them, and the other
        terms can only make a further token cost more."""
        counts = (
            *_dense_counts(plan),
            *(_window_counts(plan, self._window) if self._window else ()),
        )
        if not self._experts:
            return counts
        tokens = sum(len(span.tokens) for span in plan.spans)
        return (*counts, share_read(self._experts, self._per_token, tokens))


def _dense_counts(plan: StepPlan) -> Sequence[float]:
    lengths = [(len(span.tokens), span.start) for span in plan.spans]
    tokens, rows = sum(count for count, _ in lengths), len(plan.rows)
    return (
        1,
        *(max(0, tokens - bend) for bend in _BENDS),
        _bucket(tokens),  # The kernels skip padding, and XLA's operations do not.
        rows,
        _bucket(rows),
        sum(start + 1 for count, start in lengths if count == 1),
        sum(count * (start + count / 2) for count, start in lengths if count > 1),
    )


def _window_counts(plan: StepPlan, window: int) -> Sequence[float]:
    """The last two dense counts, for layers that see no more than a window."""
    lengths = [(len(span.tokens), span.start) for span in plan.spans]
    return (
        sum(min(start + 1, window) for count, start in lengths if count == 1),
        sum(count * min(start + count / 2, window) for count, start in lengths if count > 1),
    )


def _bucket(count: int) -> int:
    return count and 1 << (count - 1).bit_length()
