"""Refuses a grammar before any header is sent, and before it can harm a replica."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from slipstream_server.config.caps import Caps
from slipstream_server.errors import Overloaded
from slipstream_server.processes.sandbox import Overrun, Sandbox
from slipstream_server.text.grammars.lark import find_fault, unenforceable

_AT_ONCE = 4
_REMEMBERED = 1024
# A replica compiles each request's grammar again. A slow one therefore takes its turn here every
# time, which keeps it from piling up there.
_QUICK_SECONDS = 0.25
_COPIES_AT_FULL_SIZE = 16  # Each completion has its own.


class GrammarCheck:
    """Lives on one event loop."""

    def __init__(self, caps: Caps) -> None:
        self._caps = caps
        self._sandbox = Sandbox(find_fault, caps.grammar_timeout, "--grammar-timeout")
        # Of its own, so that slow grammars never hold up the threads that tokenize.
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._passed: OrderedDict[bytes, None] = OrderedDict()  # Least recent first.

    async def __call__(self, grammar: str, copies: int) -> None:
        limit = self._caps.max_grammar_size // max(1, copies // _COPIES_AT_FULL_SIZE)
        if len(grammar) > limit:
            raise unenforceable(
                f"it is longer than {limit} characters, which is the limit for {copies} "
                "completions (--max-grammar-size)"
            )
        key = hashlib.blake2b(grammar.encode(errors="surrogatepass")).digest()
        if key in self._passed:
            return self._passed.move_to_end(key)
        await self._check(grammar, key)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._sandbox.close()

    async def _check(self, grammar: str, key: bytes) -> None:
        try:
            await asyncio.wait_for(self._turns.acquire(), self._caps.grammar_timeout)
        except TimeoutError:
            raise Overloaded(
                "too many formats are waiting to compile (--grammar-timeout); try again shortly"
            ) from None
        try:
            if key in self._passed:  # A burst often shares one.
                return
            loop, start = asyncio.get_running_loop(), time.monotonic()
            fault = await loop.run_in_executor(self._threads, self._sandbox, grammar)
        except Overrun as error:
            fault = f"compiling it {error}"
        finally:
            self._turns.release()
        if fault:
            raise unenforceable(fault)
        if time.monotonic() - start < _QUICK_SECONDS:
            self._passed[key] = None
            if len(self._passed) > _REMEMBERED:
                self._passed.popitem(last=False)
