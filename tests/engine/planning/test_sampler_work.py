"""The sampler's work as the cost model prices it, against a count of what the sampler does."""

import dataclasses

import numpy as np
import pytest

from slipstream_engine.contract import NO_TOKEN, Row, Sampling, Span, StepPlan
from slipstream_engine.planning.sampler_work import SamplerWork, sampler_work
from tests.reference import from_transformers
from tests.support import scoring, xla_flags
from tests.support.plain_sampler import distribution
from tests.support.sampler_counts import count

QWEN3 = Sampling(temperature=0.6, top_k=20, top_p=0.95)
QWEN2_5 = Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)
GEMMA3 = Sampling(temperature=1, top_k=64, top_p=0.95)
LLAMA3 = Sampling(temperature=0.6, top_p=0.9)
QWEN_VOCAB, GEMMA_VOCAB = 151_936, 262_144

# Every quick test uses a logits processor, so that one program, with the whole sampler, serves all.
ROWS, VOCAB = 32, 24_576
# As in a real vocabulary, the low ids are the more likely.
ZIPF = np.float32(np.random.default_rng(0).normal(-np.log1p(range(VOCAB)), 3, (ROWS, VOCAB)))


def seeded(sampling, rows):
    return [dataclasses.replace(sampling, seed=seed) for seed in range(rows)]


def mean_work(batches, samplings, shards=1):
    found = [count(x, samplings, shards=shards, position=at)[1] for at, x in enumerate(batches)]
    return SamplerWork(*np.mean(found, axis=0))


def assert_priced(found, sampling, rows, shape, shards=1):
    """The price may be cautious, and may flatter by no more than the luck of a few steps."""
    priced = sampler_work(sampling, rows, *shape, shards)
    assert 0.7 * priced.passes < found.passes < 1.05 * priced.passes, (found, priced)
    assert 0.7 * priced.all_reduces < found.all_reduces < 1.2 * priced.all_reduces, (found, priced)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(logprobs=5),
        Sampling(logit_bias=tuple((token, 1.0) for token in range(30))),
        Sampling(temperature=1),
        Sampling(temperature=1, min_p=0.05),
        Sampling(temperature=1, top_k=100),
        Sampling(temperature=1, top_k=200, top_p=0.9),
        QWEN3,
        GEMMA3,
        LLAMA3,
    ],
    ids=["greedy", "logprobs", "bias", "hot", "min-p", "k", "k and p", "qwen", "gemma", "llama"],
)
def test_the_price_follows_the_count(sampling):
    sampling = dataclasses.replace(sampling, repetition_penalty=1.05)
    assert_priced(mean_work([ZIPF] * 2, seeded(sampling, ROWS)), sampling, ROWS, ZIPF.shape)


def test_a_penalty_costs_a_pass_over_its_own_block_and_no_all_reduce():
    penalized = Sampling(presence_penalty=1)
    one = mean_work([ZIPF], [penalized] + [Sampling()] * (ROWS - 1))
    assert_priced(one, penalized, 1, ZIPF.shape)
    assert one.passes < sampler_work(Sampling(), ROWS, ROWS, VOCAB).passes + 1
    assert one.all_reduces == mean_work([ZIPF], [penalized] * ROWS).all_reduces


@pytest.mark.parametrize("cuts", [{"top_k": 1}, {"top_k": 3}, {"top_p": 0.05}], ids=str)
def test_blocks_of_a_tpus_height_are_processed_as_plain_arithmetic_would(cuts):
    """A CPU goes row by row, so this is the only test of blocks whose rows differ."""
    logits, said = ZIPF.copy(), np.zeros(ZIPF.shape, np.uint16)
    order = np.argsort(-logits)
    np.put_along_axis(said, order[:, :5], 2, axis=1)  # Each row has said its first five tokens.
    samplings, masks, processed = seeded(Sampling(temperature=1, **cuts), ROWS), {}, logits.copy()
    # The blocks have nothing, a penalty, masks, and all three.
    for row in (9, 25, 26):
        samplings[row] = dataclasses.replace(samplings[row], presence_penalty=30)
        processed[row, order[row, :5]] -= 30
    for row in (26, 27):
        samplings[row] = dataclasses.replace(samplings[row], logit_bias=((20_000, 60.0),))
        processed[row, 20_000] += 60
    for row in (17, 18, 25):
        allowed = np.arange(VOCAB) >= 1000
        masks[row] = np.packbits(allowed, bitorder="little").tobytes()
        processed[row, ~allowed] = -np.inf
    logits[18, 3] = np.nan  # A mask does not hide that the model failed.

    tokens = count(logits, samplings, said, masks)[0]
    assert tokens[18] == NO_TOKEN
    for row in set(range(ROWS)) - {18}:
        assert distribution(processed[row], **cuts)[tokens[row]] > 0, row


@pytest.fixture(scope="module")
def real_logits():
    """Two batches of SmolLM2's logits, [256, 49152], each from alternate places in some prose."""
    reference = from_transformers()
    with xla_flags.defaults():
        executor = scoring.load(reference["model"], max_model_len=512)
    pages, found = tuple(range(512 // executor.limits.page_size)), []
    for start in range(0, 512, 16):
        span = Span(0, start, tuple(reference["prose"]["ids"][start : start + 16]), pages)
        plan = StepPlan((span,), tuple(Row(index, 0, 0, Sampling()) for index in range(16)))
        executor.execute(plan._replace(sample=False))
        found.append(executor.logits(plan))
    return [np.concatenate(found)[first::2] for first in range(2)]


def widened(logits, vocab):
    """A larger vocabulary, whose further tokens are rarer copies of the model's own."""
    copies = range(1, vocab // logits.shape[1] + 1)
    return np.hstack([logits, *(np.roll(logits, 37 * n, axis=1) - 10 for n in copies)])[:, :vocab]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampling", "vocab", "most"),
    [
        (Sampling(), QWEN_VOCAB, 1.05),
        (QWEN3, QWEN_VOCAB, 4),
        (QWEN2_5, QWEN_VOCAB, 4),
        (GEMMA3, GEMMA_VOCAB, 4),
        (LLAMA3, QWEN_VOCAB, 4),
    ],
    ids=["greedy", "qwen3", "qwen2.5", "gemma3", "llama3"],
)
def test_256_rows_of_a_real_model_take_few_passes(real_logits, sampling, vocab, most):
    found = mean_work([widened(x, vocab) for x in real_logits], seeded(sampling, 256))
    assert found.passes <= most
    assert_priced(found, sampling, 256, (256, vocab))


@pytest.mark.slow
@pytest.mark.parametrize("others", [Sampling(), QWEN3, LLAMA3], ids=["greedy", "qwen3", "llama3"])
def test_one_penalty_among_256_real_rows_costs_less_than_a_pass(real_logits, others):
    logits, plain = [widened(real_logits[0], QWEN_VOCAB)], seeded(others, 256)
    mixed = [dataclasses.replace(plain[0], repetition_penalty=1.05), *plain[1:]]
    assert mean_work(logits, mixed).passes < mean_work(logits, plain).passes + 1


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [QWEN3, GEMMA3, LLAMA3], ids=["qwen3", "gemma3", "llama3"])
def test_the_price_follows_the_count_on_four_shards(real_logits, sampling):
    found = mean_work(real_logits, seeded(sampling, 256), shards=4)
    assert_priced(found, sampling, 256, real_logits[0].shape, shards=4)
