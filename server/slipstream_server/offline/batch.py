"""Runs any number of prompts through the service. All are checked before the first one runs."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from slipstream_server.api.openai.requests import ChatBody
from slipstream_server.errors import ServiceError, Unavailable
from slipstream_server.offline.arguments import CommonSettings, PromptSettings, Settings
from slipstream_server.offline.opening import Restarts
from slipstream_server.offline.results import Result, result_of
from slipstream_server.orchestrator.messages import Adapter
from slipstream_server.service.chat import prepare_chat
from slipstream_server.service.generation_options import GenerationOptions, generation_options
from slipstream_server.service.request_model import parse
from slipstream_server.service.service import Service
from slipstream_server.text.tools.output_parser import OutputParser
from slipstream_server.text.tools.output_spec import OutputSpec

log = logging.getLogger(__name__)

_LOG_EVERY = 100
_POLL_SECONDS = 0.05  # The supervisor runs on its own thread, and notifies no event loop.


def _plain_parser() -> OutputParser:
    return OutputParser(OutputSpec())


class _Job(NamedTuple):
    name: str
    prompt: list[int]
    options: GenerationOptions
    new_parser: Callable[[], OutputParser] = _plain_parser


class Batch:
    """One call's prompts. It keeps finished results, so that an error does not lose them."""

    def __init__(self, restarts: Restarts, choices: Sequence[int]) -> None:
        """`choices` has each prompt's `n`."""
        self._restarts = restarts
        self._starts = [0, *itertools.accumulate(choices)]  # Of each prompt's results.
        self._finished = 0
        self.weights_version = 0
        self.on_answered: Callable[[], None] = lambda: None
        self.results: list[Result | None] = [None] * self._starts[-1]

    async def complete(
        self,
        service: Service,
        prompts: Sequence[str | list[int]],
        settings: Sequence[Settings[PromptSettings]],
        adapters: Sequence[Adapter | None],
    ) -> None:
        jobs, shared = [], None
        if settings and all(each is settings[0] for each in settings):
            shared = _prompt_options(service, settings[0].checked)
        for index, (prompt, (own, _)) in enumerate(zip(prompts, settings, strict=True)):
            with _errors_named(name := f"prompt {index}"):
                options = shared or _prompt_options(service, own)
                if isinstance(prompt, str):
                    special = own.add_special_tokens
                    prompt = await service.inputs.encode(prompt, add_special_tokens=special)
                service.inputs.max_tokens_for(prompt, options)
            jobs.append(_Job(name, prompt, options.with_adapter(adapters[index])))
        await self._run(service, jobs)

    async def converse(
        self,
        service: Service,
        conversations: Sequence[list[Any]],
        settings: Sequence[Settings[CommonSettings]],
        adapters: Sequence[Adapter | None],
    ) -> None:
        jobs = []
        for index, messages in enumerate(conversations):
            own, chat_keywords = settings[index]
            with _errors_named(name := f"conversation {index}"):
                chat = parse(ChatBody, {**chat_keywords, "messages": messages}).chat()
                ready = await prepare_chat(service, chat, own, own.logprobs)
                service.inputs.check_options(ready.options)
                service.inputs.max_tokens_for(ready.prompt, ready.options)
            options = replace(ready.options, detokenize=own.detokenize)
            jobs.append(
                _Job(name, ready.prompt, options.with_adapter(adapters[index]), ready.new_parser)
            )
        await self._run(service, jobs)

    async def _run(self, service: Service, jobs: Sequence[_Job]) -> None:
        await _check_grammars(service, jobs)
        queue = iter(enumerate(jobs))

        async def work() -> None:
            for index, job in queue:
                answers = await self._answer_through_restarts(service, job)
                self.results[self._starts[index] : self._starts[index + 1]] = answers
                self._finished += 1
                self.on_answered()
                if self._finished % _LOG_EVERY == 0:
                    log.info("Answered %d of %d", self._finished, len(jobs))

        choices = min((job.options.n for job in jobs), default=1)
        await run_workers(work, min(len(jobs), max(2, room_in(service) // choices)))

    async def _answer_through_restarts(self, service: Service, job: _Job) -> list[Result]:
        """Retries are limited, since this prompt may be what brings the replicas down."""
        for _ in range(self._restarts.limit):
            await await_a_replica(service, self._restarts)
            with contextlib.suppress(Unavailable):
                return await _answer(service, job, self.weights_version)
        await await_a_replica(service, self._restarts)
        return await _answer(service, job, self.weights_version)


async def run_workers(work: Callable[[], Coroutine[Any, Any, None]], count: int) -> None:
    """The first failure cancels the other workers, and is raised alone."""
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def room_in(service: Service) -> int:
    """Twice as many sequences as can run, so that a free slot never waits for whoever submits."""
    return 2 * service.replica_count * service.limits.max_sequences


async def await_a_replica(service: Service, restarts: Restarts) -> None:
    while service.problem:
        if restarts.failure:
            raise Unavailable(restarts.failure)
        await asyncio.sleep(_POLL_SECONDS)


def _prompt_options(service: Service, settings: PromptSettings) -> GenerationOptions:
    options = generation_options(settings, service.defaults, settings.grammar(), settings.logprobs)
    service.inputs.check_options(options)
    return replace(options, detokenize=settings.detokenize)


async def _check_grammars(service: Service, jobs: Sequence[_Job]) -> None:
    """Otherwise a late prompt's own grammar would be refused only when its turn came."""
    checked = set()
    for name, _, options, _ in jobs:
        grammar = options.base_request.grammar
        if grammar and (grammar, options.n) not in checked:
            checked.add((grammar, options.n))
            with _errors_named(name):
                await service.grammars.check(grammar, options.n)


async def _answer(service: Service, job: _Job, version: int) -> list[Result]:
    with (
        _errors_named(job.name),
        contextlib.closing(await service.generate([job.prompt], job.options)) as generation,
    ):
        answers = await generation.whole()
    new_parser = job.new_parser
    if not job.options.detokenize:  # There may be text anyway, if it was searched for stop strings.
        answers, new_parser = (msgspec.structs.replace(x, text="") for x in answers), _plain_parser
    return [result_of(answer, new_parser(), job.prompt, version) for answer in answers]


@contextlib.contextmanager
def _errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        raise type(error)(f"{name}: {error}") from None
