"""A seed makes an answer repeatable, and does not tie one prompt's answer to another's."""

import numpy as np
import pytest
from scipy import stats

from tests.support import live

LABELS = list(b"0123456789")
LIKE_PROMPTS = [[300 + index, *b": "] for index in range(200)]


def choices(server, **body):
    status, reply = server.post("/v1/completions", **body)
    assert status == 200, reply
    return reply["choices"]


@pytest.fixture(scope="module")
def model(tiny_folder, tiny_executor):
    with live.in_thread(tiny_folder, tiny_executor(), max_queued=2000) as client:
        yield client


@pytest.mark.slow
def test_the_labels_of_like_prompts_are_independent_draws_under_one_seed(model):
    pairs = [[*prompt, label] for prompt in LIKE_PROMPTS for label in LABELS]
    score = {"echo": True, "logprobs": 0, "max_tokens": 0}
    scored = [x for at in (0, 1000) for x in choices(model, prompt=pairs[at : at + 1000], **score)]
    logprobs = np.reshape([x["logprobs"]["token_logprobs"][-1] for x in scored], (200, 10))
    chances = np.exp(logprobs / 4) / np.exp(logprobs / 4).sum(1, keepdims=True)

    body = {"guided_regex": "[0-9]", "max_tokens": 1, "temperature": 4, "seed": 7}
    labels = [int(x["text"]) for x in choices(model, prompt=LIKE_PROMPTS, **body)]
    assert stats.chisquare(np.bincount(labels, minlength=10), chances.sum(0)).pvalue > 1e-3
    # Neighbours agree only as often as independent draws from the model's probabilities do.
    agreeing = sum(a == b for a, b in zip(labels[::2], labels[1::2], strict=True))
    chance = (chances[::2] * chances[1::2]).sum(1).mean()
    assert stats.binomtest(agreeing, 100, chance).pvalue > 1e-3


@pytest.mark.slow
def test_one_prompt_and_seed_give_the_same_tokens_alone_in_a_batch_and_after_a_preemption(
    tiny_folder, tiny_executor
):
    prompts, body = LIKE_PROMPTS[:4], {"max_tokens": 100, "ignore_eos": True, "seed": 5}

    letters = dict.fromkeys(map(str, range(97, 123)), 30)  # Most other ids have no text.

    def tokens(server, prompts):
        return [x["text"] for x in choices(server, prompt=prompts, logit_bias=letters, **body)]

    # The cache holds 256 tokens, so it has room for two of the four answers.
    executor = tiny_executor(kv_cache_memory_bytes=16 * tiny_executor().info.cache_bytes // 64)
    with live.in_thread(tiny_folder, executor) as server:
        alone = [tokens(server, [prompt])[0] for prompt in prompts]
        assert tokens(server, prompts[:2]) == alone[:2]
        assert server.metric("preemptions_total") == 0
        assert tokens(server, prompts[::-1]) == alone[::-1]
        assert server.metric("preemptions_total") > 0
    assert len(set(alone)) == 4


def test_the_servers_seed_repeats_a_run_and_yields_to_a_requests_own(start):
    def drawn(seed):
        server = start(seed=seed)
        for body in ({"prompt": ["a", "a"]}, {"prompt": "a"}, {"prompt": "a", "seed": 3}):
            choices(server, max_tokens=1, **body)
        return [row.sampling.seed for plan in server.executor.plans for row in plan.rows]

    first, again, other, unseeded, unseeded_again = map(drawn, (0, 0, 1, None, None))
    assert first == again and len(set(first)) == 4
    assert set(first) & set(other) == set(unseeded) & set(unseeded_again) == {first[-1]}
