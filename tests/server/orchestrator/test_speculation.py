import dataclasses
import random

import pytest

from slipstream_engine.contract import NO_TOKEN
from slipstream_server.config.options import ServerOptions
from slipstream_server.orchestrator.loop import Orchestrator
from slipstream_server.orchestrator.messages import Vocabulary
from slipstream_server.orchestrator.speculation.lookup import Lookup
from slipstream_server.text.grammars.lark import grammar_of, regex_expression
from tests.support.driver import choices, request, run
from tests.support.fake_executor import FakeExecutor, hashed_token, limits, speculation
from tests.support.random_load import LongRopeExecutor, simulate

ROOMY = {"max_model_len": 400, "page_count": 2000, "max_step_tokens": 64, "max_step_rows": 64}
DRAFTERS = {
    "right": hashed_token,
    "wrong": lambda context: (hashed_token(context) + 1) % 11,
    "random": lambda context: random.Random(len(context)).choice(
        [*[hashed_token(context)] * 6, 3, NO_TOKEN, 10**6]
    ),
}


def with_draft(next_token, shape, kind=FakeExecutor, **settings):
    settings = speculation(**{"draft_step_cost": 0.05} | settings)
    executor = kind(dataclasses.replace(shape, speculation=settings))
    executor.draft = FakeExecutor(shape, next_token)
    return executor


def with_lookup(next_token=hashed_token, **shape):
    return FakeExecutor(limits(speculation=speculation(), **ROOMY | shape), next_token)


def edited(rng, answer):
    kept = [[token] * rng.choices([1, 0, 2], [10, 1, 1])[0] for token in answer]
    return tuple(token for tokens in kept for token in tokens)


