"""Compiles a grammar in a sandbox, to refuse it before a reply starts or a replica is harmed."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from slipstream_server.config.caps import Caps
from slipstream_server.errors import Overloaded
from slipstream_server.processes.sandbox import Overrun, Sandbox
from slipstream_server.text.grammars.lark import find_error, unenforceable

_CONCURRENCY = 4
_CACHE_SIZE = 1024
# A replica compiles each request's grammar again. A slow grammar is therefore never cached here, so
# that its requests queue in the front end and not in the replica.
_QUICK_SECONDS = 0.25
_COPIES_AT_FULL_SIZE = 16  # Each completion has its own copy, so more of them must be smaller.


class GrammarValidator:
    """All its methods run on one event loop."""

    def __init__(self, caps: Caps) -> None:
        self._caps = caps
        self._sandbox = Sandbox(find_error, caps.grammar_timeout, "--grammar-timeout")
        # A separate pool, so that slow grammars never block the threads that tokenize.
        self._threads = ThreadPoolExecutor(_CONCURRENCY)
        self._slots = asyncio.Semaphore(_CONCURRENCY)
        self._valid: OrderedDict[bytes, None] = OrderedDict()  # Least recent first.

    async def check(self, grammar: str, copies: int) -> None:
        limit = self._caps.max_grammar_size // max(1, copies // _COPIES_AT_FULL_SIZE)
        if len(grammar) > limit:
            raise unenforceable(
                f"it is longer than {limit} characters, which is the limit for {copies} "
                "completions (--max-grammar-size)"
            )
        key = hashlib.blake2b(grammar.encode(errors="surrogatepass")).digest()
        if key in self._valid:
            return self._valid.move_to_end(key)
        await self._compile(grammar, key)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._sandbox.close()

    async def _compile(self, grammar: str, key: bytes) -> None:
        try:
            await asyncio.wait_for(self._slots.acquire(), self._caps.grammar_timeout)
        except TimeoutError:
            raise Overloaded(
                "too many grammars are waiting to compile (--grammar-timeout); try again shortly"
            ) from None
        try:
            if key in self._valid:  # The requests of a burst often share one grammar.
                return
            loop, start = asyncio.get_running_loop(), time.monotonic()
            reason = await loop.run_in_executor(self._threads, self._sandbox, grammar)
        except Overrun as error:
            reason = f"compiling it {error}"
        finally:
            self._slots.release()
        if reason:
            raise unenforceable(reason)
        if time.monotonic() - start < _QUICK_SECONDS:
            self._valid[key] = None
            if len(self._valid) > _CACHE_SIZE:
                self._valid.popitem(last=False)
