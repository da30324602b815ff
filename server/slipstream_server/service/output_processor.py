"""Turns replicas' updates into text deltas. Every accepted request ends here, exactly once."""

import itertools
import time
from collections.abc import Iterable

from slipstream_server.errors import (
    GenerationFailed,
    Overloaded,
    ServiceError,
    Unavailable,
    without_local_paths,
)
from slipstream_server.orchestrator.messages import Request, Update, share_prompt_logprobs
from slipstream_server.routing.router import Router
from slipstream_server.service.deltas import FinishReason, TokenDelta
from slipstream_server.service.generation import Generation
from slipstream_server.service.stop_checker import StopChecker
from slipstream_server.telemetry.metrics import FrontEndMetrics
from slipstream_server.text.grammars.lark import unenforceable
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.detokenizer import Detokenizer
from slipstream_server.text.tools.output_spec import PLAIN


class _MarkingDetokenizer(Detokenizer):
    """Marks plain text, so that the parser does not take a marker's letters for its token."""

    def add(self, token: int) -> str:
        return super().add(token).replace(PLAIN, "\ufffd").replace("<", f"<{PLAIN}")


class RequestState:
    """The state of one completion: its detokenizer, its stop strings and its timing."""

    def __init__(self, generation: Generation, request: Request, tokenizer: Tokenizer) -> None:
        options = generation.options
        self.generation = generation
        self.request = request
        self.index = request.id - generation.ids.start
        self._counts_prompt = self.index % options.n == 0
        self.prompt_tokens = len(request.prompt) if self._counts_prompt else 0
        self.queued_at = self.first_token_at = time.monotonic()
        self.was_retried = False
        self._tokenizer = tokenizer
        self._spellings = {x: tokenizer.token_bytes(x).decode() for x in options.kept_special_ids}
        self._spellings |= options.placeholders
        self._min_tokens = request.min_tokens
        self._accepted = self._rejected = 0  # Of the prediction's tokens.
        self._begin()

    def retry(self) -> None:
        self.was_retried = True
        self._count_prediction(-self._accepted, -self._rejected)
        self._begin()

    def _begin(self) -> None:
        options = self.generation.options
        self.has_started = False
        self.generated_tokens = 0
        # A grammar matches each token's own bytes, so the first must keep its leading space.
        starts_text = options.starts_text and self.request.grammar is None
        kind = _MarkingDetokenizer if options.output.marks_plain_text else Detokenizer
        keep_special = not options.skip_special_tokens
        self._detokenizer = kind(
            self._tokenizer, starts_text=starts_text, keep_special=keep_special
        )
        self._stops = StopChecker(options, self._spell_special) if options.stop else None
        self._needs_text = options.detokenize or bool(options.stop)

    def _spell_special(self, token: int) -> str:
        is_skipped = self.generation.options.skip_special_tokens
        return "" if is_skipped else self._tokenizer.token_bytes(token).decode(errors="replace")

    def _spell(self, stop: str) -> str:
        for token, placeholder in self.generation.options.placeholders.items():
            stop = stop.replace(placeholder, self._tokenizer.token_bytes(token).decode())
        return stop

    def _says_stop_token(self, token: int) -> bool:
        options = self.generation.options
        is_skipped = options.skip_special_tokens and self._tokenizer.is_special(token)
        return options.include_stop_str_in_output and not is_skipped

    def _count_prediction(self, accepted: int, rejected: int) -> None:
        self._accepted += accepted
        self._rejected += rejected
        self.generation.usage.accepted_prediction_tokens += accepted
        self.generation.usage.rejected_prediction_tokens += rejected

    def receive(self, update: Update) -> FinishReason | None:
        tokens, ending, prompt = update.tokens, update.finish, update.prompt
        self.generated_tokens += len(tokens)
        if prompt:
            self.has_started, self.first_token_at = True, time.monotonic()
            if self._counts_prompt:
                self.generation.usage.cached_tokens += prompt.cached_tokens
        if update.accepted_prediction or update.rejected_prediction:
            self._count_prediction(update.accepted_prediction, update.rejected_prediction)
        text, unsaid, said = "", "", tokens if self._needs_text else ()
        if ending == "stop" and not self._says_stop_token(tokens[-1]):
            # The stop token is delivered only as an id, but a stop string may end with it.
            said, unsaid = said[:-1], self.generation.options.placeholders.get(tokens[-1], "")
        for token in said:
            if token in self._spellings:
                text += self._detokenizer.flush() + self._spellings[token]
            else:
                text += self._detokenizer.add(token)
        if ending:
            text += self._detokenizer.flush()
        finish: FinishReason | None = ending and ("length" if ending == "length" else "stop")
        if self._stops:
            search = self.generated_tokens > self._min_tokens
            text = self._stops.add(text, search=search, final=ending is not None, unsaid=unsaid)
            if self._stops.found:
                finish = "stop"
                self.generation.stop_strings[self.index] = self._spell(self._stops.match)
        self.generation.put(TokenDelta(self.index, text, tokens, update.logprobs, finish, prompt))
        return finish


