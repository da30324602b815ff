"""Speculation on the real engine, against plain decoding on the same kernels."""

import dataclasses
import json

import pytest

from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime import programs
from slipstream_engine.speculative_config import SpeculativeConfig, parse_speculative_config
from slipstream_engine.startup.load import load_executor
from tests.reference import FAMILIES
from tests.support import tiny_model
from tests.support.driver import choices, request, run

SETTINGS = [
    {},
    {"temperature": 0.5, "logprobs": 2},
    {"temperature": 0.4, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
    {"frequency_penalty": 0.4, "presence_penalty": 0.2, "logit_bias": ((5, 6.0), (990, 6.0))},
    {"frequency_penalty": -0.5, "temperature": 0.3},  # It repeats itself inside one draft.
]


@pytest.fixture(scope="module")
def draft(tiny_folder, tmp_path_factory):
    folder = tiny_model.write_first_layer(tmp_path_factory.mktemp("draft"), tiny_folder)
    return parse_speculative_config(json.dumps({"model": str(folder)}))


def waves(predictions=None):
    asked = [request([9, 8, 7, seed] * 5, 40, seed=seed, **x) for seed, x in enumerate(SETTINGS)]
    if predictions:
        asked = [dataclasses.replace(x, prediction=predictions[at]) for at, x in enumerate(asked)]
    return [asked[:1], asked[1:4], choices(asked[4], 2)]


def outputs(answers):
    return [(answer.tokens, answer.logprobs) for answer in answers]


@pytest.mark.slow
def test_tokens_and_logprobs_are_those_of_plain_decoding(tiny_executor, draft):
    executor = tiny_executor(
        speculative_config=draft, max_num_batched_tokens=16, quantization="w8a8"
    )
    plain, stats = run(executor, *waves(), speculation=None)
    assert stats.speculation.drafts == 0
    assert 0 < executor.info.draft_bytes < executor.info.weight_bytes + executor.info.cache_bytes
    # Half of a model costs too much to be chosen as a drafter.
    cheap = dataclasses.replace(executor.limits.speculation, draft_step_cost=0.01)
    # The answers themselves, with every seventh token wrong.
    predictions = [tuple(x + (at % 7 == 6) for at, x in enumerate(a.tokens)) for a in plain]
    for asked, tighter, least in [
        (waves(), {}, 5),
        (waves(predictions), {}, 100),
        (waves(predictions), {"page_count": 7, "max_model_len": 64}, 60),
    ]:
        found, stats = run(executor, *asked, speculation=cheap, **tighter)
        assert outputs(found) == outputs(plain)
        assert least < sum(stats.speculation.accepted_by_position) < stats.speculation.draft_tokens
        assert stats.pages_in_use == 0 and bool(stats.preemptions) == bool(tighter)


@pytest.mark.slow
def test_a_mixture_of_experts_gives_the_tokens_of_plain_decoding():
    options = EngineOptions(
        device="cpu",
        quantization="int8",
        max_num_seqs=2,
        max_num_batched_tokens=16,
        speculative_config=SpeculativeConfig(method="ngram"),
    )
    select = programs.smallest_and_largest
    executor = load_executor(str(FAMILIES / "qwen3-moe"), options, select_programs=select)
    settings = [{"logprobs": 2}, {"temperature": 0.7, "seed": 1, "logprobs": 2}]
    asked = [request([9, 8, 7, at] * 3, 40, **x) for at, x in enumerate(settings)]
    plain, _ = run(executor, asked, speculation=None)
    predicted = [
        dataclasses.replace(x, prediction=tuple(y + (at % 9 == 8) for at, y in enumerate(a.tokens)))
        for x, a in zip(asked, plain, strict=True)
    ]
    assert executor.limits.speculation.doubling_tokens < 16
    found, stats = run(executor, predicted[:1], predicted[1:])
    assert outputs(found) == outputs(plain)
    assert 20 < sum(stats.speculation.accepted_by_position) < stats.speculation.draft_tokens