@pytest.mark.parametrize(
    ("long_rope", "seeds"),
    [
        pytest.param(False, range(15), id="plain"),
        pytest.param(True, range(15, 45), id="LongRoPE", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("drafter", [*DRAFTERS, "lookup"])
def test_any_drafter_gives_plain_tokens_and_leaks_and_caches_nothing_wrong(
    drafter, long_rope, seeds
):
    found = []
    for seed in seeds:
        rng = random.Random(seed)
        own = {"max_draft_tokens": rng.randint(1, 6), "prompt_lookup": (1, 3)}

        def make(shape, own=own):
            more = {x: getattr(shape, x) + 6 for x in ("max_step_rows", "max_step_tokens")}
            shape = dataclasses.replace(shape, **more)
            if drafter in DRAFTERS:
                return with_draft(DRAFTERS[drafter], shape, LongRopeExecutor, **own)
            return LongRopeExecutor(dataclasses.replace(shape, speculation=speculation(**own)))

        def predict(answer, rng=rng):
            return edited(rng, answer) if drafter in ("lookup", "random") else ()

        try:
            found.append(simulate(seed, long_rope, make, predict))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    drafted = sum(x.speculation.draft_tokens for x in found)
    accepted = sum(sum(x.speculation.accepted_by_position) for x in found)
    assert drafted > 300 and sum(x.preemptions > 0 for x in found) > 2
    if long_rope:  # The fake draft model knows nothing of the long factors.
        assert 0 < accepted < drafted
    elif drafter == "right":  # So its cache was right too, through sharing and preemption.
        assert accepted == drafted
    else:
        assert accepted == 0 if drafter == "wrong" else 0.3 * drafted < accepted < drafted


def test_a_right_drafter_gives_several_tokens_a_step_and_a_wrong_one_is_nearly_dropped():
    def stats(drafter):
        return run(with_draft(DRAFTERS[drafter], limits(**ROOMY)), [request([1, 2], 300)])[1]

    right, wrong = stats("right"), stats("wrong")
    assert right.steps < 300 / 4.5 and right.speculation.accepted_by_position[3] > 55
    assert wrong.steps == 300 and wrong.speculation.draft_tokens < 100
    assert wrong.speculation.drafts > 10  # It still tries now and then.


@pytest.mark.parametrize(("cost", "is_idle"), [(0.4, False), (0.8, True), (3, True)])
def test_a_draft_model_that_is_too_slow_ever_to_draft_is_warned_of(cost, is_idle, caplog):
    executor = with_draft(hashed_token, limits(**ROOMY), draft_step_cost=cost)
    Orchestrator(executor, ServerOptions())
    _, stats = run(executor, [request([1, 2], 40)])
    assert ("will never draft" in caplog.text) == (stats.speculation.drafts == 0) == is_idle


def test_a_dropped_draft_model_is_taken_up_again_once_it_is_right():
    def wrong_at_first(tokens):
        return DRAFTERS["wrong" if len(tokens) < 100 else "right"](tokens)

    _, stats = run(with_draft(wrong_at_first, limits(**ROOMY)), [request([1, 2], 300)])
    assert stats.steps < 100 + 200 / 3


def test_a_dropped_draft_model_is_taken_up_again_beside_a_sequence_that_keeps_drafting():
    def wrong_at_first_for_one(tokens):
        return DRAFTERS["wrong" if tokens[0] == 1 and len(tokens) < 60 else "right"](tokens)

    shape = limits(**ROOMY | {"max_model_len": 1600})
    executor = with_draft(wrong_at_first_for_one, shape, draft_step_cost=0.2)
    run(executor, [request([1, 2], 300), request([3, 4], 1500)])
    assert sum(len(plan.spans) == 2 for plan in executor.plans) < 200


@pytest.mark.parametrize(("wait_cost", "is_drafted"), [(0, True), (1, False)])
def test_nothing_is_drafted_where_waiting_for_the_host_would_cost_more(wait_cost, is_drafted):
    executor = with_draft(hashed_token, limits(**ROOMY), draft_step_cost=0.5, wait_cost=wait_cost)
    _, stats = run(executor, [request([1, 2], 50)])
    assert bool(stats.speculation.drafts) == is_drafted


def test_a_large_batch_is_not_drafted_for_and_runs_a_step_ahead():
    executor = with_draft(hashed_token, limits(max_sequences=16, **ROOMY))
    _, stats = run(executor, [request([token], 20) for token in range(16)])
    assert stats.speculation.drafts == 0 and not executor.draft.plans
    assert {span.tokens for span in executor.plans[-1].spans} == {(-1,)}


def test_the_draft_model_reads_a_shared_prefix_once_and_not_for_a_short_answer():
    executor, prompt = with_draft(hashed_token, limits(**ROOMY), draft_step_cost=0.1), range(300)
    run(executor, [request(prompt, 3)])
    assert not executor.draft.plans
    _, stats = run(executor, choices(request(prompt, 30), 3), [request(prompt, 30)])
    read = sum(len(x.tokens) for plan in executor.draft.plans for x in plan.spans if x.start < 300)
    assert 300 <= read < 320
    assert sum(stats.speculation.accepted_by_position) == stats.speculation.draft_tokens > 70


def test_an_answer_that_edits_its_prompt_takes_few_steps():
    text = random.Random(0).choices(range(50), k=150)
    answer = [*text[:40], 77, 78, *text[43:100], 79, *text[100:]]
    executor = with_lookup(lambda context: [*answer, 0][len(context) - len(text)])
    (found,), stats = run(executor, [request(text, len(answer))])
    assert found.tokens == answer and stats.steps < len(answer) / 3.5


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 9, 1, 2], (3, 4, 9)),
        ([7, 2, 3, 5, 1, 2, 3, 6, 1, 2, 3], (6, 1, 2)),  # The longer match wins.
        ([1, 2, 3, 9, 2], None),
        ([4, 4, 4], (4,)),
        ([2**21, 55296, 8, 2**21, 55296], (8, 2**21, 55296)),  # No character has the first id.
    ],
)
def test_a_lookup_offers_what_followed_the_latest_tokens(tokens, draft):
    lookup = Lookup(tokens, tokens, (2, 4))
    offer = lookup.offer(3)
    assert (offer and lookup.draft(offer.length)) == draft


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_grammars_and_min_tokens_hold_at_every_draft_token(drafter):
    vocabulary = Vocabulary([bytes([byte]) for byte in range(256)] + [b"end"], [256], [256])
    grammar = grammar_of(regex_expression(r"[\x00-\x08]{9}ab[\x01-\x0a]{20}"))
    shape = limits(vocab_size=257, **ROOMY)

    def answers(executor):
        asked = [request([1, 2], 60, stop_ids=[256], grammar=grammar, logprobs=1)]
        asked += [request([seed], 60, stop_ids=[0, 1], min_tokens=25) for seed in (3, 4)]
        found, stats = run(executor, asked, vocabulary=vocabulary)
        return [(x.tokens, x.logprobs, x.finish) for x in found], stats.speculation

    plain, _ = answers(FakeExecutor(shape))
    executor = with_draft(DRAFTERS[drafter], shape)
    found, stats = answers(executor)
    assert found == plain and len(plain[0][0]) == 32 and stats.drafts > 10
    assert any(row.drafts and row.sampling.logprobs for x in executor.plans for row in x.rows)
