"""The sampler, against a plain one that sorts."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy import stats

from slipstream_engine.contract import NO_TOKEN, Row, Sampling, StepPlan
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.runtime import batch
from slipstream_engine.sampling import sampler, shortlist
from slipstream_engine.sampling.logits import Logits
from slipstream_engine.sampling.records import Sampled
from tests.support import xla_flags
from tests.support.fake_executor import limits
from tests.support.plain_sampler import distribution

VOCAB, PADDED, ROWS = 500, 512, 304


@functools.cache
def program(shards):
    mesh = Mesh(np.array(jax.devices()[:shards]), (AXIS,))
    return jax.jit(
        jax.shard_map(
            lambda logits, packed: sampler.sample(
                logits, batch.unpack_sample(packed, ROWS).options
            ),
            mesh=mesh,
            in_specs=(PartitionSpec(None, AXIS), PartitionSpec()),
            out_specs=PartitionSpec(),
            check_vma=False,
        ),
        # One shard draws 100,000 tokens here, which repays compiling it as a server does.
        compiler_options=xla_flags.default_options() if shards == 1 else {},
    )


def sample(logits, rows, shards=1):
    if len(rows) > ROWS:  # Then all have the same logits.
        parts = [sample(logits, rows[at : at + ROWS], shards) for at in range(0, len(rows), ROWS)]
        return Sampled(*map(np.concatenate, zip(*parts, strict=True)))
    padded = np.zeros((ROWS, PADDED), np.float32)
    padded[: len(rows), :VOCAB], padded[:, VOCAB:] = logits, -np.inf
    packed = batch.pack_sample(StepPlan((), tuple(rows)), limits(vocab_size=VOCAB), ROWS)
    return Sampled(*(np.asarray(x)[: len(rows)] for x in program(shards)(padded, packed)))


def row(position=0, target=None, **options):
    return Row(0, 0, position, Sampling(**options), target)


def fit(tokens, probabilities):
    """The p-value of the draws, with the rare tokens pooled."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    if counts[probabilities == 0].any():
        return 0.0
    expected = probabilities * len(tokens)
    bins = np.where(expected >= 5, np.arange(len(counts)) + 1, 0)
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


# Rounded, so that there are ties at every cut.
LOGITS = np.round(np.random.default_rng(0).normal(0, 2, VOCAB) * 2) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 9},
        {"top_k": 10**12},
        {"top_p": 0.6},
        {"temperature": 1.5, "top_k": 24, "top_p": 0.7},
        {"temperature": 2, "top_k": 70},  # Beyond the shortlist.
        {"temperature": 2, "top_k": 70, "top_p": 0.9},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 60, "top_p": 0.9, "min_p": 0.2},
    ],
    ids=str,
)
def test_frequencies_match_the_exact_distribution(options):
    options = {"temperature": 1.0} | options
    batches = [[row(at, seed=seed, **options) for at in range(2400)] for seed in range(5)]
    tokens = np.concatenate([sample(LOGITS, rows).tokens for rows in batches])
    exact = distribution(LOGITS, **options)
    assert set(tokens) >= set(np.flatnonzero(exact > 0.005))
    assert fit(tokens, exact) > 1e-3
    wrong = options | {"temperature": options["temperature"] * 1.2}
    assert fit(tokens, distribution(LOGITS, **wrong)) < 1e-3
    if len(cuts := options.keys() - {"temperature"}) == 1 and not exact.all():
        assert fit(tokens, distribution(LOGITS, options["temperature"])) < 1e-3, cuts


def test_a_draw_is_in_the_kept_set_and_the_same_on_any_shards_and_in_any_crowd():
    rng = np.random.default_rng(1)
    logits = np.round(rng.normal(0, 2, (300, VOCAB)) * 4) / 4
    options = [
        {
            "temperature": rng.choice([0.3, 1, 3]),
            "top_k": int(rng.choice([0, 1, 2, 7, 64, 65, 100])),
            "top_p": rng.choice([0, 0.11, 0.83, 1]),
            "min_p": rng.choice([0, 0, 0.3, 1]),
        }
        for _ in logits
    ]
    rows = [row(seed=seed, **each) for seed, each in enumerate(options)]
    tokens = sample(logits, rows).tokens
    for token, scores, each in zip(tokens, logits, options, strict=True):
        assert distribution(scores, **each)[token] > 0
    np.testing.assert_array_equal(sample(logits, rows, shards=4).tokens, tokens)
    np.testing.assert_array_equal(sample(logits[:9][::-1], rows[:9][::-1]).tokens, tokens[:9][::-1])


