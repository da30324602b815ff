"""`LLM` takes the policy, and each prompt's priority."""

import functools

import pytest

from tests.server.offline.test_llm import open_over
from tests.support.fake_executor import FakeExecutor, limits

# It runs in the replica, whose one slot answers with the number of tokens drawn so far.
COUNTING = "build(lambda _, drawn=iter(range(999)): next(drawn), 0.005)"


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "is_first"), [("fcfs", False), ("priority", True)])
def test_an_urgent_prompt_passes_an_earlier_one(tiny_folder, policy, is_first):
    build = functools.partial(FakeExecutor, limits(max_sequences=1))
    open_executor = functools.partial(eval, COUNTING, {"build": build})
    own = [{"max_tokens": 60, "priority": 1}, {"max_tokens": 1}]
    with open_over(tiny_folder, open_executor, scheduling_policy=policy) as llm:
        earlier, urgent = llm.generate([[1], [2]], own, ignore_eos=True)
    assert (urgent.token_ids[0] < earlier.token_ids[-1]) == is_first
