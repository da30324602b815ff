"""One client request on its way back: a replica's updates in, text deltas out."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from slipstream_engine.contract import Logprobs, Sampling
from slipstream_server.config.caps import Caps
from slipstream_server.errors import NotReading, ServiceError
from slipstream_server.orchestrator.messages import PromptReport, Request, Update
from slipstream_server.text.tokenizers.detokenizer import Detokenizer, StopStrings
from slipstream_server.text.tokenizers.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]

_DELTAS_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    max_tokens: int | None = None  # None takes the room that the context has left,
    default_max_tokens: int | None = None  # but no more than this,
    default_max_length: int | None = None  # nor than this length in all calls for.
    min_tokens: int = 0  # Nothing but the end of a grammar stops an answer before this.
    default_min_tokens: int = 0  # The same, as far as the limit on the length allows.
    sampling: Sampling  # The service sets its seed for each prompt.
    seed: int | None = None  # None is random.
    choices: int = 1  # For each prompt.
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    score_prompt: bool = False
    starts_text: bool = False  # The answer is a text of its own, and not a continuation.
    grammar: str | None = None  # From `grammars.grammar_of`.
    spoken_specials: frozenset[int] = frozenset()  # Special tokens to spell out in the text.
    cache_salt: str = ""


class Delta(NamedTuple):
    """What one step added to one choice."""

    choice: int  # Counted across prompts: each prompt's choices come together.
    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]
    finish_reason: FinishReason | None
    prompt: PromptReport | None  # Only in a choice's first delta.


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Consecutive deltas of one choice, as one."""
    return deltas[0]._replace(
        text="".join(delta.text for delta in deltas),
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
        finish_reason=deltas[-1].finish_reason,
    )


async def in_turns(deltas: Sequence[Delta]) -> AsyncIterator[Delta]:
    """Lets the other streams have the event loop now and then."""
    for count, delta in enumerate(deltas, 1):
        yield delta
        if count % _DELTAS_AT_ONCE == 0:
            await asyncio.sleep(0)


@dataclass
class Usage:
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
        self.ids = ids  # Of the replica's requests, one for each choice.
        self.options = options
        self.usage = Usage(prompt_tokens)
        self.close = close
        self.error: ServiceError | None = None
        self.is_being_read = False  # Some of it may have reached the client.
        self._caps = caps
        self._unfinished = len(ids)
        self._deltas: list[Delta] = []
        self._room = caps.max_unread_tokens
        self._is_streamed = True
        self._is_writing = False  # Or else it is we who are behind, and not the client.
        self._waiter: asyncio.Future[None] | None = None  # Cheaper than an event, for each token.

    @property
    def is_done(self) -> bool:
        return not (self._unfinished or self._deltas)

    def put(self, delta: Delta) -> None:
        self.usage.completion_tokens += len(delta.tokens)
        self._unfinished -= delta.finish_reason is not None
        self._deltas.append(delta)
        if len(self._deltas) > self._room and (self._is_writing or not self._is_streamed):
            self._overflow()
        elif self._is_streamed or not self._unfinished:
            self._wake()

    def take_back(self, choices: Collection[int]) -> None:
        """Of unfinished choices, none of which has been read."""
        for delta in (x for x in self._deltas if x.choice in choices):
            self.usage.completion_tokens -= len(delta.tokens)
            if delta.prompt and delta.choice % self.options.choices == 0:
                self.usage.cached_tokens -= delta.prompt.cached_tokens
        self._deltas = [delta for delta in self._deltas if delta.choice not in choices]

    def fail(self, error: ServiceError) -> None:
        self.error = self.error or error
        self._wake()

    def _overflow(self) -> None:
        self._deltas = []
        if self._is_streamed:
            self.fail(NotReading(f"{self._room} tokens lay unread (--max-unread-tokens)"))
        else:
            found = "more tokens and logprobs than a reply that is not streamed may hold"
            self.fail(self._caps.exceeded("max_request_tokens", found))

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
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
        """Reads nothing while it waits, so that a choice can start again on another replica."""
        self._is_streamed = False
        self._room = self._caps.max_request_tokens // (1 + (self.options.sampling.logprobs or 0))
        if len(self._deltas) > self._room:
            self._overflow()
        while self._unfinished and not self.error:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.error:
            raise self.error

    async def whole(self) -> list[Delta]:
        """Waits for the end, and gives each choice as one delta."""
        await self.finished()
        by_choice: list[list[Delta]] = [[] for _ in self.ids]
        async for deltas in self:
            async for delta in in_turns(deltas):
                by_choice[delta.choice].append(delta)
        joined = []
        for deltas in by_choice:
            joined.append(join_deltas(deltas))
            if len(deltas) > _DELTAS_AT_ONCE:
                await asyncio.sleep(0)
        return joined


class Choice:
    """Turns one sequence's updates into deltas."""

    def __init__(self, generation: Generation, request: Request, tokenizer: Tokenizer) -> None:
        options = generation.options
        self.generation = generation
        self.request = request
        self.index = request.id - generation.ids.start
        self._counts_prompt = self.index % options.choices == 0
        self.prompt_tokens = len(request.prompt) if self._counts_prompt else 0
        self.queued_at = self.first_token_at = time.monotonic()
        self.was_moved = False
        self._tokenizer = tokenizer
        self._spellings = {x: tokenizer.token_bytes(x).decode() for x in options.spoken_specials}
        self._min_tokens = request.min_tokens
        self._begin()

    def start_again(self) -> None:
        self.was_moved = True
        self._begin()

    def _begin(self) -> None:
        options = self.generation.options
        self.has_started = False
        self.generated_tokens = 0
        # A grammar sees each token's own bytes, so no space may be taken off the first.
        starts_text = options.starts_text and options.grammar is None
        self._detokenizer = Detokenizer(self._tokenizer, starts_text=starts_text)
        self._stops = StopStrings(options.stop)

    def receive(self, update: Update) -> FinishReason | None:
        _, tokens, logprobs, ending, prompt, _ = update
        self.generated_tokens += len(tokens)
        if prompt:
            self.has_started, self.first_token_at = True, time.monotonic()
            if self._counts_prompt:
                self.generation.usage.cached_tokens += prompt.cached_tokens
        text = ""
        # A stop token is delivered as an id, and never as text.
        for token in tokens[:-1] if ending == "stop" else tokens:
            if token in self._spellings:
                text += self._detokenizer.flush() + self._spellings[token]
            else:
                text += self._detokenizer.add(token)
        if ending:
            text += self._detokenizer.flush()
        if self.generated_tokens > self._min_tokens:
            text = self._stops.add(text)
        finish: FinishReason | None = None
        if ending or self._stops.found:
            text += self._stops.flush()
            finish = "length" if ending == "length" and not self._stops.found else "stop"
        self.generation.put(Delta(self.index, text, tokens, logprobs, finish, prompt))
        return finish
