"""The output of one client request, buffered until the API reads it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from slipstream_engine.contract import Logprobs
from slipstream_server.config.caps import Caps
from slipstream_server.errors import NotReading, ServiceError
from slipstream_server.orchestrator.messages import PromptReport
from slipstream_server.service.generation_options import GenerationOptions

FinishReason = Literal["stop", "length"]

_DELTAS_AT_ONCE = 512


class TokenDelta(NamedTuple):
    """What one step added to one choice."""

    choice: int  # Counted across prompts: each prompt's choices come together.
    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]
    finish_reason: FinishReason | None
    prompt: PromptReport | None  # Only in a choice's first delta.


def _join_deltas(deltas: Sequence[TokenDelta]) -> TokenDelta:
    """Consecutive deltas of one choice, as one."""
    return deltas[0]._replace(
        text="".join(delta.text for delta in deltas),
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
        finish_reason=deltas[-1].finish_reason,
    )


async def cooperatively(deltas: Sequence[TokenDelta]) -> AsyncIterator[TokenDelta]:
    """Iterates over the deltas, and now and then lets other streams use the event loop."""
    for count, delta in enumerate(deltas, 1):
        yield delta
        if count % _DELTAS_AT_ONCE == 0:
            await asyncio.sleep(0)


@dataclass
class TokenUsage:
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """Iterating gives the deltas that have arrived, until every choice has finished.

    The owner must `close` it, which aborts whatever is unfinished.
    """

    def __init__(
        self,
        ids: range,
        prompt_tokens: int,
        options: GenerationOptions,
        caps: Caps,
        close: Callable[[], None],
    ) -> None:
        self.ids = ids  # The ids of the replica's requests, one for each choice.
        self.options = options
        self.usage = TokenUsage(prompt_tokens)
        self.close = close
        self.error: ServiceError | None = None
        self.is_being_read = False  # Some of it may have reached the client.
        self._caps = caps
        self._unfinished = len(ids)
        self._deltas: list[TokenDelta] = []
        self._max_deltas = caps.max_unread_tokens
        self._is_streamed = True
        self._is_writing = False  # If so, a backlog is the client's fault and not the server's.
        self._waiter: asyncio.Future[None] | None = None  # Costs less per token than an Event.

    @property
    def is_done(self) -> bool:
        return not (self._unfinished or self._deltas)

    def put(self, delta: TokenDelta) -> None:
        self.usage.completion_tokens += len(delta.tokens)
        self._unfinished -= delta.finish_reason is not None
        self._deltas.append(delta)
        if len(self._deltas) > self._max_deltas and (self._is_writing or not self._is_streamed):
            self._overflow()
        elif self._is_streamed or not self._unfinished:
            self._wake()

    def discard(self, choices: Collection[int]) -> None:
        """Drops the deltas of unfinished choices that the client has not read any of."""
        for delta in (x for x in self._deltas if x.choice in choices):
            self.usage.completion_tokens -= len(delta.tokens)
            if delta.prompt and delta.choice % self.options.n == 0:
                self.usage.cached_tokens -= delta.prompt.cached_tokens
        self._deltas = [delta for delta in self._deltas if delta.choice not in choices]

    def fail(self, error: ServiceError) -> None:
        self.error = self.error or error
        self._wake()

    def _overflow(self) -> None:
        self._deltas = []
        if self._is_streamed:
            self.fail(NotReading(f"{self._max_deltas} tokens lay unread (--max-unread-tokens)"))
        else:
            found = "more tokens and logprobs than a reply that is not streamed may hold"
            self.fail(self._caps.exceeded("max_request_tokens", found))

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def __aiter__(self) -> AsyncIterator[list[TokenDelta]]:
        loop = asyncio.get_running_loop()  # Once, since each call asks the system for the pid.
        while self._deltas or self._unfinished or self.error:
            if self._deltas:
                deltas, self._deltas, self.is_being_read = self._deltas, [], True
                self._is_writing = True
                yield deltas
                self._is_writing = False
            elif self.error:
                raise self.error
            else:
                self._waiter = loop.create_future()
                await self._waiter

    async def finished(self) -> None:
        """Waits for the end without reading, so that a lost choice can still be retried."""
        self._is_streamed = False
        self._max_deltas = self._caps.max_request_tokens // self.options.entries_per_token
        if len(self._deltas) > self._max_deltas:
            self._overflow()
        while self._unfinished and not self.error:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.error:
            raise self.error

    async def whole(self) -> list[TokenDelta]:
        """Waits for the end, and returns each choice as one delta."""
        await self.finished()
        by_choice: list[list[TokenDelta]] = [[] for _ in self.ids]
        async for deltas in self:
            async for delta in cooperatively(deltas):
                by_choice[delta.choice].append(delta)
        joined = []
        for deltas in by_choice:
            joined.append(_join_deltas(deltas))
            if len(deltas) > _DELTAS_AT_ONCE:
                await asyncio.sleep(0)
        return joined
