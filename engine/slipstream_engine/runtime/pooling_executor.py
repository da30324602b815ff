"""The executor of an embedding model. A row gives its sequence's embedding, and draws no token."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from slipstream_engine.contract import NO_TOKEN, Limits, Masks, PendingStep, StepPlan, StepResult
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models import pooling
from slipstream_engine.models.parameters import Weights
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.runtime.programs import Program, ProgramFilter
from slipstream_engine.weights.model import Model


class _StepInFlight(NamedTuple):
    collect: Callable[[], StepResult]

    def result(self) -> StepResult:
        return self.collect()


class PoolingExecutor(JaxExecutor):
    """Each step's result must be read once, and in order, since it adds to those before."""

    def __init__(
        self,
        model: Model,
        limits: Limits,
        weights: Weights[Matrix, jax.Array],
        *,
        dummy: bool = False,
        select_programs: ProgramFilter = list,
    ) -> None:
        def without_samplers(every: list[Program]) -> list[Program]:
            return [x for x in select_programs(every) if x.kind in ("forward", "load_adapter")]

        super().__init__(model, limits, weights, dummy=dummy, select_programs=without_samplers)
        assert limits.pooling
        self._mode = limits.pooling.mode
        self._so_far = np.zeros((limits.max_sequences, model.config.width), np.float32)  # By slot.

    def execute(self, plan: StepPlan) -> PendingStep:
        step = super().execute(plan._replace(sample=False))
        return self._sample(plan, None, len(plan.rows)) if plan.spans else step

    def _sample(self, plan: StepPlan, masks: Masks | None, rows: int) -> PendingStep:
        self._hidden.copy_to_host_async()
        return _StepInFlight(partial(self._collect, plan, self._hidden))

    def _collect(self, plan: StepPlan, shares: jax.Array) -> StepResult:
        """`shares` is [spans, width], with padding after the plan's own spans."""
        mode, so_far = self._mode, self._so_far
        for span, own in zip(plan.spans, np.asarray(shares), strict=False):
            so_far[span.slot] = pooling.joined(mode, so_far[span.slot], own) if span.start else own
        vectors = [pooling.finished(mode, so_far[row.slot], row.position + 1) for row in plan.rows]
        return StepResult(
            tokens=[0 if np.isfinite(vector).all() else NO_TOKEN for vector in vectors],
            logprobs=[None] * len(vectors),
            embeddings=tuple(vector.tobytes() for vector in vectors),
        )
