"""A small random model under the real scheduler, with the TPU's cache layout and kernels."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from slipstream_bench.measures.quality import logprobs_of
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.tpu.ops import XlaKernels
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.memory import plan_memory
from slipstream_engine.platform import devices
from slipstream_engine.runtime import programs
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.weights.loader import load_weights
from slipstream_engine.weights.model import make_model
from tests.reference import FAMILIES, IDS, from_transformers
from tests.support import interpreted_tpu, tiny_model
from tests.support.driver import request, run
from tests.support.scoring import assert_as_transformers

SMALL = EngineOptions(max_num_seqs=2, max_num_batched_tokens=32)
INT8 = dataclasses.replace(SMALL, quantization="int8", kv_cache_dtype="int8")
# In logprob. bfloat16 keeps 8 bits, and shards round their partial sums before adding them.
MEAN_TOLERANCE, MAX_TOLERANCE = 0.03, 0.15


def planned(folder, options, kernels, shards=1):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} chips")
    model = make_model(read_config(folder), devices.mesh_of(jax.devices()[:shards]), "tpu", options)
    model = dataclasses.replace(model, kernels=kernels(model.dtype))
    if jax.default_backend() != "tpu":
        model = dataclasses.replace(model, compiler_options=interpreted_tpu.KNOWN_OPTION)
    return model, plan_memory(model, options, 2**33)


def executor(folder, options, kernels, shards=1, **others):
    model, plan = planned(folder, options, kernels, shards)
    weights = load_weights(model, read_checkpoint(find_model(str(folder)), model.config, options))
    return JaxExecutor(model, plan.limits, weights, **others)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Eight heads over two KV heads, and an MLP that eight shards divide."""
    weights = tiny_model.tensors(mlp_width=104)
    return tiny_model.write(tmp_path_factory.mktemp("tpu"), weights, intermediate_size=104)


@pytest.fixture(scope="module")
def reference(folder):
    return executor(folder, INT8, XlaKernels)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2, 8])
def test_int8_logprobs_match_the_one_device_reference(folder, reference, tpu_kernels, shards):
    ids = np.random.default_rng(0).integers(0, 1001, 400).tolist()
    options = {"temperature": 1, "logprobs": 0}
    # The second outgrows its page while the first holds the other two. The last shares a page.
    rivals = [
        request(ids[:126], 12, seed=1, score_prompt=True, **options),
        request(ids[130:257], 4, seed=2, **options),
    ]
    follower = request(ids[130:257] + [7] * 3, 3, seed=3, **options)
    repeat = request([*follower.prompt[:129], 8], 3, seed=4, **options)
    served = executor(folder, INT8, tpu_kernels, shards)
    assert served.limits.page_size == 128
    answers, stats = run(served, rivals, [follower], [repeat], page_count=3)
    assert stats.preemptions > 0 and answers[-1].prompt.cached_tokens == 128

    errors = []
    for asked, answer in zip([*rivals, follower, repeat], answers, strict=True):
        whole = request([*asked.prompt, *answer.tokens], 0, score_prompt=True, logprobs=0)
        (scored,), _ = run(reference, [whole])
        found = [*(answer.prompt.logprobs or ()), *answer.logprobs]
        expected = scored.prompt.logprobs[-len(found) :]
        errors += [abs(a.chosen - b.chosen) for a, b in zip(found, expected, strict=True)]
        assert len(answer.tokens) == asked.max_tokens
    print(f"Errors in logprob: {np.mean(errors):.3f} on average, {max(errors):.3f} at most")
    assert max(errors) < MAX_TOLERANCE and np.mean(errors) < MEAN_TOLERANCE


@pytest.mark.slow
def test_gemma_in_float32_matches_transformers(tmp_path, tpu_kernels):
    expected = from_transformers()["tiny_gemma"]
    options = dataclasses.replace(SMALL, dtype="float32", max_num_batched_tokens=16)
    served = executor(tiny_model.write_gemma(tmp_path), options, tpu_kernels)
    (answer,), _ = run(served, [request(expected["ids"], 0, score_prompt=True, logprobs=0)])
    found = [entry.chosen for entry in answer.prompt.logprobs]
    np.testing.assert_allclose(found, expected["logprobs"], atol=1e-3)


@pytest.mark.slow
def test_experts_on_two_chips_match_transformers(tpu_kernels):
    options = EngineOptions(dtype="float32", max_num_seqs=1, max_num_batched_tokens=64)
    only_forward = {"select_programs": lambda _: [programs.Program("forward", 64)]}
    served = executor(FAMILIES / "granitemoe", options, tpu_kernels, shards=2, **only_forward)
    assert_as_transformers(np.concatenate(list(logprobs_of(served, IDS))), "granitemoe")


@pytest.mark.slow
@pytest.mark.parametrize("options", [SMALL, INT8], ids=["plain", "int8"])
@pytest.mark.parametrize("kind", ["pallas", "reference"])
def test_every_dot_in_float32_asks_for_the_highest_precision(
    folder, tpu_kernels, on_chips, kind, options
):
    if on_chips:
        pytest.skip("a kernel's dots show only when it is interpreted")
    options = dataclasses.replace(options, dtype="float32")
    model, plan = planned(folder, options, tpu_kernels if kind == "pallas" else ReferenceKernels)
    # Four matmuls, and two products each for decodes and for chunks. Then the logits.
    for lower, count in [(programs.lower_forward, 8), (programs.lower_sample, 1)]:
        text = lower(model, plan.limits, 32).as_text()
        dots = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
        assert len(dots) == count
        assert all("precision = [HIGHEST, HIGHEST]" in dot for dot in dots)
