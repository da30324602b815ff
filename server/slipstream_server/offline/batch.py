"""Runs any number of prompts through the service. All are checked before the first one runs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from slipstream_server.api.openai.requests import ChatBody
from slipstream_server.errors import ServiceError, Unavailable
from slipstream_server.offline.arguments import CommonSettings, PromptSettings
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


class _Job(NamedTuple):
    name: str
    prompt: list[int]
    options: GenerationOptions
    new_parser: Callable[[], OutputParser] = lambda: OutputParser(OutputSpec())


class Batch:
    """One call's prompts. It keeps finished results, so that an error does not lose them."""

    def __init__(self, restarts: Restarts, size: int, choices: int) -> None:
        self._restarts = restarts
        self._choices = choices
        self._finished = 0
        self.weights_version = 0
        self.results: list[Result | None] = [None] * (size * choices)

    async def complete(
        self,
        service: Service,
        prompts: Sequence[str | list[int]],
        settings: PromptSettings,
        adapters: Sequence[Adapter | None],
    ) -> None:
        jobs = []
        options = generation_options(
            settings, service.defaults, settings.grammar(), settings.logprobs
        )
        for index, prompt in enumerate(prompts):
            with _errors_named(name := f"prompt {index}"):
                if isinstance(prompt, str):
                    special = settings.add_special_tokens
                    prompt = await service.inputs.encode(prompt, add_special_tokens=special)
                service.inputs.max_tokens_for(prompt, options)
            jobs.append(_Job(name, prompt, options.with_adapter(adapters[index])))
        await self._run(service, jobs)

    async def converse(
        self,
        service: Service,
        conversations: Sequence[list[Any]],
        settings: CommonSettings,
        chat_keywords: Mapping[str, Any],
        adapters: Sequence[Adapter | None],
    ) -> None:
        jobs = []
        for index, messages in enumerate(conversations):
            with _errors_named(name := f"conversation {index}"):
                chat = parse(ChatBody, {**chat_keywords, "messages": messages}).chat()
                ready = await prepare_chat(service, chat, settings, settings.logprobs)
                service.inputs.max_tokens_for(ready.prompt, ready.options)
            options = ready.options.with_adapter(adapters[index])
            jobs.append(_Job(name, ready.prompt, options, ready.new_parser))
        await self._run(service, jobs)

    async def _run(self, service: Service, jobs: Sequence[_Job]) -> None:
        queue, choices = iter(enumerate(jobs)), self._choices

        async def work() -> None:
            for index, job in queue:
                answers = await self._answer_through_restarts(service, job)
                self.results[index * choices : (index + 1) * choices] = answers
                self._finished += 1
                if self._finished % _LOG_EVERY == 0:
                    log.info("Answered %d of %d", self._finished, len(jobs))

        # Submit twice as many as can run, so that a free slot never waits for this loop.
        room = 2 * service.replica_count * service.limits.max_sequences
        try:
            async with asyncio.TaskGroup() as group:
                for _ in jobs[: max(2, room // choices)]:
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer_through_restarts(self, service: Service, job: _Job) -> list[Result]:
        """Retries are limited, since this prompt may be what brings the replicas down."""
        for _ in range(self._restarts.limit):
            await self._await_a_replica(service)
            with contextlib.suppress(Unavailable):
                return await _answer(service, job, self.weights_version)
        await self._await_a_replica(service)
        return await _answer(service, job, self.weights_version)

    async def _await_a_replica(self, service: Service) -> None:
        while service.problem:
            if self._restarts.failure:
                raise Unavailable(self._restarts.failure)
            await asyncio.sleep(_POLL_SECONDS)


async def _answer(service: Service, job: _Job, version: int) -> list[Result]:
    with (
        _errors_named(job.name),
        contextlib.closing(await service.generate([job.prompt], job.options)) as generation,
    ):
        answers = await generation.whole()
    return [result_of(answer, job.new_parser(), len(job.prompt), version) for answer in answers]


@contextlib.contextmanager
def _errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        raise type(error)(f"{name}: {error}") from None
