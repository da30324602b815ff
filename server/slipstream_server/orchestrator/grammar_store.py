"""A replica's compiled grammars. Equal ones are compiled once, and all are counted in bytes."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field

from llguidance import LLMatcher

from slipstream_server.config.caps import Caps
from slipstream_server.errors import Overloaded
from slipstream_server.orchestrator.messages import GrammarCost, Request

_QUICK_SECONDS = 0.1
_QUICK_THREADS, _SLOW_THREADS = 4, 2
_LARGE_BYTES = 2**20
# A grammar that passed the front end's check, with half of this, must not overflow a stack here.
_STACK_BYTES = 16 * 2**20
# The copies of a matcher share one lexer, which grows as they are used, and which nothing can
# measure. So a grammar is charged for some growth, is compiled afresh now and then, and only a few
# are kept while no request uses them.
_GROWTH_BYTES, _MOST_USES, _MOST_IDLE = 256 * 2**10, 256, 8


@dataclass(eq=False)
class Grammar:
    text: str
    cost: GrammarCost
    deadline: float
    compiled: Future[LLMatcher] = field(default_factory=Future)  # For copying, never for use.
    users: int = 0  # Unfinished completions.
    uses: int = 0  # Requests so far.

    @property
    def size(self) -> int:
        return len(self.text) + self.cost.size + _GROWTH_BYTES


class GrammarStore:
    """Any thread may call it."""

    def __init__(self, compile_text: Callable[[str], LLMatcher], caps: Caps) -> None:
        self._compile_text = compile_text
        self._caps = caps
        self._quick = ThreadPoolExecutor(_QUICK_THREADS)
        self._slow = ThreadPoolExecutor(_SLOW_THREADS)
        self._lock = threading.Lock()
        self._shared: dict[str, Grammar] = {}  # Those that a new request may use.
        self._idle: list[Grammar] = []  # Those of them that have no user, the oldest first.
        self._by_request: dict[int, Grammar] = {}
        self._bytes = 0  # Of the grammars in use, and their copies.

    def acquire(self, requests: Sequence[Request], *, always: bool) -> Grammar:
        """The requests have one grammar. Each must be released, unless this raises."""
        text, cost = requests[0].grammar or "", requests[0].grammar_cost
        # As in a front end, it has one timeout to wait in, and one to compile in.
        deadline = time.monotonic() + 2 * self._caps.grammar_timeout
        with self._lock:
            grammar = self._shared.get(text) or Grammar(text, cost, deadline)
            more = len(requests) * grammar.cost.copy_size + (0 if grammar.users else grammar.size)
            # Large grammars get only half of the room, so that they cannot shut out small ones.
            room = self._caps.max_grammar_bytes // (2 if more > _LARGE_BYTES else 1)
            if self._bytes and self._bytes + more > room and not always:
                raise Overloaded(
                    "the queue holds too many large grammars (--max-grammar-bytes); "
                    "try again shortly"
                )
            if not grammar.uses:
                lane = self._slow if cost.seconds > _QUICK_SECONDS else self._quick
                before = threading.stack_size(_STACK_BYTES)  # The lane may start a thread.
                try:
                    lane.submit(self._compile, grammar)
                finally:
                    threading.stack_size(before)
                self._shared[text] = grammar
            elif not grammar.users:
                self._idle.remove(grammar)
            self._bytes += more
            self._by_request.update((request.id, grammar) for request in requests)
            grammar.users += len(requests)
            grammar.uses += 1
            if grammar.uses == _MOST_USES:
                self._stop_sharing(grammar)
            self._trim_idle()
            return grammar

    def release(self, request_id: int, *, failed: bool = False) -> None:
        """An id without a grammar is ignored."""
        with self._lock:
            if not (grammar := self._by_request.pop(request_id, None)):
                return
            grammar.users -= 1
            self._bytes -= grammar.cost.copy_size + (0 if grammar.users else grammar.size)
            # A lexer that has failed stays so. A compile that nobody awaits need not begin.
            if failed or (not grammar.users and grammar.compiled.cancel()):
                self._stop_sharing(grammar)
            if not grammar.users and self._shared.get(grammar.text) is grammar:
                self._idle.append(grammar)
                self._trim_idle()

    def expire(self) -> None:
        """Fails the requests whose grammar is late. A compile that has begun cannot be stopped."""
        with self._lock:
            now, in_use = time.monotonic(), set(self._by_request.values())
        for grammar in (x for x in in_use if x.deadline < now and not x.compiled.done()):
            message = "the grammar was not compiled in time (--grammar-timeout); try again shortly"
            self._fail(grammar, Overloaded(message))

    def close(self) -> None:
        for lane in (self._quick, self._slow):
            lane.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: Grammar) -> None:
        try:
            if not grammar.compiled.done():
                grammar.compiled.set_result(self._compile_text(grammar.text))
        except BaseException as error:  # A panic in Rust is no Exception.
            self._fail(grammar, error)

    def _fail(self, grammar: Grammar, error: BaseException) -> None:
        with self._lock, contextlib.suppress(InvalidStateError):  # It may have ended meanwhile.
            grammar.compiled.set_exception(error)
            self._stop_sharing(grammar)

    def _stop_sharing(self, grammar: Grammar) -> None:
        if self._shared.get(grammar.text) is grammar:
            del self._shared[grammar.text]

    def _trim_idle(self) -> None:
        room = self._caps.max_grammar_bytes // 4 - self._bytes
        while self._idle and (self._idle[_MOST_IDLE:] or sum(x.size for x in self._idle) > room):
            self._stop_sharing(self._idle.pop(0))
