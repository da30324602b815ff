"""LongRoPE under the real scheduler, against transformers' forward of each sequence so far."""

import functools

import numpy as np
import pytest

from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime.programs import smallest_and_largest
from slipstream_engine.startup.load import load_executor
from tests.reference import FAMILIES, family_scores
from tests.support.driver import choices, request, run

THRESHOLD, PAGE = 32, 16
TOLERANCE = 1e-3


class Model:
    def __init__(self, name, **options):
        small = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "block_size": PAGE}
        options = EngineOptions(device="cpu", dtype="float32", **small | options)
        self.executor = load_executor(
            str(FAMILIES / name), options, select_programs=smallest_and_largest
        )
        self.expected, self.cases = family_scores(name, "answers"), {}

    def ask(self, case, count=1, **changes):
        """The requests for `count` choices."""
        expected = self.expected[case]
        prompt, answer = np.split(expected["ids"], [expected["prompt"]])
        usual = {"max_tokens": len(answer), "repetition_penalty": expected["penalty"]}
        asked = choices(request(prompt.tolist(), logprobs=0, **usual | changes), count)
        self.cases |= dict.fromkeys((each.id for each in asked), expected)
        return asked

    def check(self, *waves, **limits):
        answers, stats = run(self.executor, *waves, **limits)
        for asked, answer in zip([x for wave in waves for x in wave], answers, strict=True):
            expected, length = self.cases[asked.id], len(asked.prompt)
            found = [entry.chosen for entry in (*answer.prompt.logprobs, *answer.logprobs)]
            first = length - 1 if asked.prompt_logprobs is None else 0
            wanted = expected["logprobs"][first : length - 1 + asked.max_tokens]
            np.testing.assert_allclose(found, wanted, atol=TOLERANCE)
            assert answer.tokens == expected["ids"][length:][: asked.max_tokens]
        return [answer.prompt.cached_tokens for answer in answers], stats


loaded = functools.cache(Model)


@pytest.fixture(
    params=[
        ("phi3", {}),
        pytest.param(("phi3", {"cpu_kernels": "reference"}), marks=pytest.mark.slow),
        pytest.param(("phi3-partial", {"tensor_parallel_size": 2}), marks=pytest.mark.slow),
    ],
    ids=str,
)
def model(request):
    name, options = request.param
    return loaded(name, **options)


@pytest.mark.parametrize("max_tokens", [{}, {"max_tokens": 0}], ids=["answered", "only scored"])
def test_each_length_alone_and_all_in_one_batch_score_as_in_transformers(model, max_tokens):
    def waves():
        return [model.ask(case, score_prompt=True, **max_tokens) for case in model.expected]

    model.check(*waves())
    model.check([asked for wave in waves() for asked in wave])


def test_short_and_long_prompts_with_one_start_share_pages_only_with_their_own_kind(model):
    cases = ["below", "above", "above", "below", "at", "just above", "across"]
    cached, _ = model.check(*map(model.ask, cases))
    assert cached == [0, 0, 3 * PAGE, PAGE, PAGE, THRESHOLD, PAGE]


def test_choices_and_penalties_cross_the_threshold_while_pages_are_short(model):
    asked = [*model.ask("across", 2), *model.ask("across with a penalty", 2), *model.ask("above")]
    _, stats = model.check(asked, page_count=6, max_model_len=64)
    assert stats.preemptions > 0
    model.check(model.ask("across with a penalty", 3), prefix_caching=False)


@pytest.mark.slow
def test_a_context_of_just_the_threshold_changes_no_score():
    model = Model("phi3", max_model_len=THRESHOLD)
    model.check(model.ask("below", max_tokens=12), model.ask("at", max_tokens=0, score_prompt=True))
