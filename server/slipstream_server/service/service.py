"""The service that every API calls. It takes prompts and returns generations."""

import asyncio
import contextlib
import functools
import random
from collections.abc import Sequence
from dataclasses import replace

from slipstream_engine.contract import EngineInfo
from slipstream_server.config.caps import DEFAULT_CAPS, Caps
from slipstream_server.errors import InvalidRequest, Overloaded, ServiceError, Unavailable
from slipstream_server.orchestrator.messages import GrammarCost, Vocabulary
from slipstream_server.routing.monitor import ReplicaMonitor
from slipstream_server.routing.router import Router
from slipstream_server.service import request_log
from slipstream_server.service.adapters import Adapters
from slipstream_server.service.generation import Generation
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.generation_options import GenerationOptions
from slipstream_server.service.input_processor import InputProcessor
from slipstream_server.service.output_processor import OutputProcessor, RequestState
from slipstream_server.service.pending import PendingRequests
from slipstream_server.service.stop_checker import with_special_stops
from slipstream_server.service.thread_pool import ThreadPool
from slipstream_server.telemetry.exporter import Exporter
from slipstream_server.text.grammars.validator import GrammarValidator
from slipstream_server.text.templates.chat_template import ChatTemplate
from slipstream_server.text.templates.control_tokens import MarkerGuard
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.tokenizer import NoTokenizer

# How long a front end waits for its replicas to answer. A restarted front end waits only
# briefly, because a replica may be restarting too.
_FIRST_WAIT_SECONDS, _LATER_WAIT_SECONDS = 60, 1


