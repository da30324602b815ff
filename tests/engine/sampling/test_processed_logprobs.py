"""--logprobs-mode processed_logprobs, against a sampler that sorts and a forward pass in NumPy."""

import collections
import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy.special import log_softmax

from slipstream_engine.contract import NO_TOKEN, Row, Sampling, StepPlan
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.runtime import batch
from slipstream_engine.sampling import sampler
from slipstream_engine.sampling.records import Reporting, Sampled
from slipstream_engine.speculative_config import SpeculativeConfig
from tests.engine.sampling.test_processors import LOOP, VOCABULARY
from tests.support import plain_llama
from tests.support.driver import request, run
from tests.support.fake_executor import limits
from tests.support.plain_sampler import distribution

pytestmark = pytest.mark.slow
VOCAB, PADDED, ROWS, WIDTH = 500, 512, 360, 120
NAMES = ("temperature", "top_k", "top_p", "min_p")


@functools.cache
def program(shards):
    def sample(logits, packed):
        options = batch.unpack_sample(packed, ROWS).options
        return sampler.sample(logits, options, reporting=Reporting(WIDTH, is_processed=True))

    mesh = Mesh(np.array(jax.devices()[:shards]), (AXIS,))
    specs = {"in_specs": (PartitionSpec(None, AXIS), PartitionSpec()), "out_specs": PartitionSpec()}
    return jax.jit(jax.shard_map(sample, mesh=mesh, check_vma=False, **specs))


def sample(logits, rows, shards=1):
    padded = np.zeros((ROWS, PADDED), np.float32)
    padded[: len(rows), :VOCAB], padded[:, VOCAB:] = logits, -np.inf
    packed = batch.pack_sample(StepPlan((), tuple(rows)), limits(vocab_size=VOCAB), ROWS)
    return Sampled(*(np.asarray(x)[: len(rows)] for x in program(shards)(padded, packed)))


def logarithm(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("kind", ["distinct", "tied", "masked", "flat"])
def test_every_mix_of_cuts_reports_the_distribution_that_sorting_gives(kind, shards):
    values = ([0.3, 0.7, 3], [0, 1, 7, 64, 65, 100], [0, 0.113, 0.831, 0.987, 1], [0, 0.02, 0.3, 1])
    options = [dict(zip(NAMES, each, strict=True)) for each in itertools.product(*values)]
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (len(options), VOCAB)).astype(np.float32).astype(np.float64)
    if kind == "tied":
        logits = logits.round()
    elif kind == "masked":  # Fewer are left than the larger top-k.
        logits[:, rng.permutation(VOCAB)[80:]] = -np.inf
    elif kind == "flat":
        logits[:] = -3
    rows = [Row(0, 0, at, Sampling(logprobs=WIDTH, **x)) for at, x in enumerate(options)]
    for scores, each, *found in zip(logits, options, *sample(logits, rows, shards), strict=True):
        token, logprob, top_tokens, top_logprobs = found
        exact = logarithm(distribution(scores, **each))
        order = np.argsort(-scores, kind="stable")[:WIDTH]
        assert logprob == pytest.approx(exact[token], abs=1e-4), each
        np.testing.assert_allclose(top_logprobs, exact[order], atol=1e-4, err_msg=str(each))
        kept = np.isfinite(exact[order])
        np.testing.assert_array_equal(top_tokens[kept], order[kept])


