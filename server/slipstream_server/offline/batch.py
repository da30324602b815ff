"""Any number of prompts through the service: all are checked, and then they run a few at a time."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from slipstream_server.chat import AnswerReader, prepare_chat
from slipstream_server.errors import ServiceError, Unavailable
from slipstream_server.generation import GenerationOptions
from slipstream_server.offline.arguments import CommonSettings, PromptSettings
from slipstream_server.offline.results import Result, result_of
from slipstream_server.openai.requests import ChatBody
from slipstream_server.service import Service
from slipstream_server.settings import parse
from slipstream_server.text.answer_shape import AnswerShape

log = logging.getLogger(__name__)

_LOG_EVERY = 100


class _Job(NamedTuple):
    name: str
    prompt: list[int]
    options: GenerationOptions
    new_reader: Callable[[], AnswerReader] = lambda: AnswerReader(AnswerShape())


async def complete(
    service: Service, prompts: Sequence[str | list[int]], settings: PromptSettings
) -> list[Result]:
    jobs = []
    for index, prompt in enumerate(prompts):
        # Made for each, so that each has a random seed of its own.
        options = settings.generation_options(service.defaults, settings.logprobs)
        with _naming(name := f"prompt {index}"):
            if isinstance(prompt, str):
                special = settings.add_special_tokens
                prompt = await service.encode(prompt, add_special_tokens=special)
            service.max_tokens_for(prompt, options)
        jobs.append(_Job(name, prompt, options))
    return await _run(service, jobs)


async def converse(
    service: Service,
    conversations: Sequence[list[Any]],
    settings: CommonSettings,
    chat_keywords: Mapping[str, Any],
) -> list[Result]:
    jobs = []
    for index, messages in enumerate(conversations):
        with _naming(name := f"conversation {index}"):
            chat = parse(ChatBody, {**chat_keywords, "messages": messages}).chat()
            ready = await prepare_chat(service, chat, settings, settings.logprobs)
            service.max_tokens_for(ready.prompt, ready.options)
        jobs.append(_Job(name, ready.prompt, ready.options, ready.new_reader))
    return await _run(service, jobs)


async def _run(service: Service, jobs: Sequence[_Job]) -> list[Result]:
    waiting, done = iter(enumerate(jobs)), dict[int, list[Result]]()

    async def work() -> None:
        for index, job in waiting:
            with _naming(job.name):
                done[index] = await _answer(service, job)
            if len(done) % _LOG_EVERY == 0:
                log.info("Answered %d of %d", len(done), len(jobs))

    # Twice what can run, so that a slot never waits for this loop.
    room = 2 * service.replica_count * service.limits.max_sequences
    at_once = max(2, room // jobs[0].options.choices) if jobs else 0
    try:
        async with asyncio.TaskGroup() as group:
            for _ in jobs[:at_once]:
                group.create_task(work())
    except ExceptionGroup as failures:
        # A dead replica is not the fault of the prompt that found it.
        raise Unavailable(service.problem) if service.problem else failures.exceptions[0] from None
    return [result for index in range(len(jobs)) for result in done[index]]


async def _answer(service: Service, job: _Job) -> list[Result]:
    with contextlib.closing(await service.generate([job.prompt], job.options)) as generation:
        answers = await generation.whole()
    return [result_of(answer, job.new_reader(), len(job.prompt)) for answer in answers]


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        raise type(error)(f"{name}: {error}") from None
