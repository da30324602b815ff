"""The loop that feeds an executor: submit step n + 1, then commit step n.

The device therefore never waits for the host to read a result or to plan.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slipstream_engine.contract import Executor, PendingStep
from slipstream_server.errors import Overloaded
from slipstream_server.orchestrator.messages import Report, Request
from slipstream_server.orchestrator.scheduler import Scheduler


@dataclass(frozen=True, kw_only=True)
class OrchestratorOptions:
    max_queued_requests: int  # Beyond those that have a slot to run in.
    prefix_caching: bool


@dataclass(frozen=True)
class _Abort:
    request_id: int


class Orchestrator:
    """`run` owns the scheduler and the executor. The other methods are for any other thread."""

    def __init__(self, executor: Executor, options: OrchestratorOptions) -> None:
        self._executor = executor
        self._scheduler = Scheduler(
            executor.limits, salt=os.urandom(32), prefix_caching=options.prefix_caching
        )
        self._capacity = executor.limits.max_sequences + options.max_queued_requests
        self._inbox: queue.SimpleQueue[Sequence[Request] | _Abort | None] = queue.SimpleQueue()
        # Counted apart from the scheduler, so that a refusal need not wait for a step to end.
        self._unfinished: set[int] = set()
        self._lock = threading.Lock()

    def submit(self, requests: Sequence[Request]) -> None:
        """Accepts all of the requests or none."""
        with self._lock:
            if len(self._unfinished) + len(requests) > self._capacity:
                raise Overloaded(
                    f"the queue is full ({len(self._unfinished)} requests); try again shortly"
                )
            self._unfinished.update(request.id for request in requests)
        self._inbox.put(requests)

    def abort(self, request_id: int) -> None:
        with self._lock:
            self._unfinished.discard(request_id)
        self._inbox.put(_Abort(request_id))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, send: Callable[[Report], None]) -> None:
        """Serves until `stop`. An executor's error ends it, since the cache is then lost."""
        running: PendingStep | None = None
        while self._read_inbox(wait=self._scheduler.is_idle):
            submitted = None
            if plan := self._scheduler.plan():
                self._executor.forward(plan)
                submitted = self._executor.sample(plan)
            updates = self._scheduler.commit(running.result()) if running else []
            running = submitted
            with self._lock:
                self._unfinished -= {update.request_id for update in updates if update.finish}
            send(Report(updates, self._scheduler.stats()))
        if running:
            running.result()  # A process that exits under a running step may crash.

    def _read_inbox(self, *, wait: bool) -> bool:
        """Returns whether to go on."""
        with contextlib.suppress(queue.Empty):
            while (message := self._inbox.get(block=wait)) is not None:
                if isinstance(message, _Abort):
                    self._scheduler.abort(message.request_id)
                else:
                    for request in message:
                        self._scheduler.add(request)
                wait = False
            return False
        return True