def test_greedy_and_scored_rows_are_uncut_and_a_failed_row_harms_no_other():
    logits = np.tile(np.random.default_rng(1).normal(0, 2, VOCAB), (6, 1))
    logits[4, 9] = np.nan
    logits[5, :3] = 1e30, -1e30, 1e30  # As an extreme penalty leaves them.
    cuts = {"top_p": 0.3, "min_p": 0.5, "logprobs": 3}
    rows = [
        Row(0, 0, 0, Sampling(top_k=2, **cuts)),
        Row(0, 0, 0, Sampling(top_k=1, **cuts)),
        Row(0, 0, 0, Sampling(temperature=0.5, top_k=1, **cuts), target=17),
        Row(0, 0, 0, Sampling(temperature=0.5, top_k=70, **cuts), target=17),
        *[Row(0, 0, 0, Sampling(temperature=1, top_p=0.9, logprobs=3))] * 2,
    ]
    found, exact = sample(logits, rows), log_softmax(logits[0])
    np.testing.assert_allclose(found.logprobs[:4], [exact.max()] * 2 + [exact[17]] * 2, atol=1e-5)
    np.testing.assert_allclose(found.top_logprobs[:4, :3], [-np.sort(-exact)[:3]] * 4, atol=1e-5)
    assert found.tokens[4] == NO_TOKEN
    np.testing.assert_allclose(found.top_logprobs[5, :3], [-np.log(2)] * 2 + [-np.inf], atol=1e-6)


def requests():
    few = tuple((token, 5.0) for token in (5, 900, 17, 640, 1000))
    settings = [
        {},
        {"top_p": 0.8},
        {"top_k": 12, "min_p": 0.1, "repetition_penalty": 1.4},
        {"top_k": 90, "top_p": 0.9, "logit_bias": few, "frequency_penalty": 0.6},
        {"logit_bias": few, "presence_penalty": 1, "stop_ids": [900], "min_tokens": 12},
    ]
    common = {"temperature": 0.7, "logprobs": 30, "score_prompt": True}
    return [request(LOOP, 12, seed=seed, **common, **x) for seed, x in enumerate(settings)]


def processed(logits, asked, output):
    sampling, logits = asked.sampling, logits.copy()
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    for token in {*asked.prompt, *output}:
        logits[token] *= sampling.repetition_penalty ** -np.sign(logits[token])
    for token, count in collections.Counter(output).items():
        logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    if len(output) < asked.min_tokens:
        logits[list(asked.stop_ids)] = -np.inf
    return logarithm(distribution(logits, *(getattr(sampling, name) for name in NAMES)))


def check(asked, answer):
    length = len(asked.prompt)
    logits = plain_llama.logits([*asked.prompt, *answer.tokens])  # [tokens, vocab]
    raw = log_softmax(logits, axis=1)[np.arange(length - 1), asked.prompt[1:]]
    np.testing.assert_allclose([x.chosen for x in answer.prompt.logprobs], raw, atol=1e-3)
    assert len(answer.logprobs) == 12
    for at, (token, found) in enumerate(zip(answer.tokens, answer.logprobs, strict=True)):
        exact = processed(logits[length - 1 + at], asked, answer.tokens[:at])
        assert found.chosen == pytest.approx(exact[token], abs=1e-3)
        top = {int(x): exact[x] for x in np.argsort(-exact)[:30] if exact[x] > -np.inf}
        assert dict(found.top) == pytest.approx(top, abs=1e-3)


@pytest.mark.parametrize("shards", [1, 2])
def test_at_a_temperature_of_0_7_they_are_those_of_another_forward_pass(tiny_executor, shards):
    executor = tiny_executor(
        logprobs_mode="processed_logprobs",
        max_logprobs=30,
        tensor_parallel_size=shards,
        max_num_batched_tokens=16,
        speculative_config=SpeculativeConfig(method="ngram"),
    )
    # The first two run alone, and so in the program that has no logits processors.
    asked = requests()
    answers, _ = run(executor, asked[:2], asked[2:], vocabulary=VOCABULARY, speculation=None)
    for pair in zip(asked, answers, strict=True):
        check(*pair)

    # A prediction that is right but for one token makes drafts that are accepted and rejected.
    predictions = [(*x.tokens[:7], 0, *x.tokens[8:]) for x in answers]
    asked = [
        dataclasses.replace(each, prediction=prediction)
        for each, prediction in zip(requests(), predictions, strict=True)
    ]
    answers, stats = run(executor, *([x] for x in asked), vocabulary=VOCABULARY)
    assert 0 < sum(stats.speculation.accepted_by_position) < stats.speculation.draft_tokens
    for pair in zip(asked, answers, strict=True):
        check(*pair)
