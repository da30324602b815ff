"""Tokenizes prompts, checks them against the model's limits, and makes the replica's requests."""

import functools
import hashlib
import itertools
import logging
import random
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import replace

from slipstream_engine.contract import MAX_LOGIT_BIASES, Limits
from slipstream_server.config.caps import Caps
from slipstream_server.errors import InvalidRequest
from slipstream_server.orchestrator.messages import Request
from slipstream_server.service.generation_options import GenerationOptions
from slipstream_server.service.surrogates import repair_text
from slipstream_server.service.thread_pool import ThreadPool
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.tokenizer import NoTokenizer

log = logging.getLogger(__name__)

NO_GENERATION = "this is an embedding model, which cannot generate; use /v1/embeddings"
_USUAL_TOKEN, _SLICE = 6, 2**16  # In characters.


class InputProcessor:
    def __init__(
        self, tokenizer: Tokenizer, limits: Limits, caps: Caps, threads: ThreadPool
    ) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self._caps = caps
        self._threads = threads
        added = tokenizer.added_spellings.items()
        self.special_ids = {text: token for token, text in added if tokenizer.is_special(token)}

    async def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return await self._threads.run(self._encode, text, add_special_tokens)

    async def with_prediction(self, options: GenerationOptions) -> GenerationOptions:
        """Gives the replica the prediction's tokens, as far as an answer could reach."""
        if not self._limits.speculation or isinstance(self._tokenizer, NoTokenizer):
            needed = "a tokenizer" if self._limits.speculation else "--speculative-config"
            _warn_of_predictions(needed)
            return options
        most = self._limits.max_model_len
        text = (options.prediction or "")[: most * _USUAL_TOKEN]
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False)
        tokens = tuple((await self._threads.run(encode, text))[:most])
        return replace(options, base_request=replace(options.base_request, prediction=tokens))

    def check_counts(self, prompts: int, n: int) -> None:
        self._caps.check("max_prompts", prompts, "prompts", "prompt")
        self._caps.check("max_completions", prompts * n, "completions", "n")

    def check_request(self, prompts: Sequence[Sequence[int]], options: GenerationOptions) -> None:
        """The quick checks, which come before a grammar is compiled."""
        self.check_counts(len(prompts), options.n)
        self.check_options(options)
        entries = sum(options.prompt_entries(len(prompt)) for prompt in prompts)
        has_alternatives = bool(options.base_request.prompt_logprobs)
        what = f"prompt tokens{' and logprobs' * has_alternatives} over all its completions"
        self._caps.check("max_request_tokens", entries * options.n, what)

    def check_options(self, options: GenerationOptions) -> None:
        """Checks the settings whose range depends on the model or on how it was started."""
        if self._limits.pooling and not options.embeds:
            raise InvalidRequest(NO_GENERATION, code="unsupported")
        base = options.base_request
        self.check_logprobs(base.sampling.logprobs, "logprobs")
        self.check_logprobs(base.prompt_logprobs, "prompt_logprobs")
        if base.sampling.logit_bias:
            self.check_ids([token for token, _ in base.sampling.logit_bias], "logit_bias")
            self._logit_bias(options)

    def check_logprobs(self, alternatives: int | None, param: str) -> None:
        if (alternatives or 0) > (limit := self._limits.max_logprobs):
            message = f"{param}: {alternatives} is more than the limit of {limit} (--max-logprobs)"
            raise InvalidRequest(message, param=param)

    def check_length(self, tokens: int) -> None:
        if tokens > self._limits.max_model_len:
            raise self._too_long(f"the prompt has {tokens} tokens, which leaves no room")

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        # JAX would silently clamp an id that is out of range.
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._limits.vocab_size:
                raise InvalidRequest(
                    f"{param}: token id {token} is outside the vocabulary, "
                    f"which is 0 to {self._limits.vocab_size - 1}",
                    param=param,
                )

    def make_requests(
        self,
        ids: range,
        prompts: Sequence[Sequence[int]],
        options: GenerationOptions,
        seeds: random.Random | None = None,  # For a request that has no seed.
    ) -> list[Request]:
        """One request for each completion, with each prompt's completions together."""
        base, stop_ids = options.base_request, self._stop_ids(options)
        # A replica takes only 64-bit integers, and larger values of these two change nothing.
        top_k = min(base.sampling.top_k, self._limits.vocab_size)
        sampling = replace(base.sampling, top_k=top_k, logit_bias=self._logit_bias(options))
        wanted = options.defaults.min_tokens if options.min_tokens is None else options.min_tokens
        min_tokens = min(wanted, self._limits.max_model_len)
        checked = [
            (tuple(x), self.max_tokens_for(x, options), _seed_for(x, options.seed, seeds))
            for x in prompts
        ]
        return [
            replace(
                base,
                id=request_id,
                prompt=prompt,
                max_tokens=max_tokens,
                min_tokens=min_tokens,
                stop_ids=stop_ids,
                sampling=replace(sampling, seed=seed, choice=choice),
            )
            for request_id, ((prompt, max_tokens, seed), choice) in zip(
                ids, itertools.product(checked, range(options.n)), strict=True
            )
        ]

    def max_tokens_for(self, prompt: Sequence[int], options: GenerationOptions) -> int:
        """Checks a prompt, and returns how many tokens may follow it."""
        if not prompt:
            raise InvalidRequest("the prompt is empty", param="prompt")
        room = self._limits.max_model_len - len(prompt)
        if room < 0 or (room == 0 and options.max_tokens is None):
            raise self._too_long(f"the prompt has {len(prompt)} tokens, which leaves no room")
        self.check_ids(prompt, "prompt")
        if (start := options.base_request.prompt_logprobs_start) > len(prompt):
            raise InvalidRequest(
                f"prompt_logprobs_start is {start}, but the prompt has {len(prompt)} tokens",
                param="prompt_logprobs_start",
            )
        min_tokens = options.min_tokens or 0
        if options.max_tokens is None:
            if min_tokens > room:
                raise self._too_long(
                    f"the prompt has {len(prompt)} tokens and min_tokens is {min_tokens}"
                )
            usual = options.defaults.max_tokens or room
            if total := options.defaults.max_length:
                # Llama 3 sets max_length to half its context, and a longer chat still needs output.
                usual = min(usual, max(total - len(prompt), total // 2, 1))
            return min(room, max(usual, min_tokens))
        if min_tokens > options.max_tokens:
            raise InvalidRequest(
                f"min_tokens is {min_tokens}, above max_tokens of {options.max_tokens}",
                param="min_tokens",
            )
        if options.max_tokens > room:
            raise self._too_long(
                f"the prompt has {len(prompt)} tokens and max_tokens is {options.max_tokens}"
            )
        return options.max_tokens

    def _logit_bias(self, options: GenerationOptions) -> tuple[tuple[int, float], ...]:
        suppressed = (x for x in options.defaults.suppress_tokens if x < self._limits.vocab_size)
        biases = dict.fromkeys(suppressed, -100.0) | dict(options.base_request.sampling.logit_bias)
        if len(biases) > MAX_LOGIT_BIASES:
            raise InvalidRequest(
                f"logit_bias and the model's suppress_tokens have {len(biases)} tokens together, "
                f"and the limit is {MAX_LOGIT_BIASES}",
                param="logit_bias",
            )
        return tuple(biases.items())

    def _stop_ids(self, options: GenerationOptions) -> frozenset[int]:
        stop_ids = set(options.base_request.stop_ids)
        # A grammar ends with a stop token and allows nothing after it, so it overrules ignore_eos.
        if options.base_request.grammar or not options.ignore_eos:
            stop_ids |= self._tokenizer.stop_ids
        return frozenset(token for token in stop_ids if 0 <= token < self._limits.vocab_size)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Tokenizing a text that cannot fit could take seconds and gigabytes, so refuse it first.
        if len(text) > self._limits.max_model_len * self._tokenizer.longest_token:
            raise self._too_long(f"the prompt has {len(text)} characters, which cannot fit")
        text = repair_text(text)
        if len(text) > max(_SLICE, self._limits.max_model_len * _USUAL_TOKEN):
            self._check_in_slices(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_in_slices(self, text: str) -> None:
        """Tokenizes a slice at a time, and raises as soon as the text is sure to be too long."""
        least = 0
        for start in range(0, len(text), _SLICE):
            part = self._tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False)
            least += len(part) - self._tokenizer.longest_token  # A cut may add that many tokens.
            if least > self._limits.max_model_len:
                raise self._too_long(f"the prompt has more than {least} tokens")

    def _too_long(self, detail: str) -> InvalidRequest:
        # Clients look in the message for this code, or for the words "maximum context length".
        code, limit = "context_length_exceeded", self._limits.max_model_len
        return InvalidRequest(
            f"the maximum context length is {limit} tokens, but {detail} ({code})", code=code
        )


@functools.cache
def _warn_of_predictions(needed: str) -> None:
    log.warning("Ignoring each request's prediction, since that needs %s", needed)


def _seed_for(prompt: Sequence[int], seed: int | None, seeds: random.Random | None) -> int:
    """Mixes the prompt into the seed, so that the draws for different prompts are independent."""
    if seed is None:
        return seeds.getrandbits(64) if seeds else secrets.randbits(64)
    key = (seed % 2**64).to_bytes(8)
    return int.from_bytes(hashlib.blake2b(array("i", prompt), digest_size=8, key=key).digest())