class Service:
    """All its methods run on one event loop."""

    def __init__(
        self,
        model_names: Sequence[str],
        tokenizer: Tokenizer,
        template: ChatTemplate,
        router: Router,
        defaults: GenerationDefaults = GenerationDefaults(),  # noqa: B008  (It is frozen.)
        caps: Caps = DEFAULT_CAPS,
        seed: int | None = None,
    ) -> None:
        self.model_names, self.model_name = model_names, model_names[0]
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.caps = caps
        self.limits = router.limits
        self.replica_count = len(router.replicas)
        self.front_end_count = router.front_end.count
        self.profile = router.profile
        self.monitor = ReplicaMonitor(router)
        self.adapters = Adapters(model_names, router)
        self.exporter = Exporter(
            self.model_name,
            self.monitor.read,
            self.adapters.use,
            front_ends=router.front_end.count,
            restarts=router.front_end.restarts,
        )
        self.metrics = self.exporter.metrics
        pages = sum(x.limits.cache_tokens for x in router.replicas) // self.limits.page_size
        self.metrics.kv_cache_info.labels(self.limits.page_size, pages).set(1)
        self.template = template
        self.marker_guard = functools.cache(functools.partial(MarkerGuard, tokenizer, template))
        self.threads = ThreadPool()
        # Templates have their own threads, so that a slow one delays no other kind of request.
        self.template_threads = ThreadPool(
            caps.template_timeout,
            "too many chats are waiting for the template (--template-timeout)",
        )
        self.pending = PendingRequests(caps.max_pending_bytes)
        self.inputs = InputProcessor(tokenizer, self.limits, caps, self.threads)
        self._stop_ids = sorted(x for x in tokenizer.stop_ids if x < self.limits.vocab_size)
        self._takes_grammars = bool(self._stop_ids) and not isinstance(tokenizer, NoTokenizer)
        self._router = router
        self.grammars = GrammarValidator(caps)
        self._outputs = OutputProcessor(router, self.metrics)
        self.fail_all = self._outputs.fail_all
        self._next_id = router.first_request_id
        # Each front end has a series of its own, or two of them would give the same answers.
        self._seeds = None if seed is None else random.Random(f"{seed} {self._next_id}")
        self.is_draining = False
        self._changed = asyncio.Event()

    async def start(self) -> None:
        vocabulary, router = None, self._router
        if self._takes_grammars:
            ids = range(self.limits.vocab_size)
            tokens = list(map(self.tokenizer.token_bytes, ids))
            special = list(filter(self.tokenizer.is_special, ids))
            vocabulary = Vocabulary(tokens, special, self._stop_ids)
        router.start(
            vocabulary,
            self._outputs.process,
            self._outputs.retry_lost,
            self._notify_change,
            self.adapters.fill,
            self.adapters.note_use,
        )
        timeout = _LATER_WAIT_SECONDS if router.front_end.restarts else _FIRST_WAIT_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not all(replica.is_up for replica in router.replicas):
                    await self.next_change()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives those in progress `seconds` to finish."""
        self.is_draining = True
        self._notify_change()
        try:
            async with asyncio.timeout(seconds):
                await self.pending.none_left.wait()
        except TimeoutError:
            self.fail_all(Unavailable("the server shut down before the request finished"))
        self._router.stop()
        self.grammars.close()
        self.template.close()

    @property
    def info(self) -> EngineInfo:
        return self._router.info

    @property
    def problem(self) -> str | None:
        """Why the server takes no requests, or None if it takes them."""
        return "the server is shutting down" if self.is_draining else self._router.problem

    def name_in_reply(self, asked: str | None) -> str:
        return asked if asked and asked not in self.model_names else self.model_name

    async def next_change(self) -> None:
        """Returns when `problem` may have changed."""
        await self._changed.wait()

    def check_room(self) -> None:
        """Refuses a request before any work is spent on it, if no replica would take it."""
        if problem := self.problem:
            raise Unavailable(problem)
        if self._router.balancer.is_full:
            self.metrics.requests_refused.inc()
            raise Overloaded("the queue is full (--max-queued-requests); try again shortly")

    async def generate(
        self, prompts: Sequence[Sequence[int]], options: GenerationOptions, model: str | None = None
    ) -> Generation:
        """Returns once the request is queued, so that a refusal can still set the status code."""
        self.inputs.check_request(prompts, options)
        # This comes before any wait, so that the seeds follow the order of arrival.
        seeds = random.Random(self._seeds.getrandbits(64)) if self._seeds else None
        if options.stop:
            options = with_special_stops(options, self.inputs.special_ids)
        if options.prediction:
            options = await self.inputs.with_prediction(options)
        count = len(prompts) * options.n
        if grammar := options.base_request.grammar:
            if not self._takes_grammars:
                raise InvalidRequest(
                    "structured output needs a model with a tokenizer and a stop token"
                )
            self.check_room()
            trial = await self.grammars.check(grammar, count)
            cost = GrammarCost(trial.seconds, trial.size, trial.copy_size)
            base = replace(options.base_request, grammar_cost=cost)
            options = replace(options, base_request=base)
        if problem := self.problem:
            raise Unavailable(problem)
        # The name is looked up after the last wait, so that a replaced adapter gets no more work.
        if not options.base_request.adapter and (adapter := self.adapters.pick(model)):
            options = options.with_adapter(adapter)
        ids = range(self._next_id, self._next_id + count)
        self._next_id += count
        requests = self.inputs.make_requests(ids, prompts, options, seeds)
        generation = Generation(
            ids,
            sum(map(len, prompts)),
            options,
            self.caps,
            lambda: self._outputs.abort(ids, "abort"),
        )
        for request in requests:
            self._outputs.add(RequestState(generation, request, self.tokenizer))
        try:
            await self._router.submit(requests)
        except BaseException as error:  # A refusal, or the caller was cancelled.
            self.metrics.requests_refused.inc(isinstance(error, Overloaded))
            self._outputs.abort(ids, None if isinstance(error, ServiceError) else "abort")
            raise
        request_log.attach(generation)
        if generation.error and not generation.usage.completion_tokens:
            raise generation.error
        return generation

    def _notify_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
