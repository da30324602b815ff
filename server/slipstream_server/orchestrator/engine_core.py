"""One turn of the loop that feeds an executor: submit step n + 1, then commit step n.

The device therefore never waits for the host to read a result or to plan. This module has no thread
and no clock, so the orchestrator, the projector and the tests all run the same turn.

A draft must follow the latest token, so a turn that drafts waits for its own step instead.
"""

import msgspec

from slipstream_engine.contract import Executor, PendingStep, StepPlan
from slipstream_server.orchestrator.lora_manager import Fetch, LoraManager
from slipstream_server.orchestrator.masks import MaskMaker
from slipstream_server.orchestrator.messages import Request, Stats, Update
from slipstream_server.orchestrator.priority import PriorityScheduler
from slipstream_server.orchestrator.scheduler import Scheduler
from slipstream_server.orchestrator.speculation.speculator import Speculator


class EngineCore:
    def __init__(
        self,
        executor: Executor,
        *,
        prefix_caching: bool = True,
        fetch_adapter: Fetch | None = None,
        by_priority: bool = False,
    ) -> None:
        if executor.limits.pooling and executor.limits.pooling.reads_prefix:
            prefix_caching = False
        kind = PriorityScheduler if by_priority else Scheduler
        self.scheduler = kind(executor.limits, prefix_caching=prefix_caching)
        self.masks = MaskMaker(executor.limits.vocab_size)
        self._executor = executor
        self._in_flight: PendingStep | None = None
        self._speculator = None
        if executor.limits.speculation:
            self._speculator = Speculator(executor, self.scheduler, self.masks)
        self.lora = None
        if executor.limits.lora and fetch_adapter:
            self.lora = LoraManager(
                executor.limits.lora, self.scheduler, fetch_adapter, by_priority
            )

    @property
    def is_idle(self) -> bool:
        """Whether a turn would do nothing, until a request arrives or an adapter has been read."""
        return self.scheduler.is_idle and not (self.lora and self.lora.has_work)

    def stats(self) -> Stats:
        stats = self.scheduler.stats()
        if self.lora:
            stats.waiting += self.lora.waiting
        if self._speculator:
            return msgspec.structs.replace(stats, speculation=self._speculator.stats)
        return stats

    def add(self, request: Request, now: float = 0) -> None:
        if request.adapter:
            assert self.lora
            self.lora.add(request, now)
        else:
            self.scheduler.add(request, now)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        if self.lora:
            self.lora.release(request_id)
        self.masks.matchers.pop(request_id, None)

    def turn(self, now: float = 0) -> list[Update]:
        """Submits the next step if there is one, and returns the updates of the step before."""
        if not self.lora:
            return self._step(now)
        loads, failed = self.lora.advance()
        if loads:
            self._executor.execute(StepPlan((), (), sample=False, adapter_loads=tuple(loads)))
        updates = self._step(now) + failed
        for update in updates:
            if update.finish:
                self.abort(update.request_id)
        return updates

    def _step(self, now: float) -> list[Update]:
        if not (self._speculator and self._speculator.wants_to_draft()):
            return self._submit(self.scheduler.plan(now))
        if self._in_flight:
            return self.commit()
        drafts = self._speculator.propose()
        updates = self._submit(plan := self.scheduler.plan(now, drafts))
        if plan and drafts:
            self._speculator.record(plan, updates := self.commit())
        return updates

    def _submit(self, plan: StepPlan | None) -> list[Update]:
        if plan is None:
            return self.commit()
        updates, plan = [], self.lora.with_slots(plan) if self.lora else plan
        if constrained := self.scheduler.constrained_rows():
            # The host makes the masks while the device runs the forward pass.
            self._executor.execute(plan._replace(sample=False))
            if any(row.request.grammar for row in constrained):
                updates = self.commit()  # A grammar's mask depends on the previous step's token.
            plan = StepPlan(spans=(), rows=plan.rows, masks=self.masks.masks(constrained))
        submitted = self._executor.execute(plan)
        updates += self.commit()
        self._in_flight = submitted
        return updates

    def commit(self) -> list[Update]:
        """Waits for the step in flight, if there is one, and records its result."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return []
        updates = self.scheduler.commit(step.result())
        return list(map(self.masks.advance, updates)) if self.masks.matchers else updates
