"""What every front end calls: prompts in, generations out. Text stops here."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from slipstream_server.errors import (
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    ServiceError,
    Unavailable,
)
from slipstream_server.generation import Choice, Generation, GenerationOptions
from slipstream_server.generation_defaults import GenerationDefaults
from slipstream_server.metrics import Metrics
from slipstream_server.orchestrator.messages import Request, Update, Vocabulary
from slipstream_server.replicas.router import Router
from slipstream_server.text.chat_template import ChatTemplate
from slipstream_server.text.grammars import check_grammar, unenforceable
from slipstream_server.text.tokenizer import NoTokenizer, Tokenizer
from slipstream_server.throughput import Throughput

# Above any real use, and low enough that one request cannot stall the event loop.
MAX_REQUEST_BYTES = 16 * 2**20
MAX_CHOICES = 1024
_GRAMMAR_CHECKS_AT_ONCE = 4


def check_choice_count(count: int) -> None:
    if count > MAX_CHOICES:
        raise InvalidRequest(f"a request may ask for {MAX_CHOICES} completions, not {count}")


class Service:
    """Lives on one event loop."""

    def __init__(
        self,
        model_name: str,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        router: Router,
        defaults: GenerationDefaults = GenerationDefaults(),  # noqa: B008  (It is frozen.)
    ) -> None:
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.limits = router.limits
        self.info = router.info
        self.replica_count = len(router.replicas)
        self.front_end_count = router.seat.of
        self.profile = router.profile
        self.throughput = Throughput(router.replicas)
        self.metrics = Metrics(router, self.throughput, model_name)
        self.template = template
        self._stop_ids = sorted(x for x in tokenizer.stop_ids if x < self.limits.vocab_size)
        self._takes_grammars = bool(self._stop_ids) and not isinstance(tokenizer, NoTokenizer)
        self._router = router
        # Of its own, so that slow grammars never hold up the threads that tokenize.
        self._checking = ThreadPoolExecutor(_GRAMMAR_CHECKS_AT_ONCE)
        self._choices: dict[int, Choice] = {}  # The unfinished ones, by request id.
        self._next_id = router.first_request_id
        self._draining = False
        self._idle = asyncio.Event()
        self._idle.set()

    async def start(self) -> None:
        await self._router.start(self._deliver, self._lose)
        if self._takes_grammars:
            ids = range(self.limits.vocab_size)
            tokens = list(map(self.tokenizer.token_bytes, ids))
            special = list(filter(self.tokenizer.is_special, ids))
            await self._router.learn(Vocabulary(tokens, special, self._stop_ids))

    async def drain(self, seconds: float) -> None:
        """Refuses new work, and gives the old until the deadline to finish."""
        self._draining = True
        try:
            await asyncio.wait_for(self._idle.wait(), seconds)
        except TimeoutError:
            self.fail_all(Unavailable("the server shut down before the request finished"))
        self._router.stop()

    def fail_all(self, error: ServiceError) -> None:
        for generation in {choice.generation for choice in self._choices.values()}:
            self._fail(generation, error)

    @property
    def problem(self) -> str | None:
        """Why the server takes no work, if it does not."""
        return self._router.failure or ("the server is shutting down" if self._draining else None)

    async def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return await asyncio.to_thread(self._encode, text, add_special_tokens)

    async def generate(
        self, prompts: Sequence[Sequence[int]], options: GenerationOptions
    ) -> Generation:
        """Returns once the request is queued, so that a refusal can still choose its status."""
        self.check_ids([token for token, _ in options.sampling.logit_bias], "logit_bias")
        if options.grammar:
            await self._check_grammar(options.grammar)
        if problem := self.problem:
            raise Unavailable(problem)
        count = len(prompts) * options.choices
        check_choice_count(count)
        ids = range(self._next_id, self._next_id + count)
        self._next_id += count
        requests = self._requests(ids, prompts, options)
        generation = Generation(ids, sum(map(len, prompts)), lambda: self._abort(ids, "abort"))
        for index, request in enumerate(requests):
            choice = Choice(generation, index, len(request.prompt), options, self.tokenizer)
            self._choices[request.id] = choice
        self._idle.clear()
        try:
            await self._router.submit(requests)
        except BaseException as error:  # A refusal, or the caller was cancelled.
            self.metrics.refusals.inc(isinstance(error, Overloaded))
            self._abort(ids, None if isinstance(error, ServiceError) else "abort")
            raise
        return generation

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Spares the seconds and gigabytes that tokenizing a hopeless text would take.
        if len(text) > self.limits.max_model_len * self.tokenizer.longest_token:
            raise self._too_long(f"the prompt has {len(text)} characters, which cannot fit")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    async def _check_grammar(self, grammar: str) -> None:
        if not self._takes_grammars:
            raise InvalidRequest(
                "structured output needs a model with a tokenizer and a stop token"
            )
        await asyncio.get_running_loop().run_in_executor(self._checking, check_grammar, grammar)

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        # JAX would clamp such an index without a word.
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.limits.vocab_size:
                raise InvalidRequest(
                    f"{param}: token id {token} is outside the vocabulary, "
                    f"which is 0 to {self.limits.vocab_size - 1}",
                    param=param,
                )

    def _requests(
        self, ids: range, prompts: Sequence[Sequence[int]], options: GenerationOptions
    ) -> list[Request]:
        # A grammar ends with a stop token, and has nothing to allow after it.
        eos = frozenset() if options.ignore_eos and not options.grammar else self.tokenizer.stop_ids
        stop_ids = options.stop_ids | eos
        # With one seed, prompts would share their noise, and equal ones their answer.
        seeds = itertools.count(options.sampling.seed, 0 if options.seed_given else 1)
        checked = [(tuple(x), self.max_tokens_for(x, options), next(seeds)) for x in prompts]
        return [
            Request(
                id=request_id,
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=dataclasses.replace(options.sampling, seed=seed, choice=choice),
                stop_ids=stop_ids,
                score_prompt=options.score_prompt,
                min_tokens=options.min_tokens,
                grammar=options.grammar,
            )
            for request_id, ((prompt, max_tokens, seed), choice) in zip(
                ids, itertools.product(checked, range(options.choices)), strict=True
            )
        ]

    def max_tokens_for(self, prompt: Sequence[int], options: GenerationOptions) -> int:
        """Checks a prompt, and settles how many tokens may follow it."""
        if not prompt:
            raise InvalidRequest("the prompt is empty", param="prompt")
        room = self.limits.max_model_len - len(prompt)
        if room < 0 or (room == 0 and options.max_tokens is None):
            raise self._too_long(f"the prompt has {len(prompt)} tokens, which leaves no room")
        self.check_ids(prompt, "prompt")
        if options.max_tokens is None:
            if options.min_tokens > room:
                raise self._too_long(
                    f"the prompt has {len(prompt)} tokens and min_tokens is {options.min_tokens}"
                )
            return min(room, max(options.default_max_tokens or room, options.min_tokens))
        if options.min_tokens > options.max_tokens:
            raise InvalidRequest(
                f"min_tokens is {options.min_tokens}, above max_tokens of {options.max_tokens}",
                param="min_tokens",
            )
        if options.max_tokens > room:
            raise self._too_long(
                f"the prompt has {len(prompt)} tokens and max_tokens is {options.max_tokens}"
            )
        return options.max_tokens

    def _too_long(self, detail: str) -> InvalidRequest:
        # Clients look in the message for this code, or for the words "maximum context length".
        code, limit = "context_length_exceeded", self.limits.max_model_len
        return InvalidRequest(
            f"the maximum context length is {limit} tokens, but {detail} ({code})", code=code
        )

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            choice = self._choices.get(update.request_id)
            if choice is None:
                continue  # Aborted, while this update was on its way.
            if update.finish == "error":
                error: ServiceError = GenerationFailed("the model's logits were not finite")
                if update.grammar_error:  # The client's doing, so that it does not try again.
                    error = unenforceable(update.grammar_error)
                self._fail(choice.generation, error)
                continue
            finish = choice.receive(update)
            if update.prompt:
                self.metrics.prompt_tokens.inc(choice.prompt_tokens)
                if choice.prompt_tokens:  # Only a prompt's first choice counts it.
                    self.metrics.prompt_length.observe(choice.prompt_tokens)
                self.metrics.queue_time.observe(update.prompt.queued_seconds)
                self.metrics.time_to_first_token.observe(choice.first_token_at - choice.queued_at)
            if finish:
                if not update.finish:  # A stop string, which the replica knows nothing of.
                    self._router.abort(update.request_id)
                self._finish(update.request_id, finish)

    def _lose(self, request_ids: list[int], cause: str) -> None:
        for generation in {self._choices[request_id].generation for request_id in request_ids}:
            self._fail(generation, GenerationFailed(cause))

    def _finish(self, request_id: int, reason: str) -> None:
        choice, now = self._forget(request_id), time.monotonic()
        self.metrics.requests.labels(reason).inc()
        self.metrics.duration.observe(now - choice.queued_at)
        self.metrics.output_length.observe(choice.generated_tokens)
        if choice.generated_tokens > 1:
            gaps = choice.generated_tokens - 1
            self.metrics.time_per_token.observe((now - choice.first_token_at) / gaps)

    def _fail(self, generation: Generation, error: ServiceError) -> None:
        self._abort(generation.ids, "error")
        generation.fail(error)

    def _abort(self, ids: Iterable[int], reason: str | None) -> None:
        for request_id in ids:
            if request_id in self._choices:
                self._router.abort(request_id)
                self._forget(request_id)
                if reason:
                    self.metrics.requests.labels(reason).inc()

    def _forget(self, request_id: int) -> Choice:
        choice = self._choices.pop(request_id)
        if not self._choices:
            self._idle.set()
        return choice
