"""The whole engine on a small random model, under the real orchestrator."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest

from slipstream_engine.kernels.cpu.build import runnable_variants
from slipstream_engine.options import EngineOptions
from slipstream_engine.startup.load import load_executor
from tests.reference import from_transformers
from tests.support import tiny_model
from tests.support.driver import request, run

TINY = from_transformers()["tiny"]
ROOMY = {"max_num_batched_tokens": 64, "every_bucket": True}
LAYOUTS = {
    "one device": ROOMY,
    "reference kernels": {"cpu_kernels": "reference"},
    "two devices": {"tensor_parallel_size": 2},
    "four devices": {"tensor_parallel_size": 4, "every_bucket": True},
}
FOUR = pytest.param("four devices", marks=pytest.mark.slow)
EACH_LAYOUT = ["one device", "reference kernels", "two devices", FOUR]


def crowd():
    """Prompts around the page size, some with a common start, both greedy and seeded."""
    rng = np.random.default_rng(0)
    common = rng.integers(0, 1001, 33).tolist()
    prompts = [
        common[:15],
        common[:16],
        common[:17],
        common,
        [5],
        rng.integers(0, 1001, 50).tolist(),
    ]
    options = [{}, {"temperature": 0.9}, {"temperature": 1.2, "top_k": 20, "top_p": 0.9}]
    return [
        request(prompt, 24, seed=index, **options[index % 3])
        for index, prompt in enumerate(prompts)
    ]


def tokens(answers):
    return [answer.tokens for answer in answers]


def scored(executor):
    asked = request(TINY["ids"], 20, score_prompt=True, logprobs=3)
    (answer,), _ = run(executor, [asked])
    return answer, np.array([entry.chosen for entry in answer.prompt.logprobs])


@pytest.fixture(scope="module")
def alone(tiny_executor):
    """Each request by itself, with its prompt in one piece and no cache."""
    waves = [[each] for each in crowd()]
    found = tokens(run(tiny_executor(**ROOMY), *waves, prefix_caching=False)[0])
    assert all(len(each) == 24 and len(set(each)) > 5 for each in found)
    return found


@pytest.mark.parametrize("layout", EACH_LAYOUT)
def test_float32_matches_transformers(tiny_executor, layout):
    answer, logprobs = scored(tiny_executor(**LAYOUTS[layout]))
    np.testing.assert_allclose(logprobs, TINY["logprobs"], atol=1e-4)
    top = [[logprob for _, logprob in entry.top] for entry in answer.prompt.logprobs]
    np.testing.assert_allclose(top, TINY["top"], atol=1e-4)
    assert answer.tokens == TINY["greedy"]


@pytest.mark.parametrize("layout", ["reference kernels", "two devices"])
@pytest.mark.slow
def test_gemma_in_float32_matches_transformers(tmp_path, layout):
    expected = from_transformers()["tiny_gemma"]
    options = EngineOptions(device="cpu", dtype="float32", max_num_batched_tokens=2)
    options = dataclasses.replace(options, **LAYOUTS[layout])
    answer, logprobs = scored(load_executor(str(tiny_model.write_gemma(tmp_path)), options))
    np.testing.assert_allclose(logprobs, expected["logprobs"], atol=1e-4)
    assert answer.tokens == expected["greedy"]


@pytest.mark.parametrize("layout", EACH_LAYOUT)
class TestTheTokensAreTheSame:
    def test_in_a_crowd(self, tiny_executor, layout, alone):
        answers, stats = run(tiny_executor(**LAYOUTS[layout]), crowd(), prefix_caching=False)
        assert tokens(answers) == alone and stats.preemptions == 0

    def test_in_chunks(self, tiny_executor, layout, alone):
        answers, _ = run(tiny_executor(**LAYOUTS[layout]), crowd(), max_step_tokens=5)
        assert tokens(answers) == alone

    def test_from_the_prefix_cache(self, tiny_executor, layout, alone):
        answers, _ = run(tiny_executor(**LAYOUTS[layout]), crowd(), crowd())
        assert tokens(answers) == alone + alone
        assert [answer.prompt.cached_tokens for answer in answers[6:]] == [0, 0, 16, 32, 0, 48]

    @pytest.mark.parametrize("caching", [False, True])
    def test_with_preemption(self, tiny_executor, layout, alone, caching):
        executor = tiny_executor(**LAYOUTS[layout])
        answers, stats = run(executor, crowd(), page_count=5, prefix_caching=caching)
        assert tokens(answers) == alone and stats.preemptions > 0


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"quantization": "none"}, marks=pytest.mark.slow),
        {"quantization": "int8", "kv_cache_dtype": "int8", "tensor_parallel_size": 2},
        *(
            pytest.param({"quantization": "int8", "cpu_kernels": variant}, marks=pytest.mark.slow)
            for variant in ["reference", *runnable_variants()]
        ),
    ],
    ids=str,
)
def test_bfloat16_and_int8_stay_close(tiny_executor, settings):
    executor = tiny_executor(dtype="bfloat16", max_num_seqs=1, max_num_batched_tokens=2, **settings)
    error = np.abs(scored(executor)[1] - TINY["logprobs"])
    assert 1e-4 < error.mean() < 0.08 and error.max() < 0.5


@contextlib.contextmanager
def compiles():
    """Collects JAX's own record of every trace, lowering and compile."""
    events = []

    def listen(event, seconds, **details):
        if event.startswith("/jax/core/compile"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("layout", ["one device", FOUR])
def test_nothing_compiles_after_ready(tiny_executor, layout):
    executor = tiny_executor(**LAYOUTS[layout])
    jax.clear_caches()  # So that no earlier test has done a late compile for us.
    lengths = range(1, executor.limits.max_step_tokens + 2)
    with compiles() as events:
        run(executor, *([request([3] * length, 2)] for length in lengths), prefix_caching=False)
        run(executor, *([request([3] * n, 0, score_prompt=True, logprobs=20)] for n in lengths))
        run(executor, crowd(), page_count=5)
        assert events == []
        jax.numpy.arange(3) + 1
        assert events, "the listener hears nothing"
