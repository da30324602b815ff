"""Biases, penalties and masks on the device, against plain arithmetic on the model's logits."""

import collections
import json
import random
import re

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from slipstream_engine.contract import MAX_LOGIT_BIASES, Row, Sampling, Span, StepPlan
from slipstream_engine.sampling import processors
from slipstream_server.orchestrator.messages import Vocabulary
from slipstream_server.text.grammars import lark
from tests.support.driver import choices, request, run
from tests.support.tiny_model import END_OF_TURN, EOS

VOCABULARY = Vocabulary([bytes([x]) for x in range(256)] + [b"<>"] * 3, [256, 257, 258], [EOS])
VOCABULARY.tokens.extend([b""] * (1001 - 259))
LOOP = [5, 900, 5, 900, 300] * 3


def last_logits(executor, ids):
    pages = tuple(range(-(-len(ids) // executor.limits.page_size)))
    for start in range(0, len(ids), 8):
        span = Span(0, start, tuple(ids[start : start + 8]), pages)
        plan = StepPlan((span,), (Row(len(span.tokens) - 1, 0, 0, Sampling()),))
        executor.execute(plan._replace(sample=False))
    return executor.logits(plan)[0].astype(np.float64)


def plain_answer(executor, asked):
    sampling, output = asked.sampling, []
    while len(output) < asked.max_tokens and not asked.stop_ids.intersection(output):
        logits = last_logits(executor, [*asked.prompt, *output])
        for token, bias in sampling.logit_bias:
            logits[token] += bias
        for token in {*asked.prompt, *output}:
            factor = sampling.repetition_penalty
            logits[token] *= 1 / factor if logits[token] > 0 else factor
        for token, count in collections.Counter(output).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        if len(output) < asked.min_tokens:
            logits[min(asked.stop_ids)] = -np.inf
        output.append(int(logits.argmax()))
    return output


def processed_requests():
    # The bias keeps answers among a few tokens, some of them the prompt's, so penalties decide.
    few = tuple((token, 9.0) for token in (5, 900, 17, 640, 1000))
    rng = random.Random(0)
    many = tuple((x, rng.uniform(-3, 3)) for x in rng.sample(range(1001), MAX_LOGIT_BIASES))
    return [
        request(LOOP, 16, logit_bias=few),
        request(LOOP, 16, logit_bias=few, presence_penalty=2),
        request(LOOP, 16, logit_bias=few, frequency_penalty=1.5),
        request(LOOP, 16, logit_bias=few, repetition_penalty=1.6),
        request(LOOP, 16, frequency_penalty=-2, presence_penalty=0.5, repetition_penalty=0.8),
        request(LOOP, 16, logit_bias=many),
        request(LOOP, 16, logit_bias=((700, 100),), stop_ids=[700, 10**9], min_tokens=5),
        request(LOOP, 16),
    ]


@pytest.mark.parametrize("shards", [1, 2])
def test_answers_match_plain_arithmetic_in_reused_slots_and_after_preemption(tiny_executor, shards):
    expected = [plain_answer(tiny_executor(), each) for each in processed_requests()]
    assert len(set(map(tuple, expected))) == len(expected) and len(expected[6]) == 6
    executor = tiny_executor(**{"tensor_parallel_size": shards} if shards > 1 else {})
    answers, _ = run(executor, processed_requests(), processed_requests()[::-1])
    assert [answer.tokens for answer in answers] == expected + expected[::-1]

    longer = [request([x] * 3 + LOOP[:9], 30, frequency_penalty=-1) for x in range(3)]
    answers, stats = run(executor, longer, page_count=4)
    assert stats.preemptions > 0
    assert [x.tokens for x in answers] == [plain_answer(tiny_executor(), x) for x in longer]


def test_logprobs_ignore_all_logits_processors(tiny_executor):
    asked = request(LOOP, 4, logit_bias=((7, 100),), repetition_penalty=3, logprobs=20, top_k=1)
    (answer,), _ = run(tiny_executor(), [asked])
    assert answer.tokens == [7] * 4
    exact = log_softmax([last_logits(tiny_executor(), LOOP + [7] * n) for n in range(4)], axis=1)
    np.testing.assert_allclose([x.chosen for x in answer.logprobs], exact[:, 7], atol=1e-4)
    top = [[token for token, _ in each.top] for each in answer.logprobs]
    np.testing.assert_array_equal(top, np.argsort(-exact)[:, :20])


def test_extreme_penalties_still_give_tokens(tiny_executor):
    asked = [request(LOOP, 3, temperature=1, repetition_penalty=x) for x in (1e-300, 1e300)]
    (loves, shuns), _ = run(tiny_executor(), asked)
    assert loves.finish == shuns.finish == "length" and not {*shuns.tokens} & {*LOOP}


def every_feature():
    schema = {"properties": {"a": {"enum": ["x", "é"]}}, "additionalProperties": False}
    as_json = lark.grammar_of(lark.json_expression(schema | {"type": "object"}))
    digits = lark.grammar_of(lark.regex_expression(r"\d{3,9}"))
    hot = {"temperature": 1.2, "seed": 3, "stop_ids": [EOS, END_OF_TURN]}
    return [
        request(LOOP, 60, grammar=as_json, logprobs=3, **hot),
        *choices(request(LOOP[:6], 12, grammar=digits, min_tokens=7, **hot), 2),
        *choices(request(LOOP * 2, 9, min_p=0.1, presence_penalty=1, **hot), 3),
        request(LOOP, 9, top_k=9, top_p=0.8, **hot),
        request(range(30), 2, score_prompt=True, logprobs=20, repetition_penalty=2),
        *processed_requests(),
    ]


@pytest.mark.slow
def test_a_batch_of_every_feature_compiles_nothing_and_gives_each_what_it_gets_alone(tiny_executor):
    # More rows than a block holds, and not a multiple of it.
    executor = tiny_executor(max_num_seqs=11, max_num_batched_tokens=11)
    events = []
    listener = lambda name, *_, **__: events.append(name)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        together, _ = run(executor, every_feature(), vocabulary=VOCABULARY)
        alone, _ = run(executor, *([x] for x in every_feature()), vocabulary=VOCABULARY)
        assert not [name for name in events if "compile" in name]
        jax.jit(lambda x: x + 1)(1)
        assert [name for name in events if "compile" in name]
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)

    for mixed, single in zip(together, alone, strict=True):
        assert (mixed.tokens, mixed.finish) == (single.tokens, single.finish)
        ours, theirs = (
            [x.chosen for x in (*a.prompt.logprobs, *a.logprobs)] for a in (mixed, single)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    texts = [bytes(answer.tokens[:-1]).decode() for answer in together[:3]]
    assert json.loads(texts[0]) in ({}, {"a": "x"}, {"a": "é"})
    assert all(re.fullmatch("[0-9]{7,9}", text) for text in texts[1:])
    assert len({tuple(answer.tokens) for answer in together[3:6]}) == 3


def test_a_top_k_finds_its_masks_beyond_the_first_line_of_words():
    rng, runs = np.random.default_rng(0), 70  # The tiny model's eight lie within one line.
    banned = rng.integers(0, 2**32, (3, runs, 4), np.uint32)
    wanted = np.array([[0, 31, 32, 69], [69, 64, 63, 1], [33, 33, 2, 40]])
    found = processors._words_of_runs(banned.reshape(3, -1), wanted)
    np.testing.assert_array_equal(found, np.take_along_axis(banned, wanted[..., None], 1))
