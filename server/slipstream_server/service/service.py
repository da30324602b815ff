"""What every front end calls: prompts in, generations out. Text stops here."""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import secrets
from array import array
from collections.abc import Sequence

from slipstream_engine.contract import EngineInfo
from slipstream_server.config.caps import DEFAULT_CAPS, Caps
from slipstream_server.errors import InvalidRequest, Overloaded, ServiceError, Unavailable
from slipstream_server.orchestrator.messages import Request, Vocabulary
from slipstream_server.routing.router import Router
from slipstream_server.service import request_log
from slipstream_server.service.deliveries import Deliveries
from slipstream_server.service.generation import Choice, Generation, GenerationOptions
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.pending import Pending
from slipstream_server.service.thread_pool import Offload
from slipstream_server.telemetry.metrics import Metrics
from slipstream_server.telemetry.throughput import Throughput
from slipstream_server.text.grammars.grammar_check import GrammarCheck
from slipstream_server.text.templates.chat_template import ChatTemplate
from slipstream_server.text.templates.control_tokens import MarkerGuard
from slipstream_server.text.tokenizers.tokenizer import NoTokenizer, Tokenizer

# How long a front end waits for its replicas to answer. One that replaces another must not wait
# for a replica that is being replaced too.
_FIRST_WAIT_SECONDS, _LATER_WAIT_SECONDS = 60, 1
_USUAL_TOKEN, _SLICE = 6, 2**16  # In characters.


