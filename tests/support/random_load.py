"""Seeded arrivals, aborts and page pressure for the engine core, with every answer checked."""

import dataclasses
import random

import pytest

from slipstream_server.orchestrator.engine_core import EngineCore
from slipstream_server.orchestrator.messages import share_prompt_logprobs
from slipstream_server.orchestrator.prefix_keys import page_keys, root_key
from tests.support.driver import Answer, choices, request
from tests.support.fake_executor import FakeExecutor, hashed_logprob, hashed_token, limits

LONG = 5000


class LongRopeExecutor(FakeExecutor):
    """The long factors store other keys, so a page of the wrong kind changes the answer."""

    def stored(self, plan, span, token):
        return token + LONG * (span.slot in plan.long_slots)


def as_stored(tokens, threshold):
    """A whole sequence, as a forward with no cache would see it."""
    return [token + LONG * bool(threshold and len(tokens) > threshold) for token in tokens]


def expected_tokens(asked, threshold=None):
    tokens = []
    while len(tokens) < asked.max_tokens and not asked.stop_ids.intersection(tokens):
        tokens.append(hashed_token(as_stored([*asked.prompt, *tokens], threshold)))
    return tokens


def random_limits(rng):
    page_size, sequences, pages = rng.choice([1, 2, 4, 16]), rng.randint(1, 6), rng.randint(3, 24)
    return limits(
        page_size=page_size,
        page_count=pages,
        max_model_len=min(60, pages * page_size),
        max_sequences=sequences,
        max_step_rows=sequences + rng.randint(0, 4),
        max_step_tokens=sequences + rng.randint(0, 30),
        max_prefill_beside_decodes=rng.randint(1, 20),
    )


def random_request(rng, history, max_len, threshold):
    """Often one that continues an earlier prompt or answer, so that pages get shared."""
    prompt = [*rng.choice(history), *rng.choices(range(3), k=rng.randint(1, 20))]
    prompt = prompt[: rng.randint(1, max_len)]
    asked = request(
        prompt,
        rng.randint(0, max_len - len(prompt)),
        stop_ids=rng.choice([(), (), (0,)]),
        score_prompt=rng.random() < 0.25,
        prompt_logprobs_start=max(1, len(prompt) - sum(prompt[-4:])) if len(prompt) % 2 else 1,
        logprobs=0,
    )
    history.append(prompt + expected_tokens(asked, threshold))
    return asked


def assert_cached_pages_are_right(core, executor, requests, threshold):
    """Each page in the prefix cache holds the tokens that its key stands for."""
    size, contents = executor.limits.page_size, {}
    for asked in requests:
        tokens = [*asked.prompt, *expected_tokens(asked, threshold)]
        for is_long in (False, True):
            for index, key in enumerate(page_keys(root_key(asked, is_long=is_long), tokens, size)):
                contents[key] = [x + LONG * is_long for x in tokens[index * size :][:size]]
    for key, page in core.scheduler.kv_cache.pool._page_of.items():
        stored = [executor.cache[page, at] for at in range(size)]
        if key not in contents:  # A windowed group's key ends in its number.
            assert {group for group, _ in stored} == {int.from_bytes(key[-2:])}
            key, stored = key[:-2], [context[-1] for _, context in stored]
        assert stored == contents[key]


def simulate(
    seed, long_rope, make_executor=LongRopeExecutor, predict=lambda answer: (), by_priority=None
):
    """Unless told, every third seed has the policy "priority"."""
    by_priority = seed % 3 == 2 if by_priority is None else by_priority
    rng = random.Random(seed)
    shape = random_limits(rng)
    threshold = rng.randint(2, shape.max_model_len) if long_rope else None
    executor = make_executor(dataclasses.replace(shape, long_rope_above=threshold))
    core = EngineCore(executor, prefix_caching=rng.random() < 0.8, by_priority=by_priority)
    scheduler = core.scheduler
    answers, requests, aborted, history, groups = {}, [], set(), [[]], []

    def add(asked):
        asked = dataclasses.replace(asked, prediction=predict(expected_tokens(asked, threshold)))
        requests.append(asked)
        answers[asked.id] = Answer()
        scheduler.add(asked)

    def turn():
        before = len(executor.plans), executor.results_read
        for update in share_prompt_logprobs(core.turn()):
            assert update.request_id not in aborted
            answers[update.request_id].add(update)
        has_worked = (len(executor.plans), executor.results_read) != before
        assert has_worked or scheduler.is_idle, "work waits, and nothing runs"

    def finish():
        for _ in range(5000):
            turn()
            if scheduler.is_idle:
                return
        pytest.fail("the requests do not end")

    for _ in range(60):
        for _ in range(rng.choice([0, 0, 0, 1, 2])):
            first = random_request(rng, history, shape.max_model_len, threshold)
            first = dataclasses.replace(first, priority=sum(first.prompt) % 3 - 1)
            groups.append(choices(first, rng.choice([1, 1, 1, 2, 5])))
            for asked in groups[-1]:
                add(asked)
        if groups and rng.random() < 0.15:
            for victim in rng.choice(groups):
                aborted.add(victim.id)
                scheduler.abort(victim.id)
        turn()
    finish()
    assert scheduler.stats().pages_in_use == 0
    assert_cached_pages_are_right(core, executor, requests, threshold)
    add(request([9] * (executor.limits.max_model_len - 1), 1))  # Often needs every page.
    finish()

    for asked in requests:
        answer, expected = answers[asked.id], expected_tokens(asked, threshold)
        if asked.id in aborted:
            assert answer.tokens == expected[: len(answer.tokens)]
            continue
        assert answer.tokens == expected
        assert answer.finish == ("stop" if asked.stop_ids.intersection(expected) else "length")
        is_scored = asked.prompt_logprobs is not None
        scored = range(asked.prompt_logprobs_start, len(asked.prompt)) if is_scored else ()
        prompt = as_stored(asked.prompt, threshold)
        assert [entry.chosen for entry in answer.prompt.logprobs] == [
            hashed_logprob(prompt[:at], asked.prompt[at]) for at in scored
        ]
    return core.stats()
