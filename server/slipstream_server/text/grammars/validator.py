"""Compiles a grammar in a sandbox, to refuse it before a reply starts or a replica is harmed."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

from slipstream_server.config.caps import Caps
from slipstream_server.processes.sandbox import Overrun
from slipstream_server.text.grammars.lanes import Lanes
from slipstream_server.text.grammars.lark import unenforceable
from slipstream_server.text.grammars.schema_faults import Schema
from slipstream_server.text.grammars.trial import Relaxed, Trial, relax_schemas, try_grammar

_CACHE_SIZE = 1024
_COPIES_AT_FULL_SIZE = 16  # Each completion has its own copy, so more of them must be smaller.


@dataclass
class _Running:
    """One trial for all the requests of a burst, which often share their grammar."""

    task: asyncio.Task[Trial]
    waiters: int = 0


class GrammarValidator:
    """All its methods run on one event loop."""

    def __init__(self, caps: Caps) -> None:
        self._caps = caps
        self._trials = Lanes(try_grammar, caps.grammar_timeout)
        self._relaxing = Lanes(relax_schemas, caps.grammar_timeout)
        self._running: dict[bytes, _Running] = {}
        self._known: OrderedDict[bytes, Trial] = OrderedDict()  # Least recent first.

    async def check(self, grammar: str, copies: int) -> Trial:
        limit = self._caps.max_grammar_size // max(1, copies // _COPIES_AT_FULL_SIZE)
        if len(grammar) > limit:
            raise unenforceable(
                f"it is longer than {limit} characters, which is the limit for {copies} "
                "completions (--max-grammar-size)"
            )
        key = hashlib.blake2b(grammar.encode(errors="surrogatepass")).digest()
        self._known[key] = trial = self._known.get(key) or await self._join_trial(grammar, key)
        self._known.move_to_end(key)
        if len(self._known) > _CACHE_SIZE:
            self._known.popitem(last=False)
        if trial.error:
            raise unenforceable(trial.error)
        if (size := trial.size + copies * trial.copy_size) > self._caps.max_grammar_bytes // 2:
            raise unenforceable(f"it takes {size} bytes, more than half of --max-grammar-bytes")
        return trial

    async def relax(self, schemas: list[Schema], size: int) -> list[Relaxed]:
        """`size` is about how many characters they have."""
        try:
            return [Relaxed(*each) for each in await self._relaxing.run(schemas, size)]
        except Overrun as error:
            raise unenforceable(f"compiling it {error}") from None

    def close(self) -> None:
        self._trials.close()
        self._relaxing.close()

    async def _join_trial(self, grammar: str, key: bytes) -> Trial:
        if key not in self._running:
            self._running[key] = _Running(asyncio.create_task(self._try(grammar)))
        running = self._running[key]
        running.waiters += 1
        try:
            await asyncio.wait([running.task])  # Unlike a plain await, this never cancels it.
            return running.task.result()
        finally:
            running.waiters -= 1
            if not running.waiters:
                self._running.pop(key).task.cancel()

    async def _try(self, grammar: str) -> Trial:
        try:
            return Trial(*await self._trials.run(grammar, len(grammar)))
        except Overrun as error:  # This is not remembered, since a busy machine may be the cause.
            raise unenforceable(f"compiling it {error}") from None