def test_the_shortlist_is_the_start_of_a_stable_sort_however_the_first_tokens_lie():
    vocab, rng = 2 * 140 * 128, np.random.default_rng(2)
    logits = rng.normal(0, 2, (12, vocab)).astype(np.float32)
    logits[1] = logits[1].round()  # There are ties among runs and among tokens.
    logits[2] = 0
    logits[3, 5::128] += 20  # The first tokens share a lane.
    logits[4, 640:768] += 20  # They share a run.
    logits[5, vocab // 2 :] += 20  # They share a shard.
    logits[6, rng.permutation(vocab)[7:]] = -np.inf  # There are fewer than k.
    logits[7, ::2], logits[7, 1::2] = -0.0, 0.0
    k = np.array([64] * 8 + [2, 20, 32, 33], np.int32)

    def first(raw):
        return shortlist.first_tokens(Logits(raw), Logits(raw).maxima(), k)

    mesh = Mesh(np.array(jax.devices()[:2]), (AXIS,))
    specs = {"in_specs": PartitionSpec(None, AXIS), "out_specs": PartitionSpec()}
    listed = jax.jit(jax.shard_map(first, mesh=mesh, check_vma=False, **specs))(logits)
    for scores, count, found, ids in zip(logits, k, *map(np.asarray, listed), strict=True):
        order = np.argsort(-scores, kind="stable")[:count]
        np.testing.assert_array_equal(found[:count], scores[order])
        finite = np.isfinite(scores[order])
        np.testing.assert_array_equal(ids[:count][finite], order[finite])


def test_seed_choice_and_position_each_change_the_draws():
    flat, hot = np.zeros(VOCAB), {"temperature": 1}
    for rows in (
        [row(seed=index, **hot) for index in range(-20, 20)],
        [row(seed=index << 32, **hot) for index in range(40)],
        [row(choice=index, **hot) for index in range(40)],
        [row(position=index, **hot) for index in range(40)],
    ):
        assert len(set(sample(flat, rows).tokens)) > 30


def test_every_bit_of_a_seed_counts_and_near_draws_are_independent():
    """Two draws from 500 equal tokens agree only by chance, even where one number goes up as
    another goes down."""
    flat = np.zeros(VOCAB)

    def draws(numbers):
        rows = [row(at, seed=seed, choice=choice, temperature=1) for seed, choice, at in numbers]
        return sample(flat, rows).tokens

    seeds = [0, *(1 << bit for bit in range(64))]
    by_seed = draws((seed, 0, at) for seed in seeds for at in range(8)).reshape(-1, 8)
    assert len(set(map(tuple, by_seed))) == len(seeds)

    grid = np.reshape(draws(itertools.product(range(15), repeat=3)), (15, 15, 15))
    middle = grid[1:-1, 1:-1, 1:-1].ravel()
    for shift in set(itertools.product((-1, 0, 1), repeat=3)) - {(0, 0, 0)}:
        beside = np.roll(grid, shift, (0, 1, 2))[1:-1, 1:-1, 1:-1].ravel()
        assert fit((middle - beside) % 10, np.full(10, 0.1)) > 1e-4, shift
    for axes in set(itertools.permutations(range(3))) - {(0, 1, 2)}:
        assert np.mean(grid == grid.transpose(axes)) < 0.08  # A fifteenth are the same draw.


@pytest.mark.parametrize("shards", [1, 4])
def test_ties_go_to_the_lower_id_and_odd_rows_do_not_harm_their_neighbours(shards):
    logits = np.zeros((8, VOCAB))
    logits[:, [130, 131, 400]] = 30
    logits[5, 499], logits[6, 7] = np.nan, np.inf
    rows = [
        row(),
        row(temperature=1, top_k=1),
        row(temperature=1, top_p=0),
        row(temperature=1e-6),
        row(temperature=1e300, top_k=3),
        row(temperature=1, top_k=5, top_p=0.5),
        row(),
        row(temperature=1),
    ]
    tokens = sample(logits, rows, shards).tokens
    assert list(tokens[:4]) == [130] * 4 and list(tokens[5:7]) == [NO_TOKEN] * 2
    assert {tokens[4], tokens[7]} <= {130, 131, 400}


@pytest.mark.parametrize("shards", [1, 4])
def test_logprobs_are_of_the_raw_distribution(shards):
    rows = [row(temperature=0.2, top_k=1, logprobs=20), row(target=499, logprobs=0)]
    found = sample(LOGITS, rows, shards)
    exact, order = np.log(distribution(LOGITS)), np.argsort(-LOGITS, kind="stable")
    assert list(found.tokens) == [order[0], 499]
    np.testing.assert_allclose(found.logprobs, exact[found.tokens], atol=1e-5)
    np.testing.assert_array_equal(found.top_tokens[0], order[:20])
    np.testing.assert_allclose(found.top_logprobs[0], exact[order[:20]], atol=1e-5)
    assert found.logprobs[0] == found.top_logprobs[0, 0]  # Evaluation harnesses compare exactly.
