import pytest

from slipstream_engine.contract import NO_TOKEN
from slipstream_server.orchestrator.messages import Vocabulary
from slipstream_server.orchestrator.scheduler import Scheduler
from slipstream_server.text.grammars.lark import grammar_of
from tests.support.driver import choices, request, run
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.random_load import LongRopeExecutor, expected_tokens, simulate


@pytest.mark.parametrize(
    ("long_rope", "seeds"),
    [
        pytest.param(False, range(40), id="plain"),
        pytest.param(True, range(40), id="LongRoPE"),
        pytest.param(False, range(40, 400), id="more seeds", marks=pytest.mark.slow),
        pytest.param(True, range(40, 100), id="more seeds of LongRoPE", marks=pytest.mark.slow),
    ],
)
def test_random_arrivals_aborts_and_page_pressure(long_rope, seeds):
    """No page leaks or has two writers, and every request ends with the tokens it gets alone."""
    all_stats = []
    for seed in seeds:
        try:
            all_stats.append(simulate(seed, long_rope))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert sum(stats.preemptions > 0 for stats in all_stats) > len(seeds) / 4
    assert sum(stats.prefix_hit_tokens > 0 for stats in all_stats) > len(seeds) / 4


def span_lengths(executor):
    return [[len(span.tokens) for span in plan.spans] for plan in executor.plans]


def test_a_step_holds_the_decodes_and_chunks_of_several_prompts():
    executor = FakeExecutor(limits(max_prefill_beside_decodes=6))
    run(executor, [request([token] * length, 9) for token, length in enumerate([3, 4, 12, 30])])
    assert span_lengths(executor)[:3] == [[3, 4, 9], [1, 1, 3, 3], [1, 1, 1, 6]]


def test_with_no_stream_running_a_prompt_takes_whole_steps():
    executor = FakeExecutor(limits(max_prefill_beside_decodes=2))
    run(executor, [request([1] * 40, 2)])
    assert span_lengths(executor) == [[16], [16], [8], [1]]  # And none past the last token.


def test_the_next_step_is_submitted_before_this_one_is_read():
    executor, ahead = FakeExecutor(limits()), []
    executor.next_token = lambda _: ahead.append(len(executor.plans) - executor.results_read) or 1
    run(executor, [request([1], 5)])
    assert ahead == [1, 2, 2, 2, 2]


def test_an_answer_is_a_prefix_for_the_next_turn():
    first = request(range(10), 10)
    second = request([*first.prompt, *expected_tokens(first), 5], 1)
    (_, answer), stats = run(FakeExecutor(limits()), [first], [second])
    assert answer.prompt.cached_tokens == stats.prefix_hit_tokens == 16


def test_prompts_that_arrive_together_compute_their_common_start_once():
    executor = FakeExecutor(limits(max_step_tokens=64, max_prefill_beside_decodes=64))
    run(executor, [request([*range(12), last], 1) for last in (20, 21, 22)])
    assert span_lengths(executor) == [[13], [1, 1]]


@pytest.mark.parametrize("length", [3, 8, 22])
@pytest.mark.parametrize("scored", [False, True])
def test_the_choices_of_a_prompt_compute_it_once_even_without_the_prefix_cache(length, scored):
    asked = choices(request(range(length), 6, score_prompt=scored, logprobs=0), 4)
    answers, stats = run(FakeExecutor(limits(max_step_rows=20)), asked, prefix_caching=False)
    assert stats.prefill_tokens == length
    for answer in answers:
        assert answer.tokens == expected_tokens(asked[0])
        assert len(answer.prompt.logprobs) == (length - 1) * scored


def test_a_sequence_that_crosses_longropes_threshold_is_computed_again_once_for_all_choices():
    executor, asked = LongRopeExecutor(limits(long_rope_above=10)), request(range(9), 6)
    next_turn = request([*asked.prompt, *expected_tokens(asked, 10), 5], 1)
    answers, stats = run(executor, choices(asked, 2), [next_turn], [request(range(9), 1)])
    # The second choice waits a step, and then finds the first one's two pages.
    assert span_lengths(executor)[:4] == [[9], [1, 1], [11], [1, 3]]
    assert [answer.prompt.cached_tokens for answer in answers] == [0, 8, 12, 8]
    assert stats.preemptions == 0


def test_a_grammar_and_min_tokens_hold_across_longropes_threshold():
    vocabulary = Vocabulary([bytes([byte]) for byte in range(256)] + [b"end"], [256], [256])
    grammar = grammar_of('"abcdefgh"')
    asked = [request([1] * 6, 20, stop_ids=[256], grammar=grammar)]
    asked += [request([2] * 6, 20, stop_ids=[0], min_tokens=8)]
    executor = LongRopeExecutor(limits(vocab_size=257, long_rope_above=10), lambda context: 0)
    (spelled, padded), _ = run(executor, asked, vocabulary=vocabulary)
    assert spelled.tokens == [*b"abcdefgh", 256] and padded.tokens.index(0) == 8
    assert any(plan.long_slots for plan in executor.plans)


def test_the_least_recently_used_prefix_is_evicted_first():
    waves = [[request([token] * 9, 1)] for token in (1, 2, 1, 3, 1, 2)]
    answers, _ = run(FakeExecutor(limits(page_count=5)), *waves)
    assert [answer.prompt.cached_tokens for answer in answers] == [0, 0, 8, 0, 8, 0]


def test_logits_that_are_not_finite_end_that_request_alone():
    executor = FakeExecutor(limits(), lambda context: NO_TOKEN if context == [1, 5] else 5)
    answers, stats = run(executor, [request([1], 4), request([2], 4)])
    assert [(a.tokens, a.finish) for a in answers] == [([5], "error"), ([5] * 4, "length")]
    assert stats.pages_in_use == 0


def turns_until_answered(shape, long, before=(), answer=3):
    """Of a long prompt, and of each short one in a flood that never lets up."""
    executor, scheduler = FakeExecutor(shape), Scheduler(shape, prefix_caching=False)
    arrived, waits = {}, []
    for asked in (*before, long):
        scheduler.add(asked)
    for turn in range(1000):
        while scheduler.stats().waiting < 4:
            scheduler.add(short := request([turn % 9] * 2, answer))
            arrived[short.id] = turn
        for update in scheduler.commit(executor.execute(scheduler.plan()).result()):
            if update.request_id == long.id:
                return turn + 1, waits
            if update.prompt and update.request_id in arrived:
                waits.append(turn - arrived[update.request_id])
    pytest.fail("the long prompt starved")


def test_short_prompts_pass_a_long_one_which_keeps_half_of_every_step():
    shape = limits(max_model_len=900, page_count=400, max_sequences=16, max_step_rows=16)
    turns, waits = turns_until_answered(shape, request([1] * 800, 1))
    assert turns <= 800 // 4 and len(waits) > 50 and max(waits) <= 2  # Decodes take up to 8.


def test_a_long_prompt_that_waits_for_pages_is_passed_but_not_for_ever():
    shape = limits(max_model_len=200, page_count=50, max_sequences=8)
    turns, waits = turns_until_answered(shape, request([1] * 196, 1), [request([2] * 8, 20)])
    assert 10 < len(waits) <= 196 // 4 and turns < 100
    growing = turns_until_answered(shape, request([1] * 160, 1), [request([2] * 40, 9)], answer=60)
    assert growing[0] < 400
