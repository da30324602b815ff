"""The output of one client request, buffered until the API reads it."""

import asyncio
import contextlib
import itertools
import operator
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass

from slipstream_server.config.caps import Caps
from slipstream_server.errors import NotReading, Overloaded, ServiceError
from slipstream_server.service.deltas import DeltaQueue, TokenDelta, join_deltas, pack, unpack
from slipstream_server.service.generation_options import GenerationOptions
from slipstream_server.service.pending import current_reservation

_CHOICE = operator.attrgetter("choice")


@dataclass
class TokenUsage:
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    has_prediction: bool = False
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Generation:
    """Iterating gives the deltas that have arrived, in batches, until every choice has finished.

    The owner must `close` it, which aborts whatever is unfinished.
    """

    def __init__(
        self,
        ids: range,
        prompt_tokens: int,
        options: GenerationOptions,
        caps: Caps,
        abort: Callable[[], None],
    ) -> None:
        self.ids = ids  # The ids of the replica's requests, one for each choice.
        self.options = options
        self.usage = TokenUsage(prompt_tokens, has_prediction=options.prediction is not None)
        self.error: ServiceError | None = None
        self.is_being_read = False  # Some of it may have reached the client.
        # These two are of the choice that started first. The second is on the monotonic clock.
        self.queued_seconds = 0.0
        self.first_token_at: float | None = None
        self.stop_strings: dict[int, str] = {}  # By choice, the one that ended it.
        self._abort = abort
        self._caps = caps
        self._unfinished = len(ids)
        self._deltas = DeltaQueue(options.entries_per_token)
        self._max_deltas = caps.max_unread_tokens
        self._reservation = current_reservation.get()
        self._taken_bytes = 0  # What the API has taken from the queue, and has not sent yet.
        self._is_streamed = True
        self._is_writing = False  # If so, a backlog is the client's fault and not the server's.
        self._waiter: asyncio.Future[bool] | None = None  # Costs less per token than an Event.

    @property
    def is_done(self) -> bool:
        return not (self._unfinished or self._deltas.count)

    def put(self, delta: TokenDelta) -> None:
        self.usage.completion_tokens += len(delta.tokens)
        self._unfinished -= delta.finish_reason is not None
        if self._deltas.put(delta):
            with contextlib.suppress(Overloaded):  # The reader gets it as `error`.
                self.hold(0)
        if self._deltas.count > self._max_deltas and (self._is_writing or not self._is_streamed):
            self._overflow()
        elif (self._is_streamed or not self._unfinished) and (waiter := self._waiter):
            self._waiter = None  # This repeats `_wake`, to save a call for each token.
            if not waiter.done():
                waiter.set_result(False)

    def hold(self, size: int) -> None:
        """Counts what the API has made of a batch, until it takes the next."""
        try:
            if self._reservation:
                self._reservation.hold_output(self._deltas.packed_bytes + self._taken_bytes + size)
        except Overloaded as error:
            self._drop(error)
            raise
        self._taken_bytes += size

    def discard(self, choices: Collection[int]) -> None:
        """Drops the deltas of unfinished choices that the client has not read any of."""
        earlier, self._deltas = self._deltas, DeltaQueue(self.options.entries_per_token)
        for delta in itertools.chain.from_iterable(iter(earlier.take, [])):
            if delta.choice not in choices:
                self._deltas.put(delta)
                continue
            self.usage.completion_tokens -= len(delta.tokens)
            if delta.prompt and delta.choice % self.options.n == 0:
                self.usage.cached_tokens -= delta.prompt.cached_tokens

    def fail(self, error: ServiceError) -> None:
        self.error = self.error or error
        self._wake()

    def poll(self) -> None:
        """If the reader is waiting for deltas, gives it an empty batch."""
        self._wake(is_poll=True)

    def close(self) -> None:
        self._abort()
        if self._reservation:
            self._reservation.hold_output(0)
            self._reservation = None

    def _overflow(self) -> None:
        if self._is_streamed:
            self._drop(NotReading(f"{self._max_deltas} tokens lay unread (--max-unread-tokens)"))
        else:
            found = "more tokens and logprobs than a reply that is not streamed may hold"
            self._drop(self._caps.exceeded("max_request_tokens", found))

    def _drop(self, error: ServiceError) -> None:
        self._deltas = DeltaQueue(self.options.entries_per_token)
        self.hold(0)
        self.fail(error)

    def _wake(self, *, is_poll: bool = False) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(is_poll)

    async def __aiter__(self) -> AsyncIterator[list[TokenDelta]]:
        loop = asyncio.get_running_loop()  # Once, since each call asks the system for the pid.
        while self._deltas.count or self._unfinished or self.error:
            if self._deltas.count:
                if self._deltas.packed_bytes:
                    self.hold(self._deltas.unpacked_bytes())
                self.is_being_read = self._is_writing = True
                yield (deltas := self._deltas.take())
                self._is_writing = False
                if self._taken_bytes:
                    deltas.clear()  # The reader still refers to the list.
                    self.hold(-self._taken_bytes)
                    await asyncio.sleep(0)  # Other streams get a turn between full batches.
            elif self.error:
                raise self.error
            else:
                self._waiter = loop.create_future()
                if await self._waiter:
                    yield []

    async def finished(self) -> None:
        """Waits for the end without reading, so that a lost choice can still be retried."""
        self._is_streamed = False
        self._max_deltas = self._caps.max_request_tokens // self.options.entries_per_token
        if self._deltas.count > self._max_deltas:
            self._overflow()
        while self._unfinished and not self.error:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.error:
            raise self.error

    async def whole(self) -> Iterator[TokenDelta]:
        """Waits for the end, and gives each choice as one delta, unpacked only in its turn."""
        await self.finished()
        self._taken_bytes, parts = self._deltas.packed_bytes, [list[bytes]() for _ in self.ids]
        while deltas := self._deltas.take():
            for choice, own in itertools.groupby(sorted(deltas, key=_CHOICE), _CHOICE):
                parts[choice].append(pack(list(own)))
            if self._deltas.count:
                await asyncio.sleep(0)
        return (join_deltas([x for part in own for x in unpack(part)]) for own in parts)
