"""Choices that are scored after one context compute it once, with every kind of cache."""

import pytest

from slipstream_engine.contract import Windows
from tests.support.driver import request, run
from tests.support.fake_executor import hashed_logprob, limits
from tests.support.hybrid_executor import HybridExecutor

CONTEXT, CHOICE = [at % 97 for at in range(1000)], 30
CACHES = {
    "full": {},
    "shared window": {"windows": Windows(size=40, groups=2, page_count=None)},
    "own window": {"windows": Windows(size=40, groups=2, page_count=200)},
    "state": {"state_count": 12},
    "window and state": {"windows": Windows(size=40, groups=1, page_count=200), "state_count": 12},
}


@pytest.mark.parametrize("arrival", ["together", "in turn"])
@pytest.mark.parametrize(("page_size", "step"), [(16, 512), (128, 2048)], ids=["CPU", "TPU"])
@pytest.mark.parametrize("cache", CACHES)
def test_four_choices_compute_less_than_one_and_a_half_times_one(cache, page_size, step, arrival):
    sizes = {"max_step_tokens": step, "max_prefill_beside_decodes": 64, "max_step_rows": 64}
    shape = limits(
        max_model_len=1100, page_size=page_size, page_count=400, **sizes, **CACHES[cache]
    )
    scoring = {"score_prompt": True, "logprobs": 0, "prompt_logprobs_start": len(CONTEXT)}
    asked = [request([*CONTEXT, *[100 + x] * CHOICE], 0, **scoring) for x in range(4)]
    waves = [asked] if arrival == "together" else [[each] for each in asked]
    answers, stats = run(HybridExecutor(shape), *waves)
    for each, answer in zip(asked, answers, strict=True):
        expected = [hashed_logprob(each.prompt[:at], each.prompt[at]) for at in range(1000, 1030)]
        assert [entry.chosen for entry in answer.prompt.logprobs] == expected
    # The context's last token gives the first logits, so its page is computed for each choice.
    shared, one = (len(CONTEXT) - 1) // page_size * page_size, len(CONTEXT) + CHOICE
    assert stats.prefill_tokens == one + 3 * (one - shared) <= 1.5 * one
