"""Sliding windows and recurrent states, in the scheduler."""

import dataclasses
import random

import pytest

from slipstream_engine.contract import Windows
from slipstream_server.orchestrator.engine_core import EngineCore
from tests.support.driver import choices, request, run
from tests.support.fake_executor import limits, speculation
from tests.support.hybrid_executor import KINDS, HybridExecutor, with_groups
from tests.support.random_load import expected_tokens, simulate

WINDOWS = Windows(size=6, groups=2, page_count=None)
MORE = pytest.param(range(12, 100), id="more seeds", marks=pytest.mark.slow)


def simulate_all(seeds, kind, *, speculates=False):
    found = []
    for seed in seeds:
        rng = random.Random(seed)

        def make(shape, rng=rng):
            if speculates:
                more = {x: getattr(shape, x) + 6 for x in ("max_step_rows", "max_step_tokens")}
                shape = dataclasses.replace(shape, **more, speculation=speculation())
            return HybridExecutor(with_groups(shape, kind, rng))

        def predict(answer, rng=rng):
            return tuple(x if rng.random() < 0.8 else 0 for x in answer if speculates)

        try:
            found.append(simulate(seed, seed % 4 == 3, make, predict))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert any(x.preemptions for x in found) and any(x.prefix_hit_tokens for x in found)
    return found


@pytest.mark.parametrize("seeds", [range(12), MORE], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_no_page_or_state_is_wrong_or_leaked_under_random_load(kind, seeds):
    simulate_all(seeds, kind)


@pytest.mark.parametrize("seeds", [range(8), MORE], ids=str)
@pytest.mark.parametrize("kind", KINDS[:2])
def test_nor_with_drafts_in_a_window(kind, seeds):
    found = simulate_all(seeds, kind, speculates=True)
    accepted = sum(sum(x.speculation.accepted_by_position) for x in found)
    assert 0 < accepted < sum(x.speculation.draft_tokens for x in found)


def test_a_long_sequence_holds_only_its_window_and_no_more_than_planned():
    shape = limits(windows=WINDOWS, max_model_len=400, page_count=400)
    core, in_use = EngineCore(HybridExecutor(shape)), []
    core.scheduler.add(request([1, 2, 3] * 100, 100))
    while not core.scheduler.is_idle:
        core.turn()
        in_use.append(core.stats().pages_in_use)
    assert max(in_use) <= shape.needs(400, shape.max_step_tokens).pages == 100 + 2 * 7
    assert max(in_use[-9:]) == shape.needs(400).pages == 100 + 2 * 3


def cached(shape, *waves):
    answers, _ = run(HybridExecutor(shape), *waves)
    asked = [each for wave in waves for each in wave]
    assert [x.tokens for x in answers] == list(map(expected_tokens, asked))
    return [answer.prompt.cached_tokens for answer in answers]


def test_a_prefix_is_a_hit_only_if_its_last_window_is_still_cached():
    def waves():
        return [[request(range(length), 1)] for length in (41, 42, 13)]

    assert cached(limits(windows=WINDOWS), *waves()) == [0, 40, 12]
    tight = dataclasses.replace(WINDOWS, page_count=14)
    assert cached(limits(windows=tight), *waves()) == [0, 40, 0]


def test_the_next_turn_of_a_chat_finds_a_state_with_or_without_the_answer():
    first = request(range(25), 10)
    kept = request([*first.prompt, *expected_tokens(first), 5], 1)
    rewritten = request([*first.prompt[:-3], *[7] * 9], 1)
    assert cached(limits(state_count=8), [first], [kept], [rewritten]) == [0, 32, 16]


@pytest.mark.parametrize("together", [False, True])
def test_a_common_system_prompt_gets_a_snapshot_once_two_prompts_have_it(together):
    asked = [request([*range(13), *[own] * 20], 1) for own in (20, 21, 22, 23)]
    shape = limits(state_count=8, max_step_tokens=64, max_prefill_beside_decodes=64)
    assert cached(shape, *([asked] if together else [[x] for x in asked])) == [0, 0, 12, 12]


def test_a_long_answer_does_not_push_other_snapshots_out():
    waves = [[request(range(20), 1)], [request([9], 60)], [request(range(21), 1)]]
    assert cached(limits(state_count=3), *waves) == [0, 0, 12]


@pytest.mark.parametrize("length", [3, 8, 22])
def test_the_choices_of_a_prompt_compute_it_once(length):
    executor = HybridExecutor(limits(windows=WINDOWS, state_count=6))
    answers, stats = run(executor, asked := choices(request(range(length), 6), 4))
    assert stats.prefill_tokens == length
    assert all(answer.tokens == expected_tokens(asked[0]) for answer in answers)
