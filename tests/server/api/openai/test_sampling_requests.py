"""Sampling settings from a client's side, on a real model behind real sockets."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

from tests.support import live
from tests.support.tiny_model import EOS

PROMPT = list(b"abcabcabcabcabcabcabc")
LETTERS = dict.fromkeys(map(str, b"abcdefgh"), 20)
SCORE = {"echo": True, "logprobs": 0, "max_tokens": 0}


@pytest.fixture(scope="module")
def model(tiny_folder, tiny_executor):
    with live.in_thread(tiny_folder, tiny_executor(), max_queued=2000) as client:
        yield client


def complete(server, **body):
    status, reply = server.post("/v1/completions", **{"prompt": PROMPT} | body)
    assert status == 200, reply
    return reply


def text(server, **body):
    return complete(server, **body)["choices"][0]["text"]


def test_no_top_k_draws_from_the_full_distribution(model):
    def last_logprobs(**body):
        return [x["logprobs"]["token_logprobs"][-1] for x in complete(model, **body)["choices"]]

    exact = np.sort(last_logprobs(prompt=[[5, token] for token in range(1001)], **SCORE))
    # Five bands of rank, each with about a fifth of the probability.
    edges = np.searchsorted(np.cumsum(np.exp(exact)), [0.2, 0.4, 0.6, 0.8])
    shares = np.add.reduceat(np.exp(exact), [0, *edges])
    for top_k in (None, 0, -1, 5000, 100):
        drawn = last_logprobs(prompt=[5], max_tokens=1, logprobs=0, top_k=top_k, n=400, seed=1)
        counts = np.bincount(np.searchsorted(exact[edges] - 1e-5, drawn), minlength=5)
        fits = stats.chisquare(counts, 400 * shares / shares.sum()).pvalue > 1e-3
        assert fits == (top_k != 100)


def test_each_penalty_counts_what_it_should_and_starts_afresh(model):
    def answer(**penalty):
        return text(model, temperature=0, logit_bias=LETTERS, max_tokens=5, **penalty)

    looping = answer(presence_penalty=-2, frequency_penalty=-2)
    assert looping[0] == answer()[0] and len(set(looping)) < len(set(answer(presence_penalty=2)))
    assert sorted(answer(repetition_penalty=5)) == list("defgh")
    assert answer(repeat_penalty=5) == answer(repetition_penalty=5)


def test_min_tokens_holds_off_stop_tokens_and_stop_strings(model):
    eager = {"logit_bias": {str(EOS): 100, "97": 50}, "max_tokens": 9}
    assert text(model, **eager) == ""
    assert text(model, min_tokens=4, **eager) == "aaaa"
    assert text(model, min_tokens=4, stop="a", logit_bias={"97": 100}) == "aaaa"
    assert text(model, min_tokens=20, logit_bias={"97": 100}) == "a" * 20  # Past the default.


def test_three_seeded_choices_streamed_with_the_first_ending_early(model):
    def stream(**more):
        usage = {"include_usage": True}
        body = {"prompt": PROMPT, "n": 3, "seed": 4, "logit_bias": LETTERS, "stream_options": usage}
        *chunks, last = model.events("/v1/completions", temperature=3, **body | more)
        choices = [chunk["choices"][0] for chunk in chunks]
        texts = ["".join(x["text"] for x in choices if x["index"] == index) for index in range(3)]
        return texts, [x["index"] for x in choices if x["finish_reason"]], last["usage"]

    before = model.metric("prefill_tokens_total")
    texts, _, usage = stream()
    computed = model.metric("prefill_tokens_total") - before
    assert len(set(texts)) == 3 and usage["prompt_tokens"] == len(PROMPT)
    assert computed == len(PROMPT) - usage["prompt_tokens_details"]["cached_tokens"]
    cut, ends, _ = stream(stop=texts[0][1:6])
    assert cut == [texts[0][:1], *texts[1:]] and ends[0] == 0


def test_a_seeded_request_is_the_same_alone_and_in_a_crowd(model):
    body = {"logit_bias": LETTERS, "max_tokens": 24, "top_p": 0.9, "frequency_penalty": 0.3}
    alone = [text(model, seed=seed, **body) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda seed: text(model, seed=seed, **body), range(8))) == alone
    assert len(set(alone)) == 8


def test_equal_prompts_in_one_request_differ_unless_it_has_a_seed(model):
    for seed, distinct in [(None, 3), (1, 1)]:
        reply = complete(model, prompt=[PROMPT] * 3, seed=seed, logit_bias=LETTERS, temperature=3)
        assert len({choice["text"] for choice in reply["choices"]}) == distinct


def test_echo_scores_the_raw_distribution_of_a_prompt_that_is_cached_or_fills_the_context(model):
    def scores(prompt, **body):
        reply = complete(model, prompt=prompt, **SCORE | body)
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    prompt = list(range(256))
    first, *whole = scores(prompt)
    assert first is None and len(whole) == 255 and -30 < min(whole) < max(whole) < 0
    cached = complete(model, prompt=prompt[:99], max_tokens=1)["usage"]["prompt_tokens_details"]
    assert cached["cached_tokens"] == 96
    again = scores(prompt[:99], top_k=1, repetition_penalty=9, logit_bias={"3": -100})
    np.testing.assert_allclose(again[1:], whole[:98], atol=1e-4)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"logit_bias": {"1001": 1}}, "logit_bias: token id 1001 is outside"),
        ({"logit_bias": {"-1": 1}}, "logit_bias: token id -1 is outside"),
        ({"logit_bias": {"hello": 1}}, "logit_bias.hello"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"logit_bias": dict.fromkeys(range(301), 1)}, "the limit is 300"),
        ({"min_p": 1.5}, "min_p"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens is 5, above max_tokens of 4"),
        ({"min_tokens": 250}, "maximum context length is 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_is_named(model, body, cause):
    status, reply = model.post("/v1/completions", prompt=PROMPT, **body)
    assert status == 400 and cause in reply["error"]["message"]
