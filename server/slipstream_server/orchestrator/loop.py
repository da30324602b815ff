"""Runs the engine core on one thread, and takes requests and aborts from any other."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from slipstream_engine.contract import Executor
from slipstream_engine.errors import first_line
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import Overloaded
from slipstream_server.orchestrator.adapter_store import AdapterStore, ReadAdapter
from slipstream_server.orchestrator.engine_core import EngineCore
from slipstream_server.orchestrator.grammar_store import GrammarStore
from slipstream_server.orchestrator.masks import GrammarCompiler
from slipstream_server.orchestrator.messages import AdapterStats, Request, Stats, Update, Vocabulary
from slipstream_server.orchestrator.pause import Pause
from slipstream_server.orchestrator.priority import has_room
from slipstream_server.orchestrator.speculation.speculator import has_idle_draft_model

log = logging.getLogger(__name__)

_HOST_ADAPTERS_A_SLOT = 4


@dataclass(frozen=True)
class _Arrival:
    requests: Sequence[Request]
    at: float
    compiled: Future[LLMatcher] | None = None  # It is done, and may hold an error.


@dataclass(frozen=True)
class _Abort:
    request_id: int


class _Wake:
    """The adapters in host memory have changed, or a pause is wanted."""


class Orchestrator:
    """The thread in `run` owns the engine core. The other methods are for any other thread."""

    def __init__(
        self, executor: Executor, options: ServerOptions, read_adapter: ReadAdapter | None = None
    ) -> None:
        self.turn_began: float | None = None  # It is None while there is no work.
        self.adapters = None
        if (lora := executor.limits.lora) and read_adapter:
            capacity = options.max_cpu_loras or _HOST_ADAPTERS_A_SLOT * lora.slots
            self.adapters = AdapterStore(read_adapter, capacity, lambda: self._inbox.put(_Wake()))
        self._by_priority = options.scheduling_policy == "priority"
        self._core = EngineCore(
            executor,
            prefix_caching=options.enable_prefix_caching,
            fetch_adapter=self.adapters.fetch if self.adapters else None,
            by_priority=self._by_priority,
        )
        self._capacity = executor.limits.max_sequences + options.max_queued_requests
        self._inbox: queue.SimpleQueue[_Arrival | _Abort | _Wake | None] = queue.SimpleQueue()
        self.wake: Callable[[], None] = lambda: self._inbox.put(_Wake())  # It causes a turn.
        # These are counted apart from the scheduler, so a refusal need not wait for a step to end.
        self._unfinished: dict[int, int] = {}  # The priority of each, by its id.
        self._lock = threading.Lock()
        self.grammars = GrammarStore(self._compile, options)
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()
        self._failed: list[Update] = []  # These requests never reached the scheduler.
        self._pause: Pause | None = None
        if executor.limits.speculation and has_idle_draft_model(executor.limits.speculation):
            log.warning(
                "The draft model will never draft, since it would cost more time than it saves. "
                "Choose a smaller one, or the method ngram."
            )

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Must come before any request with a grammar. Each front end sends the same one."""
        with self._compiler_lock:
            self._compiler = self._compiler or GrammarCompiler(vocabulary)

    def submit(self, requests: Sequence[Request], *, always: bool = False) -> None:
        """Of requests with one grammar, as a client's completions are, it accepts all or none."""
        with self._lock:
            if not (always or self._has_room(requests)):
                raise Overloaded("the queue is full (--max-queued-requests); try again shortly")
            for _, alike in itertools.groupby(requests, lambda request: request.grammar):
                self._accept(list(alike), always)

    def abort(self, request_id: int) -> None:
        with self._lock:
            self._unfinished.pop(request_id, None)
        self.grammars.release(request_id)
        self._inbox.put(_Abort(request_id))

    def abort_all(self, ids: range) -> None:
        with self._lock:
            found = [request_id for request_id in self._unfinished if request_id in ids]
        for request_id in found:
            self.abort(request_id)

    def pause(self) -> Pause:
        """The loop goes on with an empty prefix cache when the pause ends. One runs at a time."""
        self._pause = pause = Pause()
        self.wake()
        return pause

    def stop(self) -> None:
        self._inbox.put(None)
        self.grammars.close()

    def adapter_stats(self) -> AdapterStats:
        """Only for the thread in `run`, as from its `send`."""
        if not (self._core.lora and self.adapters):
            return AdapterStats()
        return self._core.lora.stats()._replace(on_host=tuple(sorted(self.adapters.digests())))

    def run(self, send: Callable[[list[Update], Stats], None]) -> None:
        """Serves until `stop`. An executor's error ends it, since the cache is then lost."""
        while self._read_inbox(wait=self._core.is_idle):
            self.turn_began = time.monotonic()
            updates, self._failed = self._core.turn(self.turn_began) + self._failed, []
            self._finish([update for update in updates if update.finish])
            send(updates, self._core.stats())
            self.turn_began = None
            if self._pause and self._core.is_idle:
                pause, self._pause = self._pause, None
                self._core.scheduler.kv_cache.reset_prefix_cache()
                pause.hold()
        self._core.commit()  # A process that exits under a running step may crash.
        if self.adapters:
            self.adapters.close()

    def _has_room(self, requests: Sequence[Request]) -> bool:
        held, count = self._unfinished.values(), len(requests)
        return len(held) + count <= self._capacity or (
            self._by_priority and has_room(held, count, requests[0].priority, self._capacity)
        )

    def _accept(self, requests: list[Request], always: bool) -> None:
        grammar = self.grammars.acquire(requests, always=always) if requests[0].grammar else None
        self._unfinished.update((request.id, request.priority) for request in requests)
        now = time.monotonic()
        if not grammar:
            return self._inbox.put(_Arrival(requests, now))
        # Equal grammars share one text too, which may be a megabyte.
        shared = [replace(request, grammar=grammar.text) for request in requests]
        # A future keeps its callbacks, so one that held the future would keep it from being freed.
        grammar.compiled.add_done_callback(lambda x: self._inbox.put(_Arrival(shared, now, x)))

    def _finish(self, updates: list[Update]) -> None:
        with self._lock:
            for update in updates:
                self._unfinished.pop(update.request_id, None)
        for update in updates:
            self.grammars.release(update.request_id, failed=update.finish == "error")

    def _compile(self, grammar: str) -> LLMatcher:
        assert self._compiler
        return self._compiler.compile(grammar)

    def _read_inbox(self, *, wait: bool) -> bool:
        """Returns whether to go on."""
        with contextlib.suppress(queue.Empty):
            while (message := self._inbox.get(block=wait)) is not None:
                if isinstance(message, _Abort):
                    self._core.abort(message.request_id)
                elif isinstance(message, _Arrival):
                    self._add(message)
                wait = False
            return False
        return True

    def _add(self, arrival: _Arrival) -> None:
        for request in arrival.requests:
            if request.id not in self._unfinished:  # An abort can overtake a compile.
                continue
            if compiled := arrival.compiled:
                if fault := compiled.exception():
                    is_late = isinstance(fault, Overloaded)
                    failed = Update(request.id, (), (), "error", None, first_line(fault), is_late)
                    self._failed.append(failed)
                    continue
                self._core.masks.matchers[request.id] = compiled.result().deep_copy()
            self._core.add(request, arrival.at)