class Service:
    """Lives on one event loop."""

    def __init__(
        self,
        model_name: str,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        router: Router,
        defaults: GenerationDefaults = GenerationDefaults(),  # noqa: B008  (It is frozen.)
        caps: Caps = DEFAULT_CAPS,
    ) -> None:
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.caps = caps
        self.limits = router.limits
        self.replica_count = len(router.replicas)
        self.front_end_count = router.seat.of
        self.profile = router.profile
        self.throughput = Throughput(router.replicas)
        self.metrics = Metrics(router, self.throughput, model_name)
        self.template = template
        self.marker_guard = functools.cache(functools.partial(MarkerGuard, tokenizer, template))
        self.offload = Offload()
        # Apart, so that a slow template holds up no other kind of request.
        self.offload_template = Offload(
            caps.template_timeout,
            "too many chats are waiting for the template (--template-timeout)",
        )
        self.pending = Pending(caps.max_pending_bytes)
        self._stop_ids = sorted(x for x in tokenizer.stop_ids if x < self.limits.vocab_size)
        added = tokenizer.added_spellings.items()
        self._special_ids = {text: token for token, text in added if tokenizer.is_special(token)}
        self._takes_grammars = bool(self._stop_ids) and not isinstance(tokenizer, NoTokenizer)
        self._router = router
        self._grammar_check = GrammarCheck(caps)
        self._deliveries = Deliveries(router, self.metrics)
        self.fail_all = self._deliveries.fail_all
        self._next_id = router.first_request_id
        self.is_draining = False
        self._changed = asyncio.Event()

    async def start(self) -> None:
        vocabulary, router = None, self._router
        if self._takes_grammars:
            ids = range(self.limits.vocab_size)
            tokens = list(map(self.tokenizer.token_bytes, ids))
            special = list(filter(self.tokenizer.is_special, ids))
            vocabulary = Vocabulary(tokens, special, self._stop_ids)
        router.start(vocabulary, self._deliveries.deliver, self._deliveries.lose, self._announce)
        patience = _LATER_WAIT_SECONDS if router.seat.restarts else _FIRST_WAIT_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not all(replica.is_up for replica in router.replicas):
                    await self.next_change()

    async def drain(self, seconds: float) -> None:
        """Refuses new work, and gives the old until the deadline to finish."""
        self.is_draining = True
        self._announce()
        try:
            async with asyncio.timeout(seconds):
                await self.pending.none_left.wait()
        except TimeoutError:
            self.fail_all(Unavailable("the server shut down before the request finished"))
        self._router.stop()
        self._grammar_check.close()
        self.template.close()

    @property
    def info(self) -> EngineInfo:
        return self._router.info

    @property
    def problem(self) -> str | None:
        """Why the server takes no work, if it does not."""
        return "the server is shutting down" if self.is_draining else self._router.problem

    async def next_change(self) -> None:
        """Returns when `problem` may have changed."""
        await self._changed.wait()

    def check_room(self) -> None:
        """Under overload, this spares the work on a request that no replica would take."""
        if problem := self.problem:
            raise Unavailable(problem)
        if self._router.balancer.is_full:
            self.metrics.refusals.inc()
            raise Overloaded("the queue is full (--max-queued-requests); try again shortly")

    async def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return await self.offload(self._encode, text, add_special_tokens)

    async def generate(
        self, prompts: Sequence[Sequence[int]], options: GenerationOptions
    ) -> Generation:
        """Returns once the request is queued, so that a refusal can still choose its status."""
        count, prompt_tokens = len(prompts) * options.choices, sum(map(len, prompts))
        self.check_counts(len(prompts), options.choices)
        self._check_tokens(prompt_tokens, options)
        self.check_ids([token for token, _ in options.sampling.logit_bias], "logit_bias")
        if options.grammar:
            if not self._takes_grammars:
                raise InvalidRequest(
                    "structured output needs a model with a tokenizer and a stop token"
                )
            self.check_room()
            await self._grammar_check(options.grammar, count)
        if problem := self.problem:
            raise Unavailable(problem)
        ids = range(self._next_id, self._next_id + count)
        self._next_id += count
        requests = self._requests(ids, prompts, options)
        generation = Generation(
            ids, prompt_tokens, options, self.caps, lambda: self._deliveries.abort(ids, "abort")
        )
        for request in requests:
            self._deliveries.add(Choice(generation, request, self.tokenizer))
        try:
            await self._router.submit(requests)
        except BaseException as error:  # A refusal, or the caller was cancelled.
            self.metrics.refusals.inc(isinstance(error, Overloaded))
            self._deliveries.abort(ids, None if isinstance(error, ServiceError) else "abort")
            raise
        request_log.attach(generation)
        if generation.error and not generation.usage.completion_tokens:
            raise generation.error
        return generation

    def check_counts(self, prompts: int, choices: int) -> None:
        self.caps.check("max_prompts", prompts, "prompts", "prompt")
        self.caps.check("max_completions", prompts * choices, "completions", "n")

    def _check_tokens(self, prompt_tokens: int, options: GenerationOptions) -> None:
        each = 1 + (options.sampling.logprobs or 0) * options.score_prompt
        what = f"prompt tokens{' and logprobs' * (each > 1)} over all its completions"
        self.caps.check("max_request_tokens", prompt_tokens * options.choices * each, what)

    def check_length(self, tokens: int) -> None:
        if tokens > self.limits.max_model_len:
            raise self._too_long(f"the prompt has {tokens} tokens, which leaves no room")

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Spares the seconds and gigabytes that tokenizing a hopeless text would take.
        if len(text) > self.limits.max_model_len * self.tokenizer.longest_token:
            raise self._too_long(f"the prompt has {len(text)} characters, which cannot fit")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("the prompt holds a lone surrogate", param="prompt") from None
        if len(text) > max(_SLICE, self.limits.max_model_len * _USUAL_TOKEN):
            self._check_in_slices(text)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_in_slices(self, text: str) -> None:
        """Stops as soon as the text is sure to be too long."""
        least = 0
        for start in range(0, len(text), _SLICE):
            part = self.tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False)
            least += len(part) - self.tokenizer.longest_token  # What a cut could have added.
            if least > self.limits.max_model_len:
                raise self._too_long(f"the prompt has more than {least} tokens")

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
        # A replica takes integers of 64 bits, and nothing beyond these ranges has any effect.
        vocab = self.limits.vocab_size
        # A special token adds no text, so a stop string that spells one must stop at its id.
        spelled = {self._special_ids[text] for text in options.stop if text in self._special_ids}
        stop_ids = frozenset(x for x in options.stop_ids | eos | spelled if 0 <= x < vocab)
        sampling = dataclasses.replace(options.sampling, top_k=min(options.sampling.top_k, vocab))
        checked = [
            (tuple(x), self.max_tokens_for(x, options), _seed_for(x, options.seed)) for x in prompts
        ]
        return [
            Request(
                id=request_id,
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=dataclasses.replace(sampling, seed=seed, choice=choice),
                stop_ids=stop_ids,
                score_prompt=options.score_prompt,
                min_tokens=min(max_tokens, options.min_tokens or options.default_min_tokens),
                grammar=options.grammar,
                cache_salt=options.cache_salt,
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
            usual = options.default_max_tokens or room
            if total := options.default_max_length:
                # Llama 3's file has half its context here, so a long chat must still get an answer.
                usual = min(usual, max(total - len(prompt), total // 2, 1))
            return min(room, max(usual, options.min_tokens))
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


def _seed_for(prompt: Sequence[int], seed: int | None) -> int:
    """With the request's own seed, all prompts would share their noise, and lean the same way."""
    if seed is None:
        return secrets.randbits(64)
    key = (seed % 2**64).to_bytes(8)
    return int.from_bytes(hashlib.blake2b(array("i", prompt), digest_size=8, key=key).digest())
