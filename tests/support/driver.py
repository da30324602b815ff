"""Runs requests through the real orchestrator, with no front end."""

import dataclasses
import itertools
from types import SimpleNamespace

from slipstream_engine.contract import Sampling
from slipstream_server.config.options import ServerOptions
from slipstream_server.orchestrator.loop import Orchestrator
from slipstream_server.orchestrator.messages import Request, share_prompt_logprobs

_ids = itertools.count()


def request(
    prompt,
    max_tokens,
    *,
    stop_ids=(),
    score_prompt=False,
    prompt_logprobs_start=1,
    min_tokens=0,
    grammar=None,
    adapter=None,
    **sampling,
):
    return Request(
        id=next(_ids),
        prompt=tuple(prompt),
        max_tokens=max_tokens,
        sampling=Sampling(**sampling),
        stop_ids=frozenset(stop_ids),
        prompt_logprobs=sampling["logprobs"] if score_prompt else None,
        prompt_logprobs_start=prompt_logprobs_start,
        min_tokens=min_tokens,
        grammar=grammar,
        adapter=adapter,
    )


def choices(first, count):
    return [
        dataclasses.replace(
            first, id=next(_ids), sampling=dataclasses.replace(first.sampling, choice=choice)
        )
        for choice in range(count)
    ]


class Answer:
    def __init__(self):
        self.tokens, self.logprobs, self.prompt, self.finish = [], [], None, None

    def add(self, update):
        assert self.finish is None, "an update came after the end"
        self.tokens += update.tokens
        self.logprobs += update.logprobs
        self.prompt = self.prompt or update.prompt
        self.finish = update.finish


def run(
    executor, *waves, prefix_caching=True, vocabulary=None, read_adapter=None, **tighter_limits
):
    """Sends each wave of requests once the one before has finished.

    Returns all the answers in order, and the scheduler's final figures.
    """
    narrowed = SimpleNamespace(
        limits=dataclasses.replace(executor.limits, **tighter_limits),
        execute=executor.execute,
    )
    options = ServerOptions(max_queued_requests=10_000, enable_prefix_caching=prefix_caching)
    orchestrator = Orchestrator(narrowed, options, read_adapter)
    if vocabulary:
        orchestrator.set_vocabulary(vocabulary)
    answers, unsent, stats = {}, list(waves), []

    def advance():
        if not all(answer.finish for answer in answers.values()):
            return
        if not unsent:
            return orchestrator.stop()
        answers.update({each.id: Answer() for each in unsent[0]})
        orchestrator.submit(unsent.pop(0))

    def receive(updates, latest):
        stats.append(latest)
        assert len(stats) < 100_000, "the requests do not end"
        for update in share_prompt_logprobs(updates):
            answers[update.request_id].add(update)
        advance()

    advance()
    orchestrator.run(receive)
    return list(answers.values()), stats[-1]
