"""The loop that feeds an executor: submit step n + 1, then commit step n.

The device therefore never waits for the host to read a result or to plan. A grammar's mask
needs the token of step n, so then the commit moves between `forward` and `sample` of step n + 1.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from slipstream_engine.contract import Executor, PendingStep
from slipstream_engine.errors import first_line
from slipstream_server.errors import Overloaded
from slipstream_server.orchestrator.masks import GrammarCompiler, MaskMaker, Matchers
from slipstream_server.orchestrator.messages import Report, Request, Update, Vocabulary
from slipstream_server.orchestrator.scheduler import Scheduler

_COMPILES_AT_ONCE = 4  # So that one slow grammar does not hold up the quick ones.


@dataclass(frozen=True, kw_only=True)
class OrchestratorOptions:
    max_queued_requests: int  # Beyond those that have a slot to run in.
    prefix_caching: bool


@dataclass(frozen=True)
class _Arrival:
    requests: Sequence[Request]
    at: float
    matchers: Future[Matchers] | None = None  # Done, well or badly.


@dataclass(frozen=True)
class _Abort:
    request_id: int


class Orchestrator:
    """`run` owns the scheduler and the executor. The other methods are for any other thread."""

    def __init__(self, executor: Executor, options: OrchestratorOptions) -> None:
        self.turn_began: float | None = None  # None while there is no work.
        self._executor = executor
        self._scheduler = Scheduler(
            executor.limits, salt=os.urandom(32), prefix_caching=options.prefix_caching
        )
        self._capacity = executor.limits.max_sequences + options.max_queued_requests
        self._inbox: queue.SimpleQueue[_Arrival | _Abort | None] = queue.SimpleQueue()
        # Counted apart from the scheduler, so that a refusal need not wait for a step to end.
        self._unfinished: set[int] = set()
        self._lock = threading.Lock()
        self._masks = MaskMaker(executor.limits.vocab_size)
        self._compiling = ThreadPoolExecutor(_COMPILES_AT_ONCE)
        self._compiler: GrammarCompiler | None = None
        self._learning = threading.Lock()
        self._failed: list[Update] = []  # Of requests that never reached the scheduler.

    def learn(self, vocabulary: Vocabulary) -> None:
        """Must come before any request with a grammar."""
        with self._learning:  # Each front end sends the same one.
            self._compiler = self._compiler or GrammarCompiler(vocabulary)

    def submit(self, requests: Sequence[Request], *, always: bool = False) -> None:
        """Accepts all of the requests or none."""
        with self._lock:
            if len(self._unfinished) + len(requests) > self._capacity and not always:
                raise Overloaded("the queue is full (--max-queued-requests); try again shortly")
            self._unfinished.update(request.id for request in requests)
        now = time.monotonic()
        if any(request.grammar for request in requests):
            compiled = self._compiling.submit(self._compile, requests)
            compiled.add_done_callback(lambda _: self._inbox.put(_Arrival(requests, now, compiled)))
        else:
            self._inbox.put(_Arrival(requests, now))

    def abort(self, request_id: int) -> None:
        with self._lock:
            self._unfinished.discard(request_id)
        self._inbox.put(_Abort(request_id))

    def abort_all(self, ids: range) -> None:
        with self._lock:
            found = [request_id for request_id in self._unfinished if request_id in ids]
        for request_id in found:
            self.abort(request_id)

    def stop(self) -> None:
        self._inbox.put(None)
        self._compiling.shutdown(wait=False, cancel_futures=True)

    def run(self, send: Callable[[Report], None]) -> None:
        """Serves until `stop`. An executor's error ends it, since the cache is then lost."""
        running: PendingStep | None = None
        while self._read_inbox(wait=self._scheduler.is_idle):
            submitted, updates = None, []
            self.turn_began = time.monotonic()
            if plan := self._scheduler.plan(self.turn_began):
                self._executor.forward(plan)
                rows = self._scheduler.constrained_rows()
                if running and any(row.request.grammar for row in rows):
                    updates, running = self._commit(running), None
                submitted = self._executor.sample(plan, self._masks.masks(rows))
            if running:
                updates = self._commit(running)
            running, updates, self._failed = submitted, updates + self._failed, []
            with self._lock:
                self._unfinished -= {update.request_id for update in updates if update.finish}
            send(Report(updates, self._scheduler.stats()))
            self.turn_began = None
        if running:
            running.result()  # A process that exits under a running step may crash.

    def _compile(self, requests: Sequence[Request]) -> Matchers:
        assert self._compiler
        return self._compiler.compile([each for each in requests if each.id in self._unfinished])

    def _commit(self, step: PendingStep) -> list[Update]:
        updates = self._scheduler.commit(step.result())
        return list(map(self._masks.follow, updates)) if self._masks.matchers else updates

    def _read_inbox(self, *, wait: bool) -> bool:
        """Returns whether to go on."""
        with contextlib.suppress(queue.Empty):
            while (message := self._inbox.get(block=wait)) is not None:
                if isinstance(message, _Abort):
                    self._scheduler.abort(message.request_id)
                    self._masks.matchers.pop(message.request_id, None)
                else:
                    self._add(message)
                wait = False
            return False
        return True

    def _add(self, arrival: _Arrival) -> None:
        fault = arrival.matchers and arrival.matchers.exception()
        for request in arrival.requests:
            if request.id not in self._unfinished:  # An abort can overtake a compile.
                continue
            if fault:
                self._failed.append(Update(request.id, (), (), "error", None, first_line(fault)))
                continue
            self._scheduler.add(request, arrival.at)
            if request.grammar and arrival.matchers:
                self._masks.matchers[request.id] = arrival.matchers.result()[request.id]