class OutputProcessor:
    def __init__(self, router: Router, metrics: FrontEndMetrics) -> None:
        self._router = router
        self._metrics = metrics
        self._states: dict[int, RequestState] = {}  # By request id.

    def add(self, state: RequestState) -> None:
        self._states[state.request.id] = state

    def process(self, updates: list[Update]) -> None:
        for update in share_prompt_logprobs(updates):
            state = self._states.get(update.request_id)
            if state is None:
                continue  # The request was aborted while this update was on its way.
            if update.finish == "error":
                error: ServiceError = GenerationFailed("the model's logits were not finite")
                if update.grammar_error:  # Reported as the client's error, so it does not retry.
                    error = unenforceable(update.grammar_error)
                if update.adapter_error and (adapter := state.request.adapter):
                    cause = update.adapter_error.replace(adapter.location, repr(adapter.name))
                    error = GenerationFailed(without_local_paths(cause))
                if update.is_overloaded:
                    error = Overloaded(str(update.grammar_error))
                self._fail(state.generation, error)
                continue
            finish = state.receive(update)
            if update.prompt:
                self._count_start(state, update.prompt.queued_seconds)
            if overflow := state.generation.error:
                self._fail(state.generation, overflow)
            elif finish:
                if not update.finish:  # The replica cannot see a stop string.
                    self._router.abort(update.request_id)
                self._finish(update.request_id, finish)

    def retry_lost(self, request_ids: list[int], cause: str) -> None:
        """Resubmits a failed replica's requests, unless a client has read part of their output."""
        states = [self._states[request_id] for request_id in sorted(request_ids)]
        for generation, group in itertools.groupby(states, lambda state: state.generation):
            lost = list(group)
            if generation.is_being_read and any(state.has_started for state in lost):
                self._fail(generation, GenerationFailed(cause))
            # A request is retried only once, since it may be what brings the replicas down.
            elif self._router.problem or any(state.was_retried for state in lost):
                self._fail(generation, Unavailable(cause))
            else:
                generation.discard({state.index for state in lost})
                for state in lost:
                    state.retry()
                self._router.move([state.request for state in lost])
                self._metrics.requests_moved.inc(len(lost))

    def abort(self, ids: Iterable[int], reason: str | None) -> None:
        for request_id in ids:
            if request_id in self._states:
                self._router.abort(request_id)
                del self._states[request_id]
                if reason:
                    self._metrics.requests.labels(reason).inc()

    def fail_all(self, error: ServiceError) -> None:
        for generation in {state.generation for state in self._states.values()}:
            self._fail(generation, error)

    def _count_start(self, state: RequestState, queued_seconds: float) -> None:
        if (generation := state.generation).first_token_at is None:
            generation.queued_seconds = queued_seconds
            generation.first_token_at = state.first_token_at
        self._metrics.prompt_tokens.inc(state.prompt_tokens)
        if state.prompt_tokens:  # Only a prompt's first choice counts it.
            self._metrics.prompt_length_tokens.observe(state.prompt_tokens)
        self._metrics.queue_seconds.observe(queued_seconds)
        self._metrics.time_to_first_token_seconds.observe(state.first_token_at - state.queued_at)

    def _finish(self, request_id: int, reason: str) -> None:
        state, now = self._states.pop(request_id), time.monotonic()
        self._metrics.requests.labels(reason).inc()
        self._metrics.request_duration_seconds.observe(now - state.queued_at)
        self._metrics.output_length_tokens.observe(state.generated_tokens)
        if state.generated_tokens > 1:
            gaps = state.generated_tokens - 1
            self._metrics.time_per_output_token_seconds.observe((now - state.first_token_at) / gaps)

    def _fail(self, generation: Generation, error: ServiceError) -> None:
        self.abort(generation.ids, "error")
        generation.fail(error)
