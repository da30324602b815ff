"""Each kind of cache through the real scheduler and kernels, against transformers."""

import dataclasses
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime.programs import Program
from slipstream_engine.speculative_config import parse_speculative_config
from slipstream_engine.startup.load import load_executor
from tests.reference import FAMILIES, IDS, family_scores
from tests.support.driver import choices, request, run
from tests.support.scoring import score

PROGRAMS = [Program("forward", 8), Program("sample", 8), Program("copy")]
QUICK = {("gemma4", 1), ("qwen3.5", 1), ("gemma3", 1)}
NAMES = ["gemma3", "mistral", "gemma4", "gemma4-moe", "gemma4-unified", "gpt-oss", "qwen3.5"]
CASES = [
    pytest.param(name, shards, marks=() if (name, shards) in QUICK else pytest.mark.slow)
    for name in [*NAMES, "qwen3.5-moe"]
    for shards in (1, 2)
]


def load(name, **options):
    small = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 8}
    options = EngineOptions(**small | options)
    return load_executor(
        find_model(str(FAMILIES / name)), options, select_programs=lambda _: PROGRAMS
    )


class Replay:
    """Makes every sequence go on with IDS, and keeps the logprobs that each of its rows had."""

    def __init__(self, executor):
        self.executor, self.limits, self.rows = executor, executor.limits, []

    def execute(self, plan):
        spans = [
            msgspec.structs.replace(x, tokens=tuple(IDS[x.start :][: len(x.tokens)]))
            for x in plan.spans
        ]
        step = self.executor.execute(plan._replace(spans=tuple(spans)))
        logits = self.executor.logits(plan).astype(np.float64)
        logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        self.rows += zip((row.position for row in plan.rows), logprobs[:, 3:6], strict=True)
        result = step.result()._replace(tokens=[IDS[row.position + 1] for row in plan.rows])
        return SimpleNamespace(result=lambda: result)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3.5"])
def test_scores_from_an_offset_after_a_cached_context_are_those_of_transformers(name):
    replay = Replay(load(name))
    scoring = {"score_prompt": True, "logprobs": 0, "prompt_logprobs_start": 40}
    answers, _ = run(replay, [request(IDS[:length], 0, **scoring) for length in (70, 45, 60)])
    assert [x.prompt.cached_tokens for x in answers] == [0, 32, 32]
    assert [len(x.prompt.logprobs) for x in answers] == [30, 5, 20]
    positions, found = zip(*replay.rows, strict=True)
    np.testing.assert_allclose(
        found, np.array(family_scores(name, "whole"))[[*positions]], atol=1e-4
    )


@pytest.mark.parametrize(("name", "shards"), CASES)
def test_chunks_hits_forks_and_preemptions_score_as_transformers(name, shards):
    replay = Replay(load(name, tensor_parallel_size=shards))
    limits = replay.limits
    assert limits.windows or limits.state_count

    def salted(salt, length):
        return dataclasses.replace(request(IDS[:length], 71 - length), cache_salt=salt)

    answers, _ = run(replay, choices(request(IDS[:43], 9), 3), [request(IDS[:47], 20)])
    assert answers[1].prompt.is_forked and answers[-1].prompt.cached_tokens == 32
    least = limits.needs(71, 8)
    tight = {"page_count": least.pages + 1}
    if least.window_pages:
        tight = {"windows": dataclasses.replace(limits.windows, page_count=least.window_pages)}
    _, stats = run(
        replay, [salted(salt, 3 + 2 * len(salt)) for salt in ("a", "bb", "ccc")], **tight
    )
    assert stats.preemptions

    positions, found = zip(*replay.rows, strict=True)
    assert max(positions) == 69
    np.testing.assert_allclose(found, np.array(family_scores(name))[list(positions)], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe", "qwen3.5-moe", "gpt-oss"])
def test_bits_depend_neither_on_chunks_nor_on_the_pages_given_back(name, monkeypatch):
    found = []
    for step in (3, 32):
        monkeypatch.setattr("tests.support.scoring.STEP", step)
        found.append(score(FAMILIES / name, ids=(IDS * 2)[:128], quantization="int8"))
    np.testing.assert_array_equal(*found)


@pytest.mark.slow
@pytest.mark.parametrize("draft", ['{"method": "ngram"}', f'{{"model": "{FAMILIES / "gemma3"}"}}'])
def test_speculation_in_a_window_gives_the_plain_answer(draft):
    asked = request(IDS[:30], 60)
    (plain,), _ = run(load("gemma4"), [asked])
    executor = load("gemma4", speculative_config=parse_speculative_config(draft))
    predicted = (*plain.tokens[:20], 1, *plain.tokens[21:])
    (answer,), stats = run(executor, [dataclasses.replace(asked, prediction=predicted)])
    assert answer.tokens == plain.tokens
    assert 0 < sum(stats.speculation.accepted_by_position) < stats.speculation.draft_tokens


@pytest.mark.parametrize(
    ("name", "draft"),
    [("qwen3.5", '{"method": "ngram"}'), ("gemma3", f'{{"model": "{FAMILIES / "qwen3.5"}"}}')],
)
def test_start_up_says_that_a_recurrent_state_rules_out_speculation(name, draft):
    with pytest.raises(SetupError, match="qwen3_5_text has recurrent layers"):
        load(name, speculative_config=parse_speculative_config(draft))
