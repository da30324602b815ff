"""Features drawn together, each time against a plain run of the same model.

The plain run has a fresh load, room for everything, one prompt at a time, and no speculation or
prefix cache. tests/engine holds that kind of run against transformers and PEFT.
"""

import itertools
import random

import jax
import numpy as np
import pytest

from slipstream_engine.planning import speculation
from slipstream_server import LLM
from slipstream_server.orchestrator.scheduler import Scheduler
from tests.reference import ADAPTERS, FAMILIES, IDS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("largest_buckets")]

# By the kind of cache beside full attention's, and by whether the model has experts.
MODELS = {
    ("full", "dense"): "llama3",
    ("full", "experts"): "mixtral",
    ("window", "dense"): "gemma4",
    ("window", "experts"): "gpt-oss",
    ("state", "dense"): "qwen3.5",
    ("state", "experts"): "qwen3.5-moe",
}
DRAFTERS = {"ngram": {"method": "ngram"}, "draft": {"model": str(FAMILIES / "qwen2")}}
FEATURES = {
    "cache": ["full", "window", "state"],
    "mlp": ["dense", "experts"],
    "drafter": ["nospec", *DRAFTERS],
    "adapter": ["base", "lora"],
    "weights": ["loaded", "updated"],
    "quantization": ["none", "int8", "w8a8", "int4"],
    "shards": [1, 2],
}
PROMPTS = [IDS[:50], IDS[:37] + IDS[:9], IDS[5:8] * 6, IDS[:50]]
# With few likely tokens an answer repeats itself, so that drafts are both kept and rejected.
SETTINGS = {"max_tokens": 24, "ignore_eos": True, "logprobs": 0, "logit_bias": {7: 9, 8: 9}}
EACH = [{"temperature": 0}, {"seed": 1, "n": 2}, {"seed": 2, "top_k": 2}, {"seed": 3}]


def is_refused(case):
    return case["cache"] == "state" and case["drafter"] != "nospec"


def draw_cases(seed):
    """Draws until every pair of values has met, and every pair that can run has run."""
    every = [dict(zip(FEATURES, x, strict=True)) for x in itertools.product(*FEATURES.values())]
    random.Random(seed).shuffle(every)

    def pairs(case):
        found = set(itertools.combinations(case.items(), 2))
        return {x for x in found if dict(x).keys() == {"cache", "drafter"} or not is_refused(case)}

    unmet, cases = set().union(*map(pairs, every)), []
    while unmet:
        cases.append(max(every, key=lambda case: len(pairs(case) & unmet)))
        unmet -= pairs(cases[-1])
    return cases


@pytest.mark.parametrize("case", draw_cases(0), ids=lambda x: "-".join(map(str, x.values())))
def test_a_combination_answers_as_a_plain_run_or_is_refused_by_name(case, monkeypatch):
    family = MODELS[case["cache"], case["mlp"]]
    folder, is_float = FAMILIES / family, case["quantization"] == "none"
    common = {"dtype": "float32", "quantization": case["quantization"], "skip_tokenizer_init": True}
    common |= {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 96}
    adapters = [None] * len(PROMPTS)
    if case["adapter"] == "lora":
        common |= {"enable_lora": True, "lora_modules": {"a": min((ADAPTERS / family).iterdir())}}
        adapters = ["a", None, "a", None]
    drawn = {
        "devices": jax.devices()[: case["shards"]],
        "speculative_config": DRAFTERS.get(case["drafter"]),
        "load_format": "dummy" if case["weights"] == "updated" else "auto",
    }
    if is_refused(case):
        with pytest.raises(RuntimeError, match=r"recurrent layers.*--speculative-config"):
            LLM(folder, **common, **drawn)
        return

    # So small a model would never find a draft worth its time.
    monkeypatch.setattr(speculation, "_token_costs", lambda *_: (64, 0))
    monkeypatch.setattr(
        speculation, "_step_seconds", lambda x: (0.01 if x.config.family == "qwen2" else 1, 0)
    )
    plan, drafted = Scheduler.plan, []

    def noting(self, now=0, drafts=None):
        drafted.extend(drafts or ())
        return plan(self, now, drafts)

    monkeypatch.setattr(Scheduler, "plan", noting)
    with LLM(folder, **common, **drawn) as llm:
        if case["weights"] == "updated":
            llm.generate(PROMPTS, EACH, lora_request=adapters, **SETTINGS)
            llm.update_weights(folder)
        runs = [llm.generate(PROMPTS, EACH, lora_request=adapters, **SETTINGS) for _ in range(2)]
    assert bool(drafted) == (case["drafter"] in DRAFTERS)
    assert any(x.usage.cached_tokens for x in runs[1])

    # Quantized matmuls round each shard's activations apart, so only floats can lose the shards.
    devices = jax.devices()[: 1 if is_float else case["shards"]]
    with LLM(folder, devices=devices, enable_prefix_caching=False, **common) as plain:
        expected = [
            result
            for prompt, own, adapter in zip(PROMPTS, EACH, adapters, strict=True)
            for result in plain.generate(prompt, own, lora_request=adapter, **SETTINGS)
        ]
    for run in runs:
        assert [x.token_ids for x in run] == [x.token_ids for x in expected]
        logprobs = [[x.logprobs for x in each] for each in (run, expected)]
        np.testing.assert_allclose(*logprobs, atol=1e-3)
