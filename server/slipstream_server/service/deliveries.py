"""The completions that a front end has accepted. Each ends here, exactly once."""

import itertools
import time
from collections.abc import Iterable

from slipstream_server.errors import GenerationFailed, ServiceError, Unavailable
from slipstream_server.orchestrator.messages import Update
from slipstream_server.routing.router import Router
from slipstream_server.service.generation import Choice, Generation
from slipstream_server.telemetry.metrics import Metrics
from slipstream_server.text.grammars.lark import unenforceable


class Deliveries:
    def __init__(self, router: Router, metrics: Metrics) -> None:
        self._router = router
        self._metrics = metrics
        self._choices: dict[int, Choice] = {}  # By request id.

    def add(self, choice: Choice) -> None:
        self._choices[choice.request.id] = choice

    def deliver(self, updates: list[Update]) -> None:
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
                self._count_start(choice, update.prompt.queued_seconds)
            if overflow := choice.generation.error:
                self._fail(choice.generation, overflow)
            elif finish:
                if not update.finish:  # A stop string, which the replica knows nothing of.
                    self._router.abort(update.request_id)
                self._finish(update.request_id, finish)

    def lose(self, request_ids: list[int], cause: str) -> None:
        """Starts again on another replica what no client has seen any of."""
        choices = [self._choices[request_id] for request_id in sorted(request_ids)]
        for generation, group in itertools.groupby(choices, lambda choice: choice.generation):
            lost = list(group)
            if generation.is_being_read and any(choice.has_started for choice in lost):
                self._fail(generation, GenerationFailed(cause))
            # Once only, since it may be this very request that brings replicas down.
            elif self._router.problem or any(choice.was_moved for choice in lost):
                self._fail(generation, Unavailable(cause))
            else:
                generation.take_back({choice.index for choice in lost})
                for choice in lost:
                    choice.start_again()
                self._router.move([choice.request for choice in lost])
                self._metrics.moves.inc(len(lost))

    def abort(self, ids: Iterable[int], reason: str | None) -> None:
        for request_id in ids:
            if request_id in self._choices:
                self._router.abort(request_id)
                del self._choices[request_id]
                if reason:
                    self._metrics.requests.labels(reason).inc()

    def fail_all(self, error: ServiceError) -> None:
        for generation in {choice.generation for choice in self._choices.values()}:
            self._fail(generation, error)

    def _count_start(self, choice: Choice, queued_seconds: float) -> None:
        self._metrics.prompt_tokens.inc(choice.prompt_tokens)
        if choice.prompt_tokens:  # Only a prompt's first choice counts it.
            self._metrics.prompt_length.observe(choice.prompt_tokens)
        self._metrics.queue_time.observe(queued_seconds)
        self._metrics.time_to_first_token.observe(choice.first_token_at - choice.queued_at)

    def _finish(self, request_id: int, reason: str) -> None:
        choice, now = self._choices.pop(request_id), time.monotonic()
        self._metrics.requests.labels(reason).inc()
        self._metrics.duration.observe(now - choice.queued_at)
        self._metrics.output_length.observe(choice.generated_tokens)
        if choice.generated_tokens > 1:
            gaps = choice.generated_tokens - 1
            self._metrics.time_per_token.observe((now - choice.first_token_at) / gaps)

    def _fail(self, generation: Generation, error: ServiceError) -> None:
        self.abort(generation.ids, "error")
        generation.fail(error)
